"""The Mahalanobis detector, step by step (Lee et al. 2018, arXiv:1807.03888, Figure 1 and Tables 1 and 2)."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

import oodscope
from oodscope import progress
from oodscope.arrays import as_array
from oodscope.features import Features
from oodscope.metrics.ranking import Ranking
from oodscope.report.page import Section
from oodscope.report.plots import Chart, Plotter
from oodscope.report.tables import Table
from oodscope.stats.moments import Gaussians
from oodscope.studies.lab import Lab
from oodscope.studies.papers._comparing import higher_auroc
from oodscope.studies.papers._mapping import tsne
from oodscope.studies.report import Claim, Report, judge, spread

EVERYTHING = {"signed": True, "lengths": "both", "layers": "all"}
METHODS: dict[str, tuple[str, dict[str, Any], str | None]] = {  # the detector, its options, and what tunes it
    "MSP": ("msp", {}, None),
    "ODIN": ("odin", {}, "svhn"),
    "last layer": ("mahalanobis", {}, None),
    "pre-processing": ("mahalanobis-full", {"layers": "none"}, "svhn"),
    "ensemble": ("mahalanobis-ensemble", {"signed": True}, "svhn"),
    "both": ("mahalanobis-full", {"signed": True}, "svhn"),
    "ODIN, on FGSM": ("odin", {}, "fgsm"),
    "both, on FGSM": ("mahalanobis-full", {"signed": True}, "fgsm"),
    # Beyond the paper:
    "both, with unit lengths too": ("mahalanobis-full", {"signed": True, "lengths": "both"}, "svhn"),
    "ensemble of all layers and both lengths": ("mahalanobis-ensemble", EVERYTHING, "svhn"),
    "ensemble, unsigned, on FGSM": ("mahalanobis-ensemble", {}, "fgsm"),
    "the same at unit length": ("mahalanobis-ensemble", {"lengths": "unit"}, "fgsm"),
}
CLAIMS = (  # the better method, the worse, and their published AUROCs
    ("The last layer's distance beats MSP", "last layer", "MSP", "93.92 against 89.88"),
    ("Input pre-processing helps", "pre-processing", "last layer", "98.30 against 93.92"),
    ("The layer ensemble helps", "ensemble", "last layer", "98.37 against 93.92"),
    ("Both beat the ensemble alone", "both", "ensemble", "99.14 against 98.37"),
    ("Both beat ODIN", "both", "ODIN", "99.14 against 96.65"),
    ("Tuned on FGSM alone, it beats ODIN", "both, on FGSM", "ODIN, on FGSM", "95.5 against 86.5"),
    ("Tuned on FGSM alone, it beats MSP", "both, on FGSM", "MSP", "95.5 against 89.9"),
)
COLUMNS = {
    "tnr95": "TNR95",
    "auroc": "AUROC",
    "detection_accuracy": "Detection accuracy",
    "aupr_in": "AUPR-In",
    "aupr_out": "AUPR-Out",
}
OTHER_SETS = {"cifar100": "CIFAR-100", "tin": "Tiny ImageNet"}
TUNING_ROWS = {"small": 500, "paper": 1000}  # of each kind
PICTURED_ROWS = 1500


def run(lab: Lab) -> Report:
    task = lab.task("cifar10")
    lab.shelf.require([task.train, task.test, "svhn", *OTHER_SETS], task.form)
    train, holdout, test = lab.split(task)
    svhn = lab.shelf.images("svhn", task.form, task.test_rows)[0]
    rows = min(TUNING_ROWS[lab.preset], len(svhn) // 2)
    negatives = {"svhn": svhn[:rows], "fgsm": "fgsm", None: None}
    novel = {"svhn": svhn[rows:]} | {name: lab.shelf.images(name, task.form, task.test_rows)[0] for name in OTHER_SETS}
    results: dict[str, dict[str, list[Ranking]]] = {method: defaultdict(list) for method in METHODS}
    tuned, features = defaultdict(list), []
    for seed in lab.seeds():
        model = lab.trained(task, seed)
        for method, (name, options, against) in METHODS.items():
            progress.say(f"Fitting {method}")
            detector, held = oodscope.detector(name, **options), holdout[0][: 2 * rows]
            guard = oodscope.fit(model, train, held, detector, outliers=negatives[against])
            known = guard.check(test[0][: task.test_rows]).score
            for set_name, images in novel.items():
                results[method][set_name].append(oodscope.evaluate_scores(known, guard.check(images).score))
            tuned[method].append({k: v for k, v in guard.detector.options.items() if k in ("temperature", "step")})
        features.append((lab.features(model, train), lab.features(model, test)))
    assumption, claim, accuracy = _assumption(features)
    return Report(
        "The Mahalanobis detector",
        f"CIFAR-10 against SVHN. Tuning uses {rows} holdout images, and as many others of SVHN or FGSM copies.",
        [Section("Detection", _tables(results, tuned)), assumption],
        [claim, *(higher_auroc(text, results[a]["svhn"], results[b]["svhn"], paper) for text, a, b, paper in CLAIMS)],
        {
            "accuracy": accuracy,
            "tuned": dict(tuned),
            "detection": {m: {s: [r.figures for r in runs] for s, runs in own.items()} for m, own in results.items()},
        },
        {"seeds": lab.seeds()},
    )


def _tables(results: dict[str, dict[str, list[Ranking]]], tuned: dict[str, list[dict[str, float]]]) -> list[Table]:
    steps = [
        (
            method,
            ", ".join(f"{option} {value:g}" for option, value in tuned[method][0].items()),
            *(spread([getattr(each, metric) for each in sets["svhn"]]) for metric in COLUMNS),
        )
        for method, sets in results.items()
    ]
    others = [
        (method, *(spread([each.auroc for each in sets[name]]) for name in OTHER_SETS))
        for method, sets in results.items()
    ]
    note = "Weights fitted to one kind of outlier need not suit another. The last four are our variants."
    return [
        Table("CIFAR-10 against SVHN", ("Method", "Tuned to", *COLUMNS.values()), steps, text_columns=2),
        Table("AUROC of the same detectors on other sets", ("Method", *OTHER_SETS.values()), others, note),
    ]


def _assumption(runs: list[tuple[Features, Features]]) -> tuple[Section, Claim, dict[str, list[float]]]:
    """If the classes are Gaussians with one covariance, the nearest of them should classify as well as the softmax."""
    accuracy: dict[str, list[float]] = {"softmax": [], "Gaussians": []}
    for train, test in reversed(runs):  # the first run is the one pictured
        assert train.labels is not None and test.labels is not None and test.logits is not None
        gaussians = Gaussians.of(train.main, train.labels)
        points, means = (rows.double() @ gaussians.whitening() for rows in (test.main, gaussians.means))
        for name, scores in (("softmax", test.logits), ("Gaussians", -torch.cdist(points, means))):
            accuracy[name].insert(0, float((scores.argmax(dim=1) == test.labels).double().mean()))
    slack = [0.01 + ours - theirs for ours, theirs in zip(accuracy["Gaussians"], accuracy["softmax"], strict=True)]
    ours = f"accuracy {spread(accuracy['Gaussians'])} against {spread(accuracy['softmax'])}"
    claim = Claim("The class Gaussians classify as well as the softmax, within a point", ours, judge(slack))
    assert test.labels is not None
    charts = [_map(test[:PICTURED_ROWS]), _quantiles(points - means[test.labels], means)]
    return Section("Do the classes look Gaussian?", charts=charts), claim, accuracy


def _map(test: Features) -> Chart:
    places, labels = tsne(test.main), np.asarray(test.label_values())
    series = {f"class {label}": places[labels == label] for label in np.unique(labels)}
    return Chart(
        "Test embeddings by class", "By t-SNE. A Gaussian class is one cluster.", Plotter(list(series)).scatter(series)
    )


def _quantiles(residuals: Tensor, means: Tensor) -> Chart:
    from scipy.special import ndtri  # slow to import

    axes = torch.linalg.svd(means - means.mean(dim=0)).Vh
    along = (residuals @ axes.T).tensor_split([len(means) - 1], dim=1)
    shares = np.linspace(0.002, 0.998, 250)
    series = {"Gaussian": (ndtri(shares), ndtri(shares))}
    for name, values in zip(("between the classes", "other directions"), along, strict=True):
        series[name] = ndtri(shares), np.quantile(as_array(values), shares)
    caption = "Whitened test embeddings less their class mean. Gaussian classes would follow the straight line."
    return Chart("Quantiles", caption, Plotter(list(series)).lines(series, "Standard normal", "Observed"))
