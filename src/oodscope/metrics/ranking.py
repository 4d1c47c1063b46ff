"""How well a score separates in-distribution (ID) inputs from out-of-distribution (OOD) ones."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from oodscope.arrays import Array, as_array
from oodscope.errors import OodscopeError
from oodscope.metrics.intervals import Interval, around_auroc, bootstrap


@dataclass(frozen=True, eq=False)
class Tally:
    """How many ID and OOD scores lie at or below each distinct score, after a leading zero.

    Tied scores share an entry, so they cross every threshold together.
    """

    id: Array
    ood: Array

    @classmethod
    def of(cls, id_scores: Array, ood_scores: Array) -> Self:
        scores = np.concatenate([id_scores, ood_scores])
        scores[: len(id_scores)].sort()
        scores[len(id_scores) :].sort()
        order = scores.argsort(kind="stable")  # merges the two sorted runs in linear time
        scores = scores[order]
        ends = np.flatnonzero(np.concatenate([[True], scores[1:] != scores[:-1], [True]]))
        ood = np.zeros(len(scores) + 1, dtype=np.int64)
        np.cumsum(order >= len(id_scores), out=ood[1:])
        ood = ood if len(ends) == len(ood) else ood[ends]
        return cls(ends - ood, ood)

    def resampled(self, random: np.random.Generator) -> "Tally":
        def redraw(counts: Array) -> Array:
            drawn = np.bincount(random.integers(1, counts[-1] + 1, counts[-1]), minlength=counts[-1] + 1)
            return drawn.cumsum()[counts]

        return Tally(redraw(self.id), redraw(self.ood))

    def flipped(self) -> "Tally":
        """Counted from the highest score down, with the two kinds exchanged."""
        return Tally(self.ood[-1] - self.ood[::-1], self.id[-1] - self.id[::-1])

    def precision(self) -> Array:
        """The ID share of the scores at or below each; 1 before there are any."""
        seen = self.id + self.ood
        empty = int(np.searchsorted(seen, 1))
        seen[:empty] = 1
        precision: Array = self.id / seen
        precision[:empty] = 1
        return precision

    def figures(self, trapezoid: bool) -> dict[str, float]:
        n_id, n_ood, flipped = int(self.id[-1]), int(self.ood[-1]), self.flipped()
        ood_steps = np.diff(self.ood)
        twice_ordered = int(ood_steps @ self.id[1:]) + int(ood_steps @ self.id[:-1])
        return {
            "auroc": twice_ordered / (2 * n_id * n_ood),
            "aupr_in": self._precision_recall_area(trapezoid),
            "aupr_out": flipped._precision_recall_area(trapezoid),
            "fpr95_id_positive": self._false_positives_at_95(),
            "fpr95_ood_positive": flipped._false_positives_at_95(),
            "detection_accuracy": 0.5 + int((self.id * n_ood - self.ood * n_id).max()) / (2 * n_id * n_ood),
        }

    def _precision_recall_area(self, trapezoid: bool) -> float:
        precision = self.precision()
        heights = (precision[1:] + precision[:-1]) / 2 if trapezoid else precision[1:]
        heights *= np.diff(self.id)
        return float(heights.sum() / self.id[-1])

    def _false_positives_at_95(self) -> float:
        needed = (95 * int(self.id[-1]) + 99) // 100
        return float(self.ood[np.searchsorted(self.id, needed)] / self.ood[-1])

    def auroc_variance(self) -> float:
        """DeLong's estimate: the variance of each score's placement among the other kind."""
        variance = 0.0
        for own, other in ((self.id, self.ood), (self.ood, self.id)):
            weights, placements = np.diff(own), (other[1:] + other[:-1]) / (2 * other[-1])
            mean = np.average(placements, weights=weights)
            variance += float(np.average((placements - mean) ** 2, weights=weights)) / max(1, int(own[-1]) - 1)
        return variance


@dataclass(frozen=True, eq=False)
class Ranking:
    """In/Out metrics, as fractions in [0, 1]."""

    auroc: float
    aupr_in: float
    aupr_out: float
    fpr95_id_positive: float
    """The share of OOD inputs let through when 95% of ID inputs are accepted."""
    fpr95_ood_positive: float
    """The share of ID inputs rejected when 95% of OOD inputs are caught."""
    detection_accuracy: float
    n_id: int
    n_ood: int
    tally: Tally = field(repr=False)
    trapezoid: bool = field(repr=False)

    @property
    def tnr95(self) -> float:
        return 1 - self.fpr95_id_positive

    @property
    def chance(self) -> dict[str, float]:
        """What a random score gets on each metric."""
        id_share = self.n_id / (self.n_id + self.n_ood)
        return {
            "auroc": 0.5,
            "aupr_in": id_share,
            "aupr_out": 1 - id_share,
            "fpr95_id_positive": 0.95,
            "fpr95_ood_positive": 0.95,
            "detection_accuracy": 0.5,
        }

    @property
    def figures(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in self.chance}

    @cached_property
    def auroc_interval(self) -> Interval:
        """DeLong's 95% interval."""
        return around_auroc(self.auroc, self.tally.auroc_variance(), min(self.n_id, self.n_ood))

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """A 95% interval for each metric; those other than AUROC's are bootstrapped on first use."""
        rows = min(self.n_id, self.n_ood)
        drawn = bootstrap(lambda random: self.tally.resampled(random).figures(self.trapezoid), rows)
        return drawn | {"auroc": self.auroc_interval}


def evaluate_scores(id_scores: Any, ood_scores: Any, *, trapezoid: bool = False) -> Ranking:
    """Metrics for a score that is larger for OOD inputs.

    AUPR is average precision; with `trapezoid` it is the trapezoid area that OpenOOD reports.
    """
    id_scores, ood_scores = checked_scores(id_scores, "ID scores"), checked_scores(ood_scores, "OOD scores")
    tally = Tally.of(id_scores, ood_scores)
    figures = tally.figures(trapezoid)
    return Ranking(**figures, n_id=len(id_scores), n_ood=len(ood_scores), tally=tally, trapezoid=trapezoid)


def checked_scores(values: Any, what: str) -> Array:
    scores = as_array(values)
    if scores.ndim == 2 and scores.shape[1] == 1:
        scores = scores[:, 0]
    if scores.ndim != 1 or scores.dtype.kind not in "biuf":
        raise OodscopeError(f"The {what} are {scores.dtype} of shape {scores.shape}; give one number an input.")
    if not len(scores):
        raise OodscopeError(f"The {what} are empty. Give at least one.")
    if np.isnan(scores).any():
        raise OodscopeError(f"The {what} hold NaN. Leave out invalid inputs first.")
    return scores
