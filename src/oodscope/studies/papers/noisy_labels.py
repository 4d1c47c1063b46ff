"""RoG (Lee et al. 2019, arXiv:1901.11300): networks that memorise noisy labels, and classifiers on their features."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch import Tensor

from oodscope.arrays import as_array
from oodscope.features import Features
from oodscope.label_noise import planting
from oodscope.label_noise.auditing import audit
from oodscope.label_noise.ensemble import Ensemble
from oodscope.models.networks import Network, network
from oodscope.models.normalize import Normalize
from oodscope.report.page import Section
from oodscope.report.plots import Chart, Plotter
from oodscope.report.tables import Table, percent
from oodscope.stats.robust import discriminant, gaussians_of
from oodscope.studies.lab import Lab
from oodscope.studies.papers._mapping import tsne
from oodscope.studies.report import INCONCLUSIVE, LEAST_ACCURACY, Claim, Report, judge, spread
from oodscope.studies.shelf import Labelled

Noise = tuple[str, float]
Figures = dict[str, float]
Results = dict[str, list[Figures]]
"""By noise, and then by seed."""

UNIFORM = [("uniform", rate) for rate in (0.0, 0.2, 0.4, 0.6)]
OTHERS = [("flip", 0.4), ("semantic", 0.2), ("open-set", 0.4)]
CLEAN, PICTURED = "uniform 0%", "uniform 40%"
CLASSIFIERS = ("softmax", "Gaussian", "MCD", "ensemble", "audit")
VALIDATION_ROWS, WEAK_ROWS, PICTURED_ROWS = 500, 200, 800
MARGIN = 0.01  # about the 95% interval of an accuracy on 10,000 rows


@dataclass(frozen=True)
class Setting:
    task: str
    foreign: str
    """The set that open-set noise draws on."""
    noises: list[Noise]
    rows: int | None
    changes: dict[str, Any]
    """To the task's training, so that the network memorises."""
    network: Network | None = None


LENET = {"rate": 2e-3, "batch_size": 64, "warm_up": 0.1, "weight_decay": 0.01, "preprocess": Normalize(0.13, 0.31)}
SETTINGS = {
    "small": {
        "MNIST": Setting("mnist", "fashion", UNIFORM + OTHERS, 5000, LENET | {"epochs": 60}, network("lenet5")),
        "CIFAR-10": Setting(
            "cifar10", "places", UNIFORM, 10_000, {"augment": None, "epochs": 20, "weight_decay": 5e-4}
        ),
    },
    "paper": {
        "MNIST": Setting("mnist", "fashion", UNIFORM + OTHERS, None, {"epochs": 200}),
        "CIFAR-10": Setting("cifar10", "places", UNIFORM + OTHERS, None, {"epochs": 200}),
    },
}


def run(lab: Lab) -> Report:
    settings, seeds = SETTINGS[lab.preset], lab.seeds()
    for setting in settings.values():
        task, foreign = lab.task(setting.task), any(kind == "open-set" for kind, _ in setting.noises)
        lab.shelf.require([task.train, task.test, *[setting.foreign] * foreign], task.form)
    results: dict[str, Results] = {name: {} for name in settings}
    sections = []
    for name, setting in settings.items():
        charts: list[Chart] = []
        for noise in setting.noises:
            title = f"{noise[0]} {noise[1]:.0%}"
            for seed in seeds:
                figures, trained, truth = _trial(lab, setting, noise, seed)
                results[name].setdefault(title, []).append(figures)
                charts += _pictures(trained, truth, figures) if (title, seed) == (PICTURED, seeds[0]) else []
        sections.append(Section(name, list(_tables(name, results[name])), charts))
    claims = [claim for name, found in results.items() for claim in _claims(name, found)]
    summary = "Networks are trained until they memorise noisy labels, and tested against the right labels."
    rows = {name: setting.rows or "all" for name, setting in settings.items()}
    return Report("Noisy labels", summary, sections, claims, {"results": results}, {"seeds": seeds, "rows": rows})


