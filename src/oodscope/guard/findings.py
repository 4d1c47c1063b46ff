"""What a guard says about each input."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from oodscope.arrays import Array

VERDICTS = ("known", "shifted", "novel", "invalid")


@dataclass(frozen=True, eq=False)
class Findings:
    """NumPy arrays with one entry per input, in order. An invalid input has NaN for every number."""

    input: Array
    """The file's path, the text, or the row's identifier or position."""
    prediction: Array
    """The classifier's own answer, as a class index; −1 where there is none."""
    label: Array
    confidence: Array
    """The chance that the prediction is right, calibrated on the holdout."""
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

    def counts(self) -> dict[str, int]:
        """How many inputs got each verdict."""
        return {verdict: int((self.verdict == verdict).sum()) for verdict in VERDICTS}
