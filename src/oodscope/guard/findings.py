"""What a guard says about each input."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from oodscope import options
from oodscope.arrays import Array

VERDICTS = ("known", "shifted", "novel", "invalid")
NUMBERS = ("confidence", "softmax", "score", "p_value", "shift_score", "shift_p_value")


@dataclass(frozen=True, eq=False)
class Findings:
    """NumPy arrays with one entry per input, in order. An invalid input has NaN for every number."""

    input: Array
    """The file's path, the text, or the row's identifier or position."""
    prediction: Array
    """The classifier's own answer, as a class index; −1 where there is none."""
    label: Array
    """The name of that class, or of a class added to the guard."""
    confidence: Array
    """The chance that the label is right, calibrated on the holdout unless it is an added class."""
    softmax: Array
    """The largest softmax probability, uncalibrated."""
    score: Array
    p_value: Array
    shift_score: Array
    """NaN, like `shift_p_value`, where the guard has no style signal."""
    shift_p_value: Array
    verdict: Array
    reason: Array
    """Why an input is invalid; otherwise empty."""

    def __len__(self) -> int:
        return len(self.verdict)

    def __getitem__(self, rows: slice | Array) -> "Findings":
        return Findings(*(getattr(self, field.name)[rows] for field in fields(self)))

    @staticmethod
    def concatenate(batches: Sequence["Findings"]) -> "Findings":
        if len(batches) == 1:
            return batches[0]
        return Findings(*(np.concatenate([getattr(b, field.name) for b in batches]) for field in fields(Findings)))

    def with_invalid(self, reasons: Mapping[int, str]) -> "Findings":
        """With those rows marked as invalid, and emptied."""
        if not reasons:
            return self
        invalid = np.isin(np.arange(len(self)), list(reasons))
        blanks = dict.fromkeys(NUMBERS, np.nan) | {"prediction": -1, "label": "", "verdict": "invalid"}
        columns = {name: np.where(invalid, np.array(blank), getattr(self, name)) for name, blank in blanks.items()}
        return replace(self, **columns, reason=np.array([reasons.get(row, "") for row in range(len(self))]))

    def flagged(self, false_discovery: float) -> Array:
        """Which inputs to treat as novel so that, on average, at most this share of those flagged is ordinary
        (Benjamini–Hochberg). Unlike a verdict, this depends on the whole batch. Invalid inputs are left out."""
        options.share(false_discovery, "The false discovery rate", 0.1)
        ascending = np.sort(self.p_value[self.verdict != "invalid"])
        passing = ascending[ascending * len(ascending) <= false_discovery * np.arange(1, len(ascending) + 1)]
        return self.p_value <= float(passing.max(initial=-1))

    def counts(self) -> dict[str, int]:
        """How many inputs got each verdict."""
        return {verdict: int((self.verdict == verdict).sum()) for verdict in VERDICTS}
