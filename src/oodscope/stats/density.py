"""The density of wide rows: a Gaussian mixture on their principal components."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from oodscope.stats.mixture import Mixture, fit_mixture
from oodscope.stats.moments import ClassMoments

ROWS_PER_COMPONENT = 50


def principal_axes(rows: Tensor, count: int, labels: Tensor | None = None) -> Tensor:
    """At most `count` columns; for rows no wider than that, their own axes.

    With `labels` this is class-variance PCA, which keeps the directions that vary most within classes.
    """
    if rows.shape[1] <= count:
        return torch.eye(rows.shape[1], dtype=torch.float64, device=rows.device)
    moments = ClassMoments(rows.shape[1], rows.device)
    moments.update(rows, torch.zeros(len(rows), dtype=torch.int64) if labels is None else labels)
    variances, axes = torch.linalg.eigh(moments.finish().covariance)
    rank = int((variances > 1e-8 * variances[-1]).sum())  # further axes would only fit rounding
    kept: Tensor = axes[:, -max(1, min(count, len(rows) // 2, rank)) :]
    return kept


def affordable(components: int, rows: int) -> int:
    return max(1, min(components, rows // ROWS_PER_COMPONENT))


class Density(NamedTuple):
    """A `Mixture` of rows less their centre, whose whitening also reduces them."""

    centre: Tensor
    whitening: Tensor
    means: Tensor
    log_weights: Tensor

    @classmethod
    def fit(
        cls, rows: Tensor, components: int, dimensions: int, labels: Tensor | None = None, shared: bool = True
    ) -> Self:
        """`labels` serve only to choose the axes. See `principal_axes` and `fit_mixture`."""
        axes = principal_axes(rows, dimensions, labels)
        centre = rows.mean(dim=0, dtype=torch.float64)
        reduced = torch.cat([(part - centre) @ axes for part in rows.split(4096)])
        mean_square = reduced.square().mean(dim=0) + centre.square() @ axes.square()
        mixture = fit_mixture(reduced, components, mean_square, shared)
        return cls(centre, axes @ mixture.whitening, mixture.means, mixture.log_weights)

    @property
    def log_constant(self) -> Tensor:
        """log density − log kernel. With one covariance, it is the Gaussian's normalising constant."""
        return self.log_weights.logsumexp(dim=0)

    def log_kernel(self, rows: Tensor, width: float = 1.0) -> Tensor:
        """log Σ weight · exp(−d² / (2 · width)), which is at most 0."""
        mixture = Mixture(self.whitening, self.means, self.log_weights)
        distances = mixture.squared_distances(rows - self.centre)
        return (self.log_weights.log_softmax(dim=0)[:, None] - distances / (2 * width)).logsumexp(dim=0)
