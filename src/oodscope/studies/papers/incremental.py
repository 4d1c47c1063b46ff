"""New classes without retraining (Lee et al. 2018, arXiv:1807.03888, section 3.3)."""

import copy
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

import oodscope
from oodscope.arrays import Array, as_array
from oodscope.features import Features
from oodscope.report.page import Section
from oodscope.report.plots import Chart, Plotter
from oodscope.report.tables import Table
from oodscope.stats.classifiers import fit_head
from oodscope.stats.moments import Gaussians
from oodscope.studies.lab import Lab
from oodscope.studies.report import FAILS, HOLDS, Claim, Report, judge, spread

TASKS = {
    "paper": {"cifar100": "CIFAR-100"},
    "small": {"cifar10": "CIFAR-10 (a substitute)", "mnist": "MNIST (a substitute)"},
}
METHODS = ("softmax", "Euclidean", "Mahalanobis")
PUBLISHED = {"softmax": "40.0 against 32.7, on CIFAR-100", "Euclidean": "40.0 against 32.9, on CIFAR-100"}
SHOTS = (5, 20, 100)
GUARD_COLUMNS = ("New class: labelled", "novel", "Old classes: accuracy", "novel", "Other classes: novel")
FOLDS, MOST_GUARDS, ROUNDING = 10, 5, 1e-9


@dataclass(frozen=True)
class Sweep:
    """What a bias on the new classes' scores trades: each test row is right on one side of its margin."""

    margins: Array
    new: Array
    right: Array
    """Among the classes of its own kind."""

    @classmethod
    def of(cls, scores: Tensor, labels: Tensor, base: int) -> Self:
        old, added = scores[:, :base].max(dim=1), scores[:, base:].max(dim=1)
        new = labels >= base
        right = torch.where(new, added.indices + base, old.indices) == labels
        return cls(*map(as_array, (added.values - old.values, new, right)))

    def curve(self, rows: slice = slice(None)) -> tuple[Array, Array]:
        """Accuracy on the base classes and on the new ones, as the bias grows."""
        order = np.argsort(-self.margins[rows])
        new, right = self.new[rows][order], self.right[rows][order]
        lost, gained = (np.append(0, (right & kind).cumsum()) / max(1, kind.sum()) for kind in (~new, new))
        return lost[-1] - lost, gained

    def area(self, rows: slice = slice(None)) -> float:
        base, new = self.curve(rows)
        return float(-np.diff(base) @ new[1:])


@dataclass(frozen=True)
class Run:
    sweeps: list[dict[str, Sweep]]
    """After each new class."""
    gap: float
    """The largest difference from a full refit's means and covariance, relative to their largest entry."""
    guarded: dict[int, Array]


def run(lab: Lab) -> Report:
    names = TASKS[lab.preset]
    for name in names:
        lab.split(lab.task(name))  # so that a missing set is named before any training
    runs = {title: [_run(lab, name, seed) for seed in lab.seeds()] for name, title in names.items()}
    areas = {
        title: {method: [[step[method].area() for step in each.sweeps] for each in own] for method in METHODS}
        for title, own in runs.items()
    }
    gap = max(each.gap for own in runs.values() for each in own)
    claims = [
        *(_claim(title, rival, own) for title, own in runs.items() for rival in PUBLISHED),
        Claim("Adding classes one at a time equals a full refit", f"to {gap:.0e}", HOLDS if gap < ROUNDING else FAILS),
    ]
    rows = [(title, *(spread([steps[-1] for steps in own[m]]) for m in METHODS)) for title, own in areas.items()]
    note = "Softmax is a logistic regression, refitted on every row so far. The other two keep no rows."
    table = Table(
        "Area under new-class against base-class accuracy, after the last class", ("Data", *METHODS), rows, note
    )
    charts = [chart for title, own in runs.items() for chart in _charts(title, own[0], areas[title])]
    guarded = {
        title: {n: np.mean([each.guarded[n] for each in own], axis=0) for n in own[0].guarded}
        for title, own in runs.items()
    }
    return Report(
        "New classes without retraining",
        "A network is trained on the first half of the classes and frozen; the others are added one at a time.",
        [Section("Three classifiers", [table], charts), Section("In a guard", [_guard_table(guarded)])],
        claims,
        {"areas": areas, "refit_gap": gap, "guard": guarded},
        {"seeds": lab.seeds()},
    )


