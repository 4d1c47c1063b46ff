"""Detecting adversarial inputs (Lee et al. 2018, arXiv:1807.03888, Table 3)."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

import oodscope
from oodscope import progress
from oodscope.detectors import Detector, ModelDetector, Needs
from oodscope.detectors.base import detector_from, summariser_for
from oodscope.errors import OodscopeError
from oodscope.evaluation.adversarial import CAVEAT
from oodscope.evaluation.attacking import USUAL_NOISE, Noise, Triples
from oodscope.features import Features
from oodscope.metrics.ranking import Ranking
from oodscope.models.layers import Layers
from oodscope.models.view import View
from oodscope.perturb.attacks import ATTACKS
from oodscope.report.page import Section
from oodscope.report.tables import Table
from oodscope.stats.summary import Summary
from oodscope.studies.lab import Lab
from oodscope.studies.papers._comparing import higher_auroc
from oodscope.studies.report import Report, spread
from oodscope.studies.shelf import Labelled

FULL = "Mahalanobis"
DETECTORS = {
    "KD+PU": "kd-pu",
    "LID": "lid",
    FULL: "mahalanobis-full,signed=true",
    "The same, no step": "mahalanobis-ensemble,signed=true",
    "No step, with unit lengths too": "mahalanobis-ensemble,signed=true,lengths=both",
    "The same on all layers": "mahalanobis-ensemble,signed=true,lengths=both,layers=all",
}
TITLES = {"fgsm": "FGSM", "bim": "BIM", "deepfool": "DeepFool", "cw": "CW"}
SETTINGS = {
    "known": "Tuned on the attack itself",
    "unknown": "Tuned on FGSM alone",
    "matched": "Tuned on the attack itself, with noise as large as the attack",
}
PUBLISHED: dict[str, dict[str, tuple[float | None, ...]]] = {  # for ResNet-34, in the order of `TITLES`
    "known": {
        "KD+PU": (81.21, 82.28, 81.07, 55.93),
        "LID": (99.69, 96.28, 88.51, 82.23),
        FULL: (99.94, 99.57, 91.57, 95.84),
    },
    "unknown": {
        "KD+PU": (None, 16.16, 76.80, 56.30),
        "LID": (None, 95.38, 71.86, 77.53),
        FULL: (None, 98.91, 78.06, 93.90),
    },
}
ROWS = {"small": (300, 1000), "paper": (1000, None)}  # images that tune, from the holdout, and that test
BATCH = 100

Results = dict[tuple[str, str, str], list[Ranking]]
"""By setting, detector and attack, one for each run."""


@dataclass(frozen=True)
class Copies:
    """Batches of one kind of input, with their features."""

    batches: Sequence[Tensor]
    features: Sequence[Features]

    def scores(self, detector: Detector, model: View) -> Tensor:
        if not isinstance(detector, ModelDetector):
            return detector.score(Features.concatenate(self.features))
        return torch.cat(
            [detector.score_inputs(*each, model) for each in zip(self.batches, self.features, strict=True)]
        )


@dataclass(frozen=True)
class _Tapped:
    """The model with one choice of layers, and the statistics of the training data there."""

    model: View
    summary: Summary

    @classmethod
    def of(cls, lab: Lab, network: nn.Module, train: Labelled, layers: Layers) -> Self:
        reader = lab.reader(network, train, layers=layers)
        assert reader.met.extractor is not None
        features, detectors = reader(train), [detector_from(text) for text in DETECTORS.values()]
        summariser = summariser_for(detectors, features.parts | Needs.GRADIENTS)
        summariser.update(features)
        return cls(View(reader.met.extractor, 0, 1), summariser.finish())

    def tuned(self, text: str, ordinary: Copies, attacked: Copies) -> Detector:
        detector = detector_from(text).learn(self.summary).to(self.model.device)
        if isinstance(detector, ModelDetector):
            detector.tune_inputs(ordinary.batches, attacked.batches, self.model)
        else:
            detector.tune(*(Features.concatenate(side.features) for side in (ordinary, attacked)))
        return detector


def run(lab: Lab) -> Report:
    task = lab.task("cifar10")
    train, holdout, test = lab.split(task)
    tuning, testing = ((x[:rows], y[:rows]) for (x, y), rows in zip((holdout, test), ROWS[lab.preset], strict=True))
    results: Results = defaultdict(list)
    strength: dict[str, dict[str, list[float]]] = {attack: defaultdict(list) for attack in ATTACKS}
    for seed in lab.seeds():
        network = lab.trained(task, seed)
        wanted = {title: detector_from(text).layers_wanted() or "stages" for title, text in DETECTORS.items()}
        tapped = {layers: _Tapped.of(lab, network, train, layers) for layers in set(wanted.values())}
        model = tapped["stages"].model
        random, on_fgsm = torch.Generator().manual_seed(seed), dict[str, Detector]()
        for attack in ATTACKS:
            progress.say(f"Attacking with {TITLES[attack]}")
            attacked = [_attacked(model, data, attack) for data in (tuning, testing)]
            noises: dict[str, Noise] = {"known": USUAL_NOISE, "matched": "matched"}
            for setting, noise in noises.items():
                triples = [[Triples.of(model, *batch, noise, random) for batch in part] for part in attacked]
                sides = {
                    layers: [_sides(each.model, part, attack) for part in triples] for layers, each in tapped.items()
                }
                titles = [title for title in DETECTORS if setting == "known" or title != FULL]  # it is the slowest
                tried = {(setting, t): tapped[wanted[t]].tuned(DETECTORS[t], *sides[wanted[t]][0]) for t in titles}
                if setting == "known":
                    tried |= {("unknown", title): detector for title, detector in on_fgsm.items()}
                    on_fgsm = on_fgsm or {title: detector for (_, title), detector in tried.items()}
                    for name, value in _strength(triples[1], len(testing[0])).items():
                        strength[attack][name].append(value)
                for (tuning_kind, title), detector in tried.items():
                    scores = (side.scores(detector, tapped[wanted[title]].model) for side in sides[wanted[title]][1])
                    results[tuning_kind, title, attack].append(oodscope.evaluate_scores(*scores))
    return _report(lab, results, strength, len(tuning[0]), len(testing[0]))


def _attacked(model: View, data: Labelled, attack: str) -> list[tuple[Tensor, Tensor, Tensor]]:
    """In batches: the images that the model classifies rightly, their attacked copies, and their classes."""
    images, labels = (part.to(model.device) for part in data)
    with torch.no_grad():
        right = torch.cat([model.logits(batch).argmax(dim=1) for batch in images.split(BATCH)]) == labels
    batches = zip(images[right].split(BATCH), labels[right].split(BATCH), strict=True)
    return [(x, ATTACKS[attack](model, x, y), y) for x, y in batches if len(x)]


def _sides(model: View, triples: list[Triples], attack: str) -> tuple[Copies, Copies]:
    """The clean and noisy copies of the kept triples, and the attacked ones."""
    kept = [copies for each in triples if len((copies := each.kept())[0])]
    if not kept:
        raise OodscopeError(f"{TITLES[attack]} changed no right answer, so there is nothing to detect. Train longer.")
    clean, noisy, attacked = zip(*kept, strict=True)
    ordinary = (*clean, *noisy)
    return Copies(ordinary, [*map(model.features, ordinary)]), Copies(attacked, [*map(model.features, attacked)])


def _strength(triples: list[Triples], rows: int) -> dict[str, float]:
    lengths = torch.cat(
        [(attacked - clean).flatten(1).norm(dim=1) for clean, _, attacked in map(Triples.kept, triples)]
    )
    return {
        "clean": sum(len(each.clean) for each in triples) / rows,
        "attacked": sum(int(each.withstood_attack.sum()) for each in triples) / rows,
        "kept": len(lengths) / rows,
        "length": float(lengths.median()),
    }


def _report(lab: Lab, results: Results, strength: dict[str, dict[str, list[float]]], tuning: int, test: int) -> Report:
    aurocs = {key: [each.auroc for each in runs] for key, runs in results.items()}
    tables = [
        Table(
            f"AUROC. {heading}",
            ("Detector", *TITLES.values()),
            [
                (title, *(spread(aurocs[key]) if (key := (setting, title, a)) in aurocs else "–" for a in TITLES))
                for title in DETECTORS
                if (setting, title, "bim") in aurocs
            ],
        )
        for setting, heading in SETTINGS.items()
    ]
    rows = [
        (TITLES[attack], *(spread(own[name]) for name in ("clean", "attacked", "kept")), f"{own['length'][0]:.2f}")
        for attack, own in strength.items()
    ]
    columns = ("Attack", "Clean accuracy", "Attacked", "Triples kept (%)", "Median L2")
    claims = [
        higher_auroc(
            f"Mahalanobis beats {rival} on {title}" + (", tuned on FGSM" if setting == "unknown" else ""),
            results[setting, FULL, attack],
            results[setting, rival, attack],
            f"{published[FULL][place]:.2f} against {published[rival][place]:.2f}",
        )
        for setting, published in PUBLISHED.items()
        for place, (attack, title) in enumerate(TITLES.items())
        for rival in ("KD+PU", "LID")
        if published[rival][place] is not None
    ]
    return Report(
        "Detecting adversarial inputs",
        f"CIFAR-10. Triples of {tuning:,} holdout images tune each detector, and of {test:,} test images test it.",
        [Section("Attacks", [Table("Accuracy", columns, rows)]), Section("Detection", tables, note=CAVEAT)],
        claims,
        {"attacks": strength, "auroc": {" / ".join(key): values for key, values in aurocs.items()}},
        {"seeds": lab.seeds(), "noise": USUAL_NOISE},
    )
