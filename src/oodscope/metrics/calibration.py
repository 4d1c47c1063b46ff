"""Whether confidence means what it says."""

from typing import NamedTuple

import numpy as np

from oodscope.arrays import Array


class Bins(NamedTuple):
    """For each bin that holds any input: its share of them, their mean confidence, and their accuracy."""

    share: Array
    confidence: Array
    accuracy: Array


def equal_width_bins(confidence: Array, correct: Array, bins: int = 15) -> Bins:
    """Bin b is ((b − 1) / B, b / B]."""
    return _bins(np.searchsorted(np.arange(1, bins) / bins, confidence, side="left"), confidence, correct)


def expected_calibration_error(confidence: Array, correct: Array, bins: int = 15) -> float:
    found = equal_width_bins(confidence, correct, bins)
    return float(found.share @ np.abs(found.accuracy - found.confidence))


def rms_calibration_error(confidence: Array, correct: Array, rows: int = 100) -> float:
    """Over bins of 100 inputs, sorted by rising confidence; the last bin takes the remainder."""
    found = _bins(np.minimum(np.arange(len(correct)) // rows, max(0, len(correct) // rows - 1)), confidence, correct)
    return float(np.sqrt(found.share @ (found.accuracy - found.confidence) ** 2))


def _bins(index: Array, confidence: Array, correct: Array) -> Bins:
    sizes = np.bincount(index)
    used = sizes > 0
    means = (np.bincount(index, values)[used] / sizes[used] for values in (confidence, correct))
    return Bins(sizes[used] / len(index), *means)
