"""Class means and the pooled covariance of a stream, in constant memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from oodscope.stats.products import product, scratch
from oodscope.stats.whitening import few_rows_shrinkage, whitening

FLOAT32_WORK = 2**30  # multiplications from which a block is worth multiplying in float32, in half the time


@dataclass
class Gaussians:
    """One Gaussian per class with a shared covariance, in float64."""

    labels: Tensor
    counts: Tensor
    means: Tensor
    covariance: Tensor
    """Within classes, with the divisor N."""
    _whitenings: dict[float | None, Tensor] = field(default_factory=dict, init=False, repr=False)

    @staticmethod
    def of(rows: Tensor, labels: Tensor) -> "Gaussians":
        moments = ClassMoments(rows.shape[1], rows.device)
        moments.update(rows.double(), labels)
        return moments.finish()

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def centre(self) -> Tensor:
        return self.counts @ self.means / self.rows

    def spread(self) -> Tensor:
        """S such that SᵀS is the covariance of the class means."""
        return (self.means - self.centre) * (self.counts / self.rows).sqrt()[:, None]

    def total_covariance(self) -> Tensor:
        spread = self.spread()
        return self.covariance + product(spread.T, spread)

    def whitening(self, shrinkage: float | None = None) -> Tensor:
        """W such that ‖(x − mean) W‖² is the squared Mahalanobis distance. Computed once for all who ask."""
        if shrinkage not in self._whitenings:
            freedom = self.rows - len(self.labels)
            amount = few_rows_shrinkage(self.covariance, freedom) if shrinkage is None else shrinkage
            self._whitenings[shrinkage] = whitening(self.covariance, self.means.square().mean(dim=0), amount)
        return self._whitenings[shrinkage]

    def cpu(self) -> "Gaussians":
        """Without the whitenings, which take as much memory again."""
        return Gaussians(self.labels.cpu(), self.counts.cpu(), self.means.cpu(), self.covariance.cpu())

    def including(self, rows: Tensor, labels: Tensor) -> "Gaussians":
        """The Gaussians of the rows so far and these, of new classes or old, as one fit on all would give."""
        moments = ClassMoments(self.means.shape[1], self.means.device)
        moments.add_gaussians(self)
        moments.update(rows.double(), labels)
        return moments.finish()

    def export(self) -> dict[str, Tensor]:
        """With half of the symmetric covariance."""
        upper = torch.ones_like(self.covariance, dtype=torch.bool).triu_()
        return {"labels": self.labels, "counts": self.counts, "means": self.means, "upper": self.covariance[upper]}

    @classmethod
    def restore(cls, parts: Mapping[str, Tensor]) -> Self:
        width = parts["means"].shape[1]
        upper = torch.ones(width, width, dtype=torch.bool).triu_()
        half = parts["upper"].new_zeros(width, width).masked_scatter_(upper, parts["upper"])
        return cls(parts["labels"], parts["counts"], parts["means"], half + half.triu(1).T)


class ClassMoments:
    """Sums in float64, taken about a fixed origin near each class's mean so that nothing cancels."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.labels = torch.zeros(0, dtype=torch.int64, device=device)
        self.counts = torch.zeros(0, dtype=torch.float64, device=device)
        self.origins = self.counts.new_zeros(0, width)
        self.sums = self.counts.new_zeros(0, width)
        self.scatter = self.counts.new_zeros(width, width)

    def update(self, rows: Tensor, labels: Tensor) -> None:
        rows, labels = rows.to(self.scatter.device), labels.to(self.scatter.device)
        if rows.numel() * rows.shape[1] < FLOAT32_WORK or not rows.is_cpu:
            rows = rows.double()
        present, inverse, counts = labels.unique(return_inverse=True, return_counts=True)
        if not torch.isin(present, self.labels).all():
            self._admit(present, (_sums(rows, inverse, len(present)) / counts[:, None]).double())
        slots = torch.searchsorted(self.labels, present)
        origins = self.origins[slots].to(rows.dtype)
        centred = torch.index_select(origins, 0, inverse, out=scratch(rows, *rows.shape))
        torch.sub(rows, centred, out=centred)
        sums = _sums(centred, inverse, len(present)).double()
        self._add(slots, counts.double(), origins.double(), sums, product(centred.T, centred))

    def merge(self, other: "ClassMoments") -> None:
        labels, counts, origins, sums, scatter = (
            part.to(self.scatter.device)
            for part in (other.labels, other.counts, other.origins, other.sums, other.scatter)
        )
        self._admit(labels, origins)
        self._add(torch.searchsorted(self.labels, labels), counts, origins, sums, scatter)

    def relabel(self, numbers: Tensor) -> None:
        """Label k becomes `numbers[k]`."""
        self.labels, order = numbers.to(self.labels.device)[self.labels].sort()
        self.counts, self.origins, self.sums = self.counts[order], self.origins[order], self.sums[order]

    def add_gaussians(self, fitted: Gaussians) -> None:
        self._admit(fitted.labels, fitted.means)
        slots, scatter = torch.searchsorted(self.labels, fitted.labels), fitted.covariance * fitted.rows
        self._add(slots, fitted.counts, fitted.means, torch.zeros_like(fitted.means), scatter)

    def finish(self) -> Gaussians:
        drift = self.sums / self.counts.sqrt()[:, None]
        covariance = product(drift.T, drift).sub_(self.scatter).div_(-self.counts.sum())
        means = self.origins + self.sums / self.counts[:, None]
        return Gaussians(self.labels, self.counts.clone(), means, covariance)

    def _admit(self, labels: Tensor, means: Tensor) -> None:
        """Make room for the labels not met before, keeping all in order."""
        new = ~torch.isin(labels, self.labels)
        origins = means[new].float().double()  # exact in float32, so that float32 blocks can share them
        self.labels, order = torch.cat([self.labels, labels[new]]).sort()
        self.origins = torch.cat([self.origins, origins])[order]
        self.sums = torch.cat([self.sums, torch.zeros_like(origins)])[order]
        self.counts = torch.cat([self.counts, origins.new_zeros(len(origins))])[order]

    def _add(self, slots: Tensor, counts: Tensor, origins: Tensor, sums: Tensor, scatter: Tensor) -> None:
        """Add sums that were taken about `origins`, moving them to this object's origins."""
        for total, part in zip(self.scatter.split(256), scatter.split(256), strict=True):
            total += part.double()  # in strips, which stay in cache between the two steps
        offsets = origins - self.origins[slots]
        if offsets.any():
            moved = sums + counts[:, None] * offsets
            self.scatter += sums.T @ offsets + offsets.T @ moved
            sums = moved
        self.sums.index_add_(0, slots, sums)
        self.counts.index_add_(0, slots, counts)


def _sums(rows: Tensor, groups: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, groups, rows)
