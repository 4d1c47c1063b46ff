"""What the studies of training methods share: their sets, the exposed network, and how networks are compared."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from oodscope.arrays import Array, as_array
from oodscope.detectors.softmax_baseline import log_odds_against_top
from oodscope.metrics.calibration import expected_calibration_error
from oodscope.metrics.intervals import Z
from oodscope.metrics.ranking import evaluate_scores
from oodscope.models.saved import TrainedModel
from oodscope.recipes.outlier_exposure import OutlierExposure
from oodscope.report.tables import Table
from oodscope.studies.lab import Lab
from oodscope.studies.presets import Task
from oodscope.studies.report import INCONCLUSIVE, LEAST_ACCURACY, judge, spread

OUTLIERS = "tin"
"""No test set comes from ImageNet, as these do."""
NOVEL = {
    "mnist": {"notmnist": "notMNIST", "fashion": "Fashion", "omniglot": "Omniglot", "cifar10": "Grey CIFAR-10"},
    "cifar10": {"cifar100": "CIFAR-100", "svhn": "SVHN", "textures": "Textures", "places": "Places"},
}
TRAINING_SHARE = 0.8  # of the outliers; the others are for tuning detectors
EXPOSURE = {"paper": OutlierExposure(), "small": OutlierExposure(ratio=1)}

RESAMPLES = 100
ONE_SEED = 0.01  # with no second seed to show the spread between runs, a smaller difference is not judged
PRECAUTIONS = (
    "A verdict needs every seed to agree, and a difference beyond both the seeds' spread and the paired 95% interval "
    f"of the test sets; with one seed, also beyond {100 * ONE_SEED:g} point. Nothing is judged on networks under "
    f"{LEAST_ACCURACY:.0%} accuracy."
)

Figures = dict[str, Array]
"""Each figure has a row for each seed. The first column is as measured, and the others are on resampled test sets,
which are the same for all networks: so differences between figures are paired."""


@dataclass
class Setting:
    """A task with its outliers and novel test sets."""

    lab: Lab
    name: str
    task: Task

    def __post_init__(self) -> None:
        task, shelf = self.task, self.lab.shelf
        shelf.require([task.train, task.test, OUTLIERS, *NOVEL[self.name]], task.form)
        self.novel = {title: self.images(name) for name, title in NOVEL[self.name].items()}
        outliers = self.images(OUTLIERS)
        self.outliers, self.spare_outliers = outliers.tensor_split([round(TRAINING_SHARE * len(outliers))])

    def images(self, name: str) -> Tensor:
        return self.lab.shelf.images(name, self.task.form, self.task.test_rows)[0]

    def trained(self, seed: int, **changes: Any) -> TrainedModel:
        return self.lab.trained(self.task, seed, **changes)

    def fine_tuned(self, seed: int, **changes: Any) -> TrainedModel:
        return self.trained(seed, start=self.trained(seed), **self.task.fine_tuning | changes)

    def exposed(self, seed: int) -> TrainedModel:
        return self.fine_tuned(seed, recipe=EXPOSURE[self.lab.preset], outliers=self.outliers)

    def by_softmax(self, model: TrainedModel, novel: Mapping[str, Tensor] | None = None) -> Figures:
        """Accuracy, calibration and the detection by `msp`, on the whole of the task's test set."""
        images, labels = self.lab.split(self.task).test
        known, novel = self._logits(model, images), novel or self.novel
        confidence, correct = as_array(known.softmax(dim=1).amax(dim=1)), as_array(known.argmax(dim=1) == labels)
        scores = {name: as_array(log_odds_against_top(self._logits(model, each))) for name, each in novel.items()}
        draws = _draws(len(correct), 0)
        return detection(as_array(log_odds_against_top(known)), scores) | {
            "accuracy": correct[draws].mean(axis=1)[None],
            "ece": np.array([[expected_calibration_error(confidence[rows], correct[rows]) for rows in draws]]),
        }

    def _logits(self, model: TrainedModel, images: Tensor) -> Tensor:
        logits = self.lab.features(model, images).logits
        assert logits is not None
        return logits


def detection(known: Array, novel: Mapping[str, Array]) -> Figures:
    """`auroc SET` and the like for each novel set, and `auroc` for their mean."""
    figures, known_draws = Figures(), known[_draws(len(known), 0)]
    for index, (name, scores) in enumerate(novel.items(), 1):
        rankings = list(map(evaluate_scores, known_draws, scores[_draws(len(scores), index)]))
        for metric in ("auroc", "tnr95", "detection_accuracy"):
            figures[f"{metric} {name}"] = values = np.array([[getattr(each, metric) for each in rankings]])
            figures[metric] = figures.get(metric, 0) + values / len(novel)
    return figures


def over_seeds(runs: Sequence[Mapping[str, Figures]]) -> dict[str, Figures]:
    return {
        name: {figure: np.concatenate([run[name][figure] for run in runs]) for figure in figures}
        for name, figures in runs[0].items()
    }


def verdict(gain: Array, networks: Iterable[Figures]) -> str:
    """Of the claim that the gain is positive. See `PRECAUTIONS`."""
    if min(each["accuracy"][:, 0].min() for each in networks) < LEAST_ACCURACY:
        return INCONCLUSIVE
    interval = Z * float(gain[:, 1:].mean(axis=0).std())
    return judge(gain[:, 0].tolist(), max(interval, ONE_SEED if len(gain) == 1 else 0))


def shown(figure: Array, digits: int = 1) -> str:
    return spread(figure[:, 0].tolist(), digits)


def change(before: Array, after: Array, digits: int = 1) -> str:
    return f"{shown(before, digits)} → {shown(after, digits)}"


def table(title: str, results: Mapping[str, Figures], columns: Mapping[str, str], note: str, digits: int = 1) -> Table:
    """`columns` gives each heading's figure."""
    rows = [(name, *(shown(each[figure], digits) for figure in columns.values())) for name, each in results.items()]
    return Table(title, ("", *columns), rows, note)


def measured(results: Mapping[str, Figures]) -> dict[str, dict[str, Array]]:
    """Without the resamples, for the JSON file."""
    return {name: {figure: values[:, 0] for figure, values in each.items()} for name, each in results.items()}


def _draws(count: int, seed: int) -> Array:
    """All rows once, and then resamples of them."""
    return np.vstack([np.arange(count), np.random.default_rng(seed).integers(count, size=(RESAMPLES, count))])
