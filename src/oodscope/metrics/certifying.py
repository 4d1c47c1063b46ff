"""Learn then Test (Angelopoulos et al. 2021, arXiv:2110.01052): a confidence cut whose error rate is certified.

Given how many rows a fixed cut accepts, their errors are binomial, so each cut has an exact test of "the error rate
is above the target". Cuts are tested from high to low, and a run of tests ends at its first failure; that needs no
correction for their number. A high cut may accept too few rows to pass, so runs start at several places, each with
a share of the allowed chance of being wrong, and a run that reaches the next start hands its share on (the fallback
procedure). The starts are fixed before the rows are seen: that is what keeps the bound valid over all cuts at once.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from oodscope import options
from oodscope.arrays import Array

STARTS = {1e-4: 0.05, 1 / 32: 0.1, 1 / 4: 0.2, 1: 0.4, 4: 0.2, math.inf: 0.05}
"""1 − cut as a multiple of the error rate, and that start's share. A calibrated confidence passes most easily near
1; the outer starts serve confidences that are far too high or too low."""
ROUND_RATES = np.outer([1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1], [1, 1.5, 2, 3, 4, 5, 7]).ravel()


def certified_cut(confidence: Array, correct: Array, error_rate: float, assurance: float) -> float | None:
    """The lowest cut, if any, at or above which the error rate is within `error_rate`, with chance `assurance`."""
    return _Counts.of(confidence, correct).lowest_cut(error_rate, assurance)


def require_target(error_rate: float, assurance: float) -> None:
    options.share(error_rate, "error_rate", 0.01)
    options.share(assurance, "assurance", 0.95)


@dataclass(frozen=True)
class _Counts:
    """The distinct confidences, rising, and the rows and errors at or above each; those end in a zero."""

    levels: Array
    rows: Array
    errors: Array

    @classmethod
    def of(cls, confidence: Array, correct: Array) -> Self:
        levels, places = np.unique(confidence, return_inverse=True)
        rows, errors = (np.bincount(each, minlength=len(levels) + 1) for each in (places, places[~correct]))
        return cls(levels, rows[::-1].cumsum()[::-1], errors[::-1].cumsum()[::-1])

    def times(self, factor: float) -> Self:
        return replace(self, rows=(self.rows * factor).astype(int), errors=(self.errors * factor).astype(int))

    def lowest_cut(self, error_rate: float, assurance: float) -> float | None:
        from scipy.special import bdtr  # slow to import, and not needed for checking

        starts = [max(0.0, 1 - multiple * error_rate) for multiple in STARTS]
        lowest, allowed = None, 0.0
        for start, end, share in zip(starts, [*starts[1:], 0.0], STARTS.values(), strict=True):
            allowed += share * (1 - assurance)
            # A cut between two levels accepts the same rows as the higher one, so these stand for every cut.
            cuts = np.append(start, self.levels[(end <= self.levels) & (self.levels < start)][::-1])
            places = np.searchsorted(self.levels, cuts)
            passed = np.logical_and.accumulate(bdtr(self.errors[places], self.rows[places], error_rate) <= allowed)
            if passed[0]:
                lowest = float(cuts[passed][-1])
            if not passed[-1]:
                allowed = 0.0
        return lowest


def what_is_needed(confidence: Array, correct: Array, error_rate: float, assurance: float, rows: int) -> str:
    """Why there is no certified cut. `rows` counts these and any that no cut would accept."""
    counts = _Counts.of(confidence, correct)
    factors = (2 ** (step / 2) for step in range(1, 25))
    factor = next((each for each in factors if counts.times(each).lowest_cut(error_rate, assurance) is not None), None)
    higher = (float(rate) for rate in ROUND_RATES if rate > error_rate)
    reachable = next((rate for rate in higher if counts.lowest_cut(rate, assurance) is not None), None)
    fewest = math.ceil(math.log(1 - assurance) / math.log1p(-error_rate))
    if counts.rows[0] < fewest:
        cause = f"That takes at least {fewest:,} accepted rows even if none is wrong."
    elif factor is None:
        cause = "Even the most confident answers are wrong too often, so it takes a better model or cleaner labels."
    else:
        cause = "Too few of them are confident and right."
    more = "" if factor is None else f" Give more labelled rows: about {_rounded_up(rows * factor):,}, if like these."
    instead = "" if reachable is None else f" These can certify {reachable * 100:g}%."
    return (
        f"{rows:,} rows cannot certify an error rate of {error_rate * 100:g}% with {assurance * 100:g}% assurance. "
        f"{cause}{more}{instead}"
    )


def _rounded_up(count: float) -> int:
    step: int = 10 ** max(0, int(math.log10(count)) - 1)
    return math.ceil(count / step) * step