def _run(lab: Lab, name: str, seed: int) -> Run:
    task = lab.task(name)
    split = lab.split(task)
    images, labels = split.train
    classes = int(labels.max()) + 1
    base = classes // 2
    model = lab.train(task.network, (images[labels < base], labels[labels < base]), **task.training, seed=seed)
    train, holdout, test = (lab.features(model, data) for data in split)
    gaussians, sweeps = Gaussians.of(train.main[labels < base], labels[labels < base]), []
    for label in range(base, classes):
        added, known, asked = train[labels == label], train[labels <= label], test[split.test[1] <= label]
        gaussians = gaussians.including(added.main, labels[labels == label])
        scores = _scores(gaussians, known, asked.main.double())
        sweeps.append({m: Sweep.of(scores[m], split.test[1][split.test[1] <= label], base) for m in METHODS})
    refit = Gaussians.of(train.main, labels)
    pairs = (gaussians.means, refit.means), (gaussians.covariance, refit.covariance)
    gap = max(float((ours - whole).abs().max() / whole.abs().max()) for ours, whole in pairs)
    return Run(sweeps, gap, _guarded(train, holdout, test, base, classes))


def _scores(gaussians: Gaussians, known: Features, rows: Tensor) -> dict[str, Tensor]:
    whitening = gaussians.whitening()
    return {
        "softmax": fit_head(gaussians, known, len(gaussians.labels)).logits(rows),
        "Euclidean": -torch.cdist(rows, gaussians.means).square(),
        "Mahalanobis": -torch.cdist(rows @ whitening, gaussians.means @ whitening).square(),
    }


def _guarded(train: Features, holdout: Features, test: Features, base: int, classes: int) -> dict[int, Array]:
    """By the number of examples, the `GUARD_COLUMNS` of the default guard with one class added."""
    taught, held, truth = (np.asarray(features.label_values()) for features in (train, holdout, test))
    plain, old = oodscope.fit(None, train[taught < base], holdout[held < base], false_alarm=0.05), truth < base
    results = defaultdict(list)
    for label in range(base, min(classes, base + MOST_GUARDS)):
        for shots in (0, *SHOTS):
            guard = copy.deepcopy(plain).add_class(label, train[taught == label][:shots]) if shots else plain
            found, own = guard.check(test), truth == label
            right, novel = found.label == truth.astype(str), found.verdict == "novel"
            parts = right[own], novel[own], right[old], novel[old], novel[~old & ~own]
            results[shots].append([part.mean() for part in parts])
    return {shots: np.mean(rows, axis=0) for shots, rows in results.items()}


def _claim(title: str, rival: str, runs: list[Run]) -> Claim:
    lasts = [each.sweeps[-1] for each in runs]
    ours, theirs = ([last[method].area() for last in lasts] for method in ("Mahalanobis", rival))
    folds = [slice(start, None, FOLDS) for start in range(FOLDS)]
    margin = 2 * np.std([lasts[0]["Mahalanobis"].area(f) - lasts[0][rival].area(f) for f in folds], ddof=1) / FOLDS**0.5
    verdict = judge(np.subtract(ours, theirs).tolist(), float(margin))
    text = f"Mahalanobis has a larger area than {rival}: {title}"
    return Claim(text, f"{spread(ours)} against {spread(theirs)}", verdict, PUBLISHED[rival])


def _charts(title: str, first: Run, areas: dict[str, list[list[float]]]) -> list[Chart]:
    plotter = Plotter(METHODS)
    growth = {m: (np.arange(1, len(runs[0]) + 1), 100 * np.mean(runs, axis=0)) for m, runs in areas.items()}
    trade = {method: sweep.curve() for method, sweep in first.sweeps[-1].items()}
    return [
        Chart(f"{title}: area", "After each new class.", plotter.lines(growth, "Classes added", "Area (%)")),
        Chart(
            f"{title}: the trade",
            "After the last class, as a bias on the new classes is swept.",
            plotter.curves(trade, "Base-class accuracy (%)", "New-class accuracy (%)"),
        ),
    ]


def _guard_table(guarded: dict[str, dict[int, Array]]) -> Table:
    rows = [
        (title, str(shots), *(spread([share]) for share in shares))
        for title, by_shots in guarded.items()
        for shots, shares in by_shots.items()
    ]
    note = f"Percent of test rows, at a false-alarm rate of 5%; the mean over up to {MOST_GUARDS} classes, added alone."
    return Table("Adding a class to the default guard", ("Data", "Examples", *GUARD_COLUMNS), rows, note)
