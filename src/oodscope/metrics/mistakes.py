"""Succ/Err: how well confidence tells a classifier's right answers from its wrong ones."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from oodscope.arrays import Array
from oodscope.errors import OodscopeError
from oodscope.metrics.calibration import expected_calibration_error, rms_calibration_error
from oodscope.metrics.intervals import Interval, bootstrap, wilson
from oodscope.metrics.ranking import Ranking, checked_scores, evaluate_scores
from oodscope.metrics.risk import least_aurc, running_risk, share_among_ties

RANKING_NAMES = {"auroc": "auroc", "aupr_succ": "aupr_in", "aupr_err": "aupr_out"}


@dataclass(frozen=True, eq=False)
class Mistakes:
    """Fractions in [0, 1]. Those that need both right and wrong answers are NaN without them."""

    accuracy: float
    ece: float
    rms_calibration_error: float
    aurc: float
    e_aurc: float
    auroc: float
    aupr_succ: float
    aupr_err: float
    mean_confidence_of_errors: float
    n: int
    n_errors: int
    ranking: Ranking | None = field(repr=False)
    """Every ranking metric, with right answers as ID and wrong ones as OOD."""
    confidence: Array = field(repr=False)
    """In rising order, with `correct` to match."""
    correct: Array = field(repr=False)
    bins: int = field(repr=False)

    @property
    def chance(self) -> dict[str, float]:
        """What a random confidence gets."""
        return {"auroc": 0.5, "aupr_succ": self.accuracy, "aupr_err": 1 - self.accuracy, "aurc": 1 - self.accuracy}

    @cached_property
    def intervals(self) -> dict[str, Interval]:
        """A 95% interval for each metric that is not NaN, computed on first use."""

        def resample(random: np.random.Generator) -> dict[str, float]:
            rows = np.sort(random.integers(self.n, size=self.n))
            return _figures(self.confidence[rows], self.correct[rows], self.bins)

        found = {"accuracy": wilson(self.n - self.n_errors, self.n)} | bootstrap(resample, self.n)
        if self.ranking is not None:
            found |= {name: self.ranking.intervals[source] for name, source in RANKING_NAMES.items()}
        return found


def evaluate_confidence(confidence: Any, correct: Any, *, bins: int = 15, trapezoid: bool = False) -> Mistakes:
    """Metrics for a probability that each prediction is right, given whether it was. `bins` is for the ECE."""
    confidence = checked_scores(confidence, "confidences").astype(np.float64)
    correct = checked_scores(correct, "values of `correct`")
    if len(correct) != len(confidence) or not np.isin(correct, (0, 1)).all():
        raise OodscopeError(f"`correct` must hold True or False for each of the {len(confidence)} confidences.")
    if confidence.min() < 0 or confidence.max() > 1:
        raise OodscopeError("Confidences must lie in [0, 1]. To rank by another score, use evaluate_scores.")
    order = np.argsort(confidence)
    confidence, correct = confidence[order], correct[order].astype(bool)
    errors = int((~correct).sum())
    ranking = None
    if 0 < errors < len(correct):
        ranking = evaluate_scores(-confidence[correct], -confidence[~correct], trapezoid=trapezoid)
    return Mistakes(
        accuracy=float(correct.mean()),
        **_figures(confidence, correct, bins),
        **{name: getattr(ranking, source, np.nan) for name, source in RANKING_NAMES.items()},
        mean_confidence_of_errors=float(confidence[~correct].mean()) if errors else np.nan,
        n=len(correct),
        n_errors=errors,
        ranking=ranking,
        confidence=confidence,
        correct=correct,
        bins=bins,
    )


def _figures(rising: Array, correct: Array, bins: int) -> dict[str, float]:
    shared = share_among_ties(rising, correct)  # so that the order of tied inputs cannot matter
    aurc = float(running_risk(1 - shared[::-1]).mean())
    return {
        "ece": expected_calibration_error(rising, correct, bins),
        "rms_calibration_error": rms_calibration_error(rising, shared),
        "aurc": aurc,
        "e_aurc": aurc - least_aurc(len(correct), int((~correct).sum())),
    }
