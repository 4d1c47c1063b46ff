"""Class scores for each row from Gaussians that were fitted without it, in closed form.

The covariance of all rows does not depend on their labels, and that within classes is this less a matrix of low
rank. So the features are decomposed once, and each new set of labels then costs only thin products.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from oodscope.stats.products import product

LINEAR_RIDGES = (0.1, 3.0)  # times the mean variance; the noise model weighs them against each other
FEW_ROWS_RIDGES = (2.0, 30.0)  # with fewer rows than columns, a small ridge lets wrong labels vouch for each other
LANDMARKS, LANDMARK_DIMENSIONS = 256, 64
RANGE_ROWS, RANGE_TAIL = 1024, 4
SKEWED = 0.3  # a column is skewed if its mean lies this low in its range
BLOCK_ROWS = 1024
PRIOR_ROWS = 0.25  # imagined at the centre, in every class, so that a class keeps a mean when its one row leaves


@dataclass(frozen=True)
class Space:
    """Centred rows along their principal axes."""

    points: Tensor
    scales: Tensor
    """What whitens each axis, after a ridge is added to its variance."""

    @cached_property
    def lengths(self) -> Tensor:
        """Of the whitened rows, squared."""
        return torch.cat([block.square() @ self.scales.square() for block in self.points.split(BLOCK_ROWS)])


def spaces_of(rows: Tensor) -> list[Space]:
    """The features themselves; and their nearness to some landmark rows, in which classes may bend or split."""
    points, variances = _principal(_on_one_scale(rows))
    leading = points[:, -LANDMARK_DIMENSIONS:]
    drawn = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: min(LANDMARKS, len(rows) // 8)]
    lengths, width = leading.square().sum(dim=1), 2 * float(variances[-LANDMARK_DIMENSIONS:].sum())
    nearness = torch.addmm(lengths[drawn], leading, leading[drawn].T, alpha=-2).add_(lengths[:, None])
    nearness = nearness.div_(-width).clamp_min_(-40).exp_()
    bent, bent_variances = _principal(nearness.sub_(nearness.mean(dim=0)))
    ridges = LINEAR_RIDGES if len(rows) > rows.shape[1] else FEW_ROWS_RIDGES
    linear = [Space(points, (variances + ridge * variances.mean()).rsqrt()) for ridge in ridges]
    return [*linear, Space(bent, (bent_variances + bent_variances.median() + 1e-5 * bent_variances[-1]).rsqrt())]


class LeftOut:
    """Linear discriminant analysis, with each row taken out of its class's mean and out of the covariance."""

    def __init__(self, space: Space, labels: Tensor, classes: int) -> None:
        self._points, self._lengths, self._labels = space.points, space.lengths, labels
        counts = labels.bincount(minlength=classes)[:, None] + PRIOR_ROWS
        self._recoils = counts / (counts - 1)  # how much farther from a row its class's mean lies without it
        sums = space.points.new_zeros(classes, len(space.scales)).index_add_(0, labels, space.points)
        means = sums / counts * space.scales
        _, spreads, axes = torch.linalg.svd(means * (counts / len(labels)).sqrt(), full_matrices=False)
        # Within classes, the variance along each of these axes is what the spread of the means leaves of 1.
        self._within = (1 - spreads.square()).clamp_min(1e-4)
        stretched = axes.T / self._within.sqrt()
        self._projection, self._means = stretched * space.scales[:, None], means @ stretched

    def scores(self, rows: slice | Tensor) -> Tensor:
        """−½ of each row's squared distance to each class."""
        points, own = product(self._points[rows], self._projection), self._labels[rows]
        across = (self._lengths[rows] - points.square() @ self._within).clamp_min_(0)[:, None]
        offsets, recoil = points - self._means[own], self._recoils[own]
        distances = torch.addmm(self._means.square().sum(dim=1), points, self._means.T, alpha=-2)
        distances += _dot(points, points) + across
        # Taking a row out lowers the covariance by rank one, along its offset from its own mean.
        remaining = (len(self._labels) - recoil * (_dot(offsets, offsets) + across)).clamp_min_(1e-3)
        along = torch.addmm(_dot(offsets, points) + across, offsets, self._means.T, alpha=-1)
        distances += along.square_().mul_(recoil / remaining)
        return distances.scatter_reduce_(1, own[:, None], recoil.square(), "prod").div_(-2)


def _on_one_scale(rows: Tensor) -> Tensor:
    """Centred, and each column divided by its range. That suits a table's units, and unlike the deviation does
    not blow up a unit that is mostly off. A few wild values neither set the range nor stray far beyond it."""
    sample = rows[:: max(1, len(rows) // RANGE_ROWS)].T.contiguous()
    tail = 1 + RANGE_TAIL * sample.shape[1] // RANGE_ROWS
    low, high = (sample.topk(tail, largest=largest).values[:, -1] for largest in (False, True))
    if (flat := low == high).any():
        low[flat], high[flat] = rows[:, flat].aminmax(dim=0)
    ranges = (high - low).where(high > low, 1)
    scaled = (rows - low).div_(ranges).float().clamp_(-1, 2)
    if (skewed := scaled.mean(dim=0) < SKEWED).any():  # counts and ReLU outputs are nearer Gaussian as roots
        scaled = scaled.clamp_min(0).sqrt_().where(skewed, scaled)
    return scaled.sub_(scaled.mean(dim=0))


def _principal(centred: Tensor) -> tuple[Tensor, Tensor]:
    """The rows along their principal axes, and the variances in rising order, from the smaller Gram matrix."""
    count, width = centred.shape
    tall = count > width
    squares, axes = torch.linalg.eigh(product(centred.T, centred) if tall else product(centred, centred.T))
    squares = squares.clamp_min(0)
    return product(centred, axes) if tall else axes.mul(squares.sqrt()).contiguous(), squares / count + 1e-12


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=1, keepdim=True)