def _trial(lab: Lab, setting: Setting, noise: Noise, seed: int) -> tuple[Figures, Features, Tensor]:
    """One network's figures, its features of the training rows, and their true classes."""
    task = lab.task(setting.task)
    (images, labels), (held_images, held_labels), test = lab.split(task)
    data, truth = _spoiled(lab, setting, (images[: setting.rows], labels[: setting.rows]), noise, seed)
    validation, _ = _spoiled(lab, setting, (held_images[:VALIDATION_ROWS], held_labels[:VALIDATION_ROWS]), noise, seed)
    model = lab.train(setting.network or task.network, data, **{**task.training, **setting.changes}, seed=seed)
    trained, held, tested = (lab.features(model, part, layers="late") for part in (data, validation, test))
    assert trained.logits is not None and tested.logits is not None

    rog, found = Ensemble.rog(trained, held, fraction=0.7 if noise[1] <= 0.3 else 0.5), audit(model, data)
    answers = {
        "softmax": tested.logits.argmax(dim=1),
        "Gaussian": discriminant(gaussians_of(trained.main, data[1])).logits(tested.main).argmax(dim=1),
        "MCD": rog.heads["embedding"].logits(tested.main).argmax(dim=1),
        "ensemble": rog.predict(tested),
        "audit": torch.from_numpy(found.classifier.predict(tested)),
    }
    figures = {name: _share(answer == test[1]) for name, answer in answers.items()}
    figures |= {
        "labels learnt": _share(trained.logits.argmax(dim=1) == data[1]),
        "flagged": float(found.flagged.mean()),
    }
    if (wrong := truth != data[1]).any():
        own_chances = trained.logits.log_softmax(dim=1).gather(1, data[1][:, None])[:, 0]
        figures["audit precision"] = float(average_precision_score(wrong, found.suspicion))
        figures["loss precision"] = float(average_precision_score(wrong, -own_chances))
    if (moved := wrong & (truth >= 0)).any():
        for level, rows in trained.levels.items():
            # Each moved row's nearest neighbour among those with right labels.
            nearest = torch.cdist(rows[moved][:PICTURED_ROWS], rows[~wrong]).argmin(dim=1)
            figures[f"truth in {level}"] = _share(truth[~wrong][nearest] == truth[moved][:PICTURED_ROWS])
            figures[f"label in {level}"] = _share(truth[~wrong][nearest] == data[1][moved][:PICTURED_ROWS])
    return figures, trained, truth


def _spoiled(lab: Lab, setting: Setting, data: Labelled, noise: Noise, seed: int) -> tuple[Labelled, Tensor]:
    """The noisy data, and the true classes, which are −1 for foreign images."""
    (images, labels), (kind, rate), task = data, noise, lab.task(setting.task)
    if kind == "open-set":
        foreign = lab.shelf.images(setting.foreign, task.form)[0]
        images, replaced = planting.open_set_noise(images, labels, rate, foreign, seed)
        return (images, labels), labels.masked_fill(replaced, -1)
    if kind == "semantic":
        examples, classes = (part[-WEAK_ROWS:] for part in lab.split(task).holdout)
        weak = discriminant(gaussians_of(examples.flatten(1), classes))
        return (images, planting.semantic_noise(labels, rate, weak.logits(images.flatten(1)))), labels
    return (images, {"uniform": planting.uniform_noise, "flip": planting.flip_noise}[kind](labels, rate, seed)), labels


