"""The error rate left when only the most trusted inputs are accepted."""

import numpy as np

from oodscope.arrays import Array


def share_among_ties(ordered: Array, values: Array) -> Array:
    """Each of `values` replaced by the mean over its run of equal `ordered` entries."""
    starts = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1]]))
    sizes = np.diff(starts, append=len(ordered))
    return np.repeat(np.add.reduceat(values.astype(np.float64), starts) / sizes, sizes)


def running_risk(errors: Array) -> Array:
    """The error rate of the first 1, 2, ..., n inputs."""
    risk: Array = errors.cumsum() / np.arange(1, len(errors) + 1)
    return risk


def risk_curve(trust: Array, wrong: Array) -> Array:
    """The error rate of the k most trusted inputs, for every k. Its mean is the AURC."""
    order = np.argsort(trust)[::-1]
    return running_risk(share_among_ties(trust[order], wrong[order]))


def least_aurc(rows: int, errors: int) -> float:
    """The AURC of the order that puts every error last."""
    return float(running_risk(np.arange(rows) >= rows - errors).mean())
