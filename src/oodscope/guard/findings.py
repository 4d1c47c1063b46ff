"""What a guard says about each input."""

import csv
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TextIO

import numpy as np

from oodscope.arrays import Array

VERDICTS = ("known", "shifted", "novel", "invalid")
CSV_COLUMNS = ("input", "label", "confidence", "verdict", "p_value", "shift_p_value", "score", "prediction", "reason")
FORMULA = re.compile(r"[\t\r]|\s*(?![+-]\d+(\.\d+)?$)[=+\-@]")


@dataclass(frozen=True, eq=False)
class Findings:
    """NumPy arrays with one entry per input, in order. An invalid input has NaN for every number."""

    input: Array
    """The file's path, or the row's position."""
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

    def write_csv(self, stream: TextIO, header: bool = True) -> None:
        writer = csv.writer(stream, lineterminator="\n")
        if header:
            writer.writerow(CSV_COLUMNS)
        writer.writerows(zip(*(_cells(getattr(self, column)) for column in CSV_COLUMNS), strict=True))


def _cells(column: Array) -> list[object]:
    values = column.tolist()
    if column.dtype.kind == "f":
        return ["" if math.isnan(value) else f"{value:.8g}" for value in values]
    if column.dtype.kind == "U":  # the apostrophe keeps a spreadsheet from running a name as a formula
        return [f"'{text}" if FORMULA.match(text) else text for text in values]
    return list(values)
