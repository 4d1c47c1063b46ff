"""The confidence cut that keeps the error rate among accepted inputs within a target."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from oodscope.arrays import Array
from oodscope.data.classes import Classes
from oodscope.errors import OodscopeError
from oodscope.guard.findings import Findings
from oodscope.guard.holdout import UsedRows, hashes_of
from oodscope.metrics.certifying import certified_cut, require_target, what_is_needed
from oodscope.metrics.intervals import wilson
from oodscope.models.observing import Observation
from oodscope.report.tables import Table, with_interval

FRESH_ROWS = "Give labelled rows that neither the model nor the guard has seen."
MOST_TRAINING_SHARE = 0.05  # repeated inputs explain a few


@dataclass(frozen=True)
class Cut:
    """With chance `assurance`, at most `error_rate` of the fresh ordinary inputs that it accepts are wrong."""

    confidence: float
    error_rate: float
    assurance: float
    known_only: bool
    """Whether shifted and novel inputs are refused whatever their confidence."""
    rows: int
    """How many labelled rows chose it; `accepted` of them pass it, and `errors` of those are wrong."""
    accepted: int
    errors: int
    left_out: int
    """Further rows, which the guard had seen before."""

    @property
    def coverage(self) -> float:
        """The share of ordinary inputs that is accepted."""
        return self.accepted / self.rows

    def accepts(self, found: Findings) -> Array:
        """Whether to act on each label."""
        accepted: Array = _eligible(found, self.known_only) & (found.confidence >= self.confidence)
        return accepted

    @classmethod
    def choose(
        cls,
        batches: Iterable[tuple[Observation, Findings]],
        classes: Classes,
        used: UsedRows,
        error_rate: float,
        assurance: float,
        known_only: bool,
    ) -> Self:
        require_target(error_rate, assurance)
        if not classes.names:
            raise OodscopeError("This guard makes no predictions to cut. Fit it with a classifier, or with labels.")
        columns = zip(*(_judged(seen, found, classes, known_only) for seen, found in batches), strict=True)
        hashes, confidence, correct, eligible = map(np.concatenate, columns)
        fresh = _fresh(hashes, used)
        confidence, correct, rows = confidence[fresh & eligible], correct[fresh & eligible], int(fresh.sum())
        cut = certified_cut(confidence, correct, error_rate, assurance)
        if cut is None:
            raise OodscopeError(what_is_needed(confidence, correct, error_rate, assurance, rows))
        wrong = ~correct[confidence >= cut]
        counts = rows, len(wrong), int(wrong.sum()), len(hashes) - rows
        return cls(cut, float(error_rate), float(assurance), bool(known_only), *counts)

    @property
    def rule(self) -> str:
        return f"{'known' if self.known_only else 'valid'} inputs with a confidence of at least {self.confidence:.6g}"

    @property
    def promise(self) -> str:
        return (
            f"at most {self.error_rate * 100:g}% of accepted ordinary inputs are misclassified, "
            f"with {self.assurance * 100:g}% confidence"
        )

    def describe(self) -> Table:
        left_out = f"; {self.left_out:,} others were left out, as the guard had seen them" if self.left_out else ""
        rows = {
            "Accepts": self.rule,
            "Promise": self.promise,
            "Coverage": f"{with_interval(self.coverage, wilson(self.accepted, self.rows))}% of ordinary inputs",
            "Rows": f"{self.accepted:,} of {self.rows:,} accepted, {self.errors:,} of them wrong{left_out}",
        }
        return Table("Cut", (), list(rows.items()), text_columns=2)

    def __str__(self) -> str:
        return str(self.describe())


def _eligible(found: Findings, known_only: bool) -> Array:
    eligible: Array = found.verdict == "known" if known_only else found.verdict != "invalid"
    return eligible


def _judged(seen: Observation, found: Findings, classes: Classes, known_only: bool) -> tuple[Array, ...]:
    seen.require_valid("data for the cut")
    if seen.labels is None:
        raise OodscopeError(f"A cut counts errors, but the data has no labels. {FRESH_ROWS}")
    correct = classes.labels_of(classes.encode(seen.labels, "data for the cut")) == found.label
    return hashes_of(seen), found.confidence, correct, _eligible(found, known_only)


def _fresh(hashes: Array, used: UsedRows) -> Array:
    """The rows that shaped neither the model, nor the confidence, nor the verdicts."""
    if not len(used.calibration):
        raise OodscopeError(
            "This guard has no record of its holdout, so it cannot keep those rows out of the cut. "
            "Recalibrate it on that holdout, or fit it again."
        )
    trained, testable = used.among_training(hashes)
    # Of a large training set the guard knows only a sample, so it cannot pick out every training row.
    if testable < len(hashes) and trained.sum() > MOST_TRAINING_SHARE * testable:
        raise OodscopeError(
            f"About {trained.sum() / testable:.0%} of the rows are training rows, on which a model errs too "
            f"seldom. {FRESH_ROWS}"
        )
    fresh: Array = ~trained & ~np.isin(hashes, used.set_aside) & ~np.isin(hashes, used.calibration)
    if fresh.sum() < len(hashes) / 2:
        raise OodscopeError(
            f"{1 - fresh.mean():.0%} of the rows are the guard's own training or holdout rows, and a cut chosen on "
            f"those would not keep its promise. {FRESH_ROWS}"
        )
    return fresh