def _tables(name: str, results: Results) -> Iterator[Table]:
    def rows(columns: tuple[str, ...]) -> list[list[str]]:
        measured = {noise: runs for noise, runs in results.items() if set(columns) <= set(runs[0])}
        return [[noise, *(spread(_each(runs, column)) for column in columns)] for noise, runs in measured.items()]

    note = "Gaussian and MCD read the embedding; the ensemble is RoG; the last is the classifier of `oodscope audit`."
    headings = ("Noise", "Labels learnt", "Softmax", "Gaussian", "MCD", "Ensemble", "Audit")
    yield Table(f"{name}: test accuracy (%)", headings, rows(("labels learnt", *CLASSIFIERS)), note)
    yield Table(
        f"{name}: finding the wrong labels (%)",
        ("Noise", "Average precision, by loss", "Average precision, audit", "Flagged"),
        rows(("loss precision", "audit precision", "flagged")),
    )
    runs = results[PICTURED]
    sides = [
        [level, *(spread(_each(runs, f"{side} in {level}")) for side in ("truth", "label"))] for level in _levels(runs)
    ]
    title = f"{name}, {PICTURED}: the nearest rightly labelled neighbour of a mislabelled row (%)"
    yield Table(title, ("Level", "Has its true class", "Has its label"), sides)


def _claims(name: str, results: Results) -> Iterator[Claim]:
    clean = float(np.mean(_each(results[CLEAN], "softmax")))

    def claim(text: str, ours: str, gains: list[float]) -> Claim:
        weak = f"{INCONCLUSIVE}: the network reaches {percent(clean)}% on clean labels, under {LEAST_ACCURACY:.0%}"
        return Claim(f"{text}: {name}", ours, judge(gains, MARGIN) if clean >= LEAST_ACCURACY else weak)

    noisy = [runs for noise, runs in results.items() if noise.startswith("uniform") and noise != CLEAN]
    means = {each: np.mean([_each(runs, each) for runs in noisy], axis=0) for each in CLASSIFIERS}
    for text, better, worse in (
        ("Plain class Gaussians beat the softmax", "Gaussian", "softmax"),
        ("MCD beats plain estimates", "MCD", "Gaussian"),
        ("The layer ensemble beats the last layer", "ensemble", "MCD"),
    ):
        ours = f"{spread(means[better])} against {spread(means[worse])}, over the uniform rates"
        yield claim(text, ours, list(means[better] - means[worse]))
    runs = results[PICTURED]
    rog, softmax = ([1 - accuracy for accuracy in _each(runs, each)] for each in ("ensemble", "softmax"))
    gains = [theirs / 2 - ours for ours, theirs in zip(rog, softmax, strict=True)]
    yield claim(f"RoG halves the softmax's errors, {PICTURED}", f"{spread(rog)} against {spread(softmax)}", gains)
    truth, label = (_each(runs, f"{side} in embedding") for side in ("truth", "label"))
    ours = f"a mislabelled row's neighbour has its true class in {spread(truth)}, its label in {spread(label)}"
    yield claim(f"The embedding still clusters by true class, {PICTURED}", ours, list(np.subtract(truth, label)))


def _pictures(trained: Features, truth: Tensor, figures: Figures) -> Iterator[Chart]:
    """Of the level that clusters best by true class, and of the embedding."""
    levels, classes = trained[:PICTURED_ROWS].levels, as_array(truth[:PICTURED_ROWS])
    wrong = np.asarray(trained.label_values())[:PICTURED_ROWS] != classes
    best = max(levels, key=lambda level: figures[f"truth in {level}"])
    for level in dict.fromkeys([best, "embedding"]):
        places = tsne(levels[level])
        by_class = {f"class {each}": places[classes == each] for each in np.unique(classes)}
        by_label = {"right label": places[~wrong], "wrong label": places[wrong]}
        for series, what in ((by_class, "true class"), (by_label, "label")):
            caption = f"t-SNE of training rows, {PICTURED} noise."
            yield Chart(f"{level}, by {what}", caption, Plotter(list(series)).scatter(series))


def _levels(runs: list[Figures]) -> list[str]:
    return [name.removeprefix("truth in ") for name in runs[0] if name.startswith("truth in ")]


def _each(runs: list[Figures], figure: str) -> list[float]:
    return [figures[figure] for figures in runs]


def _share(hits: Tensor) -> float:
    return float(hits.double().mean())
