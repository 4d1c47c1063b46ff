"""Inverting covariances that may be singular, badly scaled or estimated from few rows."""

import torch
from torch import Tensor

from oodscope.errors import OodscopeError
from oodscope.stats.products import scratch

RIDGE = 1e-6
ROWS_PER_DIMENSION = 10  # with fewer, the sample covariance is too noisy to invert as it is


def whitening(covariance: Tensor, mean_square: Tensor, shrinkage: float = 0.0) -> Tensor:
    """Upper-triangular W with WWᵀ the inverse of the regularised covariance.

    Correlations are shrunk, not variances, so the columns' units do not matter. A constant column gets a
    tiny variance: a pseudo-inverse would ignore just the directions that ordinary data never visits.
    """
    variances = covariance.diagonal()
    live = variances > 1e-14 * mean_square  # above float32's rounding of a constant
    typical = variances[live].mean() if live.any() else mean_square.mean().clamp_min(1e-12)
    ridge = max(shrinkage, RIDGE)
    deviations = variances.where(live, ridge * typical).sqrt()
    inverse = live / deviations
    while ridge <= 1:
        correlation = torch.mul(covariance, inverse, out=scratch(covariance, *covariance.shape))
        correlation.mul_((1 - ridge) * inverse[:, None]).fill_diagonal_(1)
        factor, failed = torch.linalg.cholesky_ex(correlation.T)
        if not failed:
            return _invert_upper(factor.T).div_(deviations[:, None])
        ridge *= 10  # rounding in a float32 product can outweigh the smallest ridge
    raise OodscopeError("The features are too large to square. Scale them down.")


def few_rows_shrinkage(covariance: Tensor, freedom: int) -> float:
    """The oracle approximating shrinkage (Chen et al., arXiv:0907.4698) of the correlations, or 0 given
    enough rows. Unlike Ledoit-Wolf it needs only the covariance, so it can be streamed."""
    if freedom >= ROWS_PER_DIMENSION * len(covariance):
        return 0.0
    variances = covariance.diagonal()
    live = variances > 0
    width = int(live.sum())
    inverse = variances.reciprocal().where(live, 0)
    squares = float(inverse @ covariance.square() @ inverse)
    if squares <= width:
        return 1.0
    return min(1.0, (squares + width**2) / ((freedom + 1) * (squares - width)))


def _invert_upper(factor: Tensor) -> Tensor:
    """By halves, which skips the zeros that a solve against the identity would multiply."""
    half = len(factor) // 2
    if half < 128:
        identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
        solved: Tensor = torch.linalg.solve_triangular(factor, identity, upper=True)
        return solved.contiguous()
    inverse = scratch(factor, *factor.shape).zero_()
    inverse[:half, :half] = top = _invert_upper(factor[:half, :half])
    inverse[half:, half:] = bottom = _invert_upper(factor[half:, half:])
    inverse[:half, half:] = -(top @ factor[:half, half:]) @ bottom
    return inverse
