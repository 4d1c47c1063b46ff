"""Conformal p-values (Bates et al., arXiv:2104.08279) and the promise that they keep."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import Array
from oodscope.errors import OodscopeError, listing
from oodscope.guard.lookup import Lookup, Steps
from oodscope.options import share

TIE_MARGIN = 1e-4
PRIOR_ROWS = 3  # how many rows a usual spread counts for
LEVELS = np.union1d(np.geomspace(1e-9, 1e-3, 61), np.arange(1, 1000) / 1000)  # that a predicted p-value may take


@dataclass(frozen=True)
class Promise:
    false_alarm: float = 0.05
    assurance: float | None = None
    """The chance that the rate holds for this very holdout. None: it holds on average over holdouts."""
    per_class: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "false_alarm", share(self.false_alarm, "false_alarm", 0.05))
        if self.assurance is not None:
            object.__setattr__(self, "assurance", share(self.assurance, "assurance", 0.95))
        object.__setattr__(self, "per_class", bool(self.per_class))

    def p_values(self, rows: int) -> Array:
        """The p-value of a score that 0, 1, ..., `rows` calibration scores reach."""
        ranks = np.arange(1, rows + 2)
        if self.assurance is None:
            return ranks / (rows + 1)
        from scipy.special import betaincinv  # slow to import, and rarely needed

        # Flagging up to rank j has a false-alarm rate of law Beta(j, n + 1 − j); report its upper quantile.
        return np.append(betaincinv(ranks[:-1], rows + 1 - ranks[:-1], self.assurance), 1.0)

    def verdicts(self, p_values: Array, shift_p_values: Array) -> Array:
        shifted = np.where(shift_p_values <= self.false_alarm, "shifted", "known")
        return np.where(p_values <= self.false_alarm, "novel", shifted)

    def ranks_flagged(self, rows: int) -> int:
        return int((self.p_values(rows) <= self.false_alarm).sum())

    @property
    def rows_needed(self) -> int:
        """With fewer, no input could ever be flagged."""
        if self.assurance is None:
            return math.ceil(1 / self.false_alarm - 1 - 1e-9)
        return math.ceil(math.log(1 - self.assurance) / math.log1p(-self.false_alarm))

    def require_rows(self, rows: int, detail: str = "") -> None:
        if rows < self.rows_needed:
            raise OodscopeError(
                f"The holdout is too small: it has {rows} rows{detail}, but {self} needs at least "
                f"{self.rows_needed}. Give more rows, or allow a higher rate."
            )

    def require_rows_per_class(self, rows_by_class: dict[str, int]) -> None:
        short = [f"{name} ({rows})" for name, rows in rows_by_class.items() if rows < self.rows_needed]
        if self.per_class and short:
            raise OodscopeError(
                f"The holdout is too small for thresholds per class: {self} needs at least {self.rows_needed} "
                f"rows predicted as each class, and these have fewer: {listing(short)}. Give more rows of "
                "them, allow a higher rate, or use one threshold for all."
            )

    def __str__(self) -> str:
        assured = "" if self.assurance is None else f" with {self.assurance * 100:g}% assurance"
        return f"a false-alarm rate of {self.false_alarm * 100:g}%{assured}"


@dataclass(frozen=True, eq=False)
class Conformal:
    """The scores of ordinary rows that took no part in fitting, and the classes predicted for them."""

    scores: Array
    predictions: Array
    promise: Promise

    def p_values(self, scores: Array, predictions: Array) -> Array:
        p_values = self._pooled(scores)
        if self.promise.per_class:
            for predicted in self._by_class.keys() & set(predictions.tolist()):
                rows = predictions == predicted
                p_values[rows] = self._by_class[predicted](scores[rows])
        return p_values

    def on_tensors(self, classes: int) -> Callable[[Tensor, Tensor], Tensor]:
        """`p_values`, for a traced graph."""
        own = self._by_class if self.promise.per_class else {}
        lookup, which = Lookup([self._pooled, *own.values()]), torch.zeros(classes + 1, dtype=torch.int64)
        which[list(own)] = torch.arange(1, len(own) + 1)  # the last entry serves the prediction −1
        return lambda scores, predictions: lookup(scores, which[predictions])

    @property
    def threshold(self) -> float | None:
        """The score above which an input is flagged; None if that depends on its class."""
        if self.promise.per_class:
            return None
        return float(self._pooled.bounds[-self.promise.ranks_flagged(len(self.scores))])

    @cached_property
    def _pooled(self) -> Steps:
        return _ranking(self.scores, self.promise)

    @cached_property
    def _by_class(self) -> dict[int, Steps]:
        """A class that the holdout lacks has no threshold of its own, and uses the pooled one."""
        classes, counts = np.unique(self.predictions, return_counts=True)
        enough = classes[counts >= self.promise.rows_needed].tolist()
        return {each: _ranking(self.scores[self.predictions == each], self.promise) for each in enough}


@dataclass(frozen=True, eq=False)
class Reference:
    """The scores of one class's rows, which may be too few for the promise."""

    held_out: Array
    others: Array
    usual_spread: float
    limit: float = math.inf
    """What the prediction never lets pass, unless one of the class's own rows went further."""

    def steps(self, promise: Promise) -> Steps:
        """Conformal with enough held-out rows; until then Student's prediction, which promises nothing."""
        if len(self.held_out) >= promise.rows_needed:
            return _ranking(self.held_out, promise)
        from scipy.special import stdtrit  # slow to import, and rarely needed

        known = np.concatenate([self.held_out, self.others])
        freedom = len(known) - 1 + PRIOR_ROWS
        variance = (len(known) * known.var() + PRIOR_ROWS * self.usual_spread**2) / freedom * (1 + 1 / len(known))
        levels = np.union1d(LEVELS, promise.false_alarm)[::-1]  # rounding up to these changes no verdict
        bounds = known.mean() - max(math.sqrt(variance), 1e-12) * stdtrit(freedom, levels)
        limit = max(self.limit, known.max())
        return Steps(np.append(bounds.clip(max=limit), limit), np.concatenate([[1], levels, [0]]))


def _ranking(scores: Array, promise: Promise) -> Steps:
    # A score shared by many rows is a repeated input. In another batch that input may score a hair
    # higher and so outrank all of its copies, unless they are lifted above rounding.
    values, counts = np.unique(scores, return_counts=True)
    margins = TIE_MARGIN * (np.abs(values) + np.median(np.abs(values)))
    ascending = np.sort(np.repeat(values + np.where(counts > 2, margins, 0), counts))
    return Steps(ascending, promise.p_values(len(scores))[::-1])
