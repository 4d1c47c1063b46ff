"""95% confidence intervals."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

Z = 1.959963984540054
RESAMPLES = 400


class Interval(NamedTuple):
    low: float
    high: float


def wilson(hits: int, rows: int) -> Interval:
    """For a share; sound also at 0 and 1."""
    centre = (hits + Z**2 / 2) / (rows + Z**2)
    half = Z * math.sqrt(hits * (rows - hits) / rows + Z**2 / 4) / (rows + Z**2)
    return Interval(max(0.0, centre - half), min(1.0, centre + half))


def around_auroc(auroc: float, variance: float, rows: int) -> Interval:
    """On the logit scale, so that it stays sound near 0 and 1."""
    if auroc in (0, 1):
        return bounded(auroc, auroc, rows)
    reach = Z * math.sqrt(variance) / (auroc * (1 - auroc))
    low, high = (1 / (1 + (1 - auroc) / auroc * math.exp(side * reach)) for side in (1, -1))
    return bounded(low, high, rows)


def bootstrap(resample: Callable[[np.random.Generator], Mapping[str, float]], rows: int) -> dict[str, Interval]:
    """Percentile intervals of what `resample` measures. Seeded, so the same scores give the same interval."""
    random = np.random.default_rng(0)
    draws = [resample(random) for _ in range(RESAMPLES)]
    bounds = {name: np.quantile([draw[name] for draw in draws], [0.025, 0.975]) for name in draws[0]}
    return {name: bounded(low, high, rows) for name, (low, high) in bounds.items()}


def bounded(low: float, high: float, rows: int) -> Interval:
    """Within [0, 1]. A sample without any spread cannot rule out a share of 3 / rows, so that is its width."""
    slack = 3 / rows if high - low < 1e-12 else 0
    return Interval(max(0.0, float(low - slack)), min(1.0, float(high + slack)))
