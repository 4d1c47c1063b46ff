"""Class scores for each row from Gaussians that were fitted without it, in closed form.

The covariance of all rows does not depend on their labels, and that within classes is this less a matrix of low
rank. So the features are decomposed once, and each new set of labels then costs only thin products.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from oodscope.stats.products import product

LINEAR_RIDGES = (0.1, 3.0)  # times the mean variance; the noise model weighs them against each other
LANDMARKS, LANDMARK_DIMENSIONS = 256, 64
RANGE_ROWS, RANGE_TAIL = 1024, 4
PRIOR_ROWS = 0.25  # imagined at the centre, in every class, so that a class keeps a mean when its one row leaves


class Beliefs(NamedTuple):
    """Each row's few likeliest classes, and their probabilities."""

    classes: Tensor
    chances: Tensor

    def dense(self, rows: slice | Tensor, count: int) -> Tensor:
        chances = self.chances[rows]
        return chances.new_zeros(len(chances), count).scatter_(1, self.classes[rows], chances)


@dataclass(frozen=True)
class Space:
    """Centred rows along their principal axes, with the ridges to try."""

    points: Tensor
    variances: Tensor
    ridges: Tensor


def spaces_of(rows: Tensor) -> list[Space]:
    """The features themselves; and their nearness to some landmark rows, in which classes may bend or split."""
    points, variances = _principal(_on_one_scale(rows))
    leading = points[:, -LANDMARK_DIMENSIONS:]
    drawn = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: min(LANDMARKS, len(rows) // 2)]
    lengths, width = leading.square().sum(dim=1), 2 * float(variances[-LANDMARK_DIMENSIONS:].sum())
    nearness = torch.addmm(lengths[drawn], leading, leading[drawn].T, alpha=-2).add_(lengths[:, None])
    nearness = nearness.div_(-width).clamp_min_(-40).exp_()
    bent, bent_variances = _principal(nearness.sub_(nearness.mean(dim=0)))
    return [
        Space(points, variances, variances.mean() * torch.tensor(LINEAR_RIDGES)),
        Space(bent, bent_variances, (bent_variances.median() + 1e-5 * bent_variances[-1])[None]),
    ]


class LeftOut:
    """Linear discriminant analysis under soft labels, with each row taken out of the means and the covariance."""

    def __init__(self, space: Space, ridge: Tensor, sums: Tensor, counts: Tensor) -> None:
        self._points, self._counts = space.points, counts + PRIOR_ROWS
        self._precisions = (space.variances + ridge).reciprocal()
        means = sums / self._counts[:, None] * self._precisions.sqrt()
        _, spreads, axes = torch.linalg.svd(means * (self._counts / len(self._points)).sqrt()[:, None], False)
        # Within classes, the variance along each of these axes is what the spread of the means leaves of 1.
        self._within = (1 - spreads.square()).clamp_min(1e-4)
        stretched = axes.T / self._within.sqrt()
        self._projection, self._means = stretched * self._precisions.sqrt()[:, None], means @ stretched

    def scores(self, rows: slice | Tensor, beliefs: Tensor) -> Tensor:
        """−½ of the squared distance to each class, for `rows` that entered the fit with these `beliefs`."""
        whole = self._points[rows]
        points = product(whole, self._projection)
        across = (whole.square() @ self._precisions - points.square() @ self._within).clamp_min_(0)[:, None]
        offsets = points - beliefs @ self._means
        distances = torch.addmm(self._means.square().sum(dim=1), points, self._means.T, alpha=-2)
        distances += _dot(points, points) + across
        # Taking a row out moves its class mean away from it, and lowers the covariance by rank one.
        recoil = self._counts / (self._counts - beliefs).clamp_min_(PRIOR_ROWS)
        weight = _dot(recoil, beliefs)
        remaining = (len(self._points) - weight * (_dot(offsets, offsets) + across)).clamp_min_(1e-3)
        along = torch.addmm(_dot(offsets, points) + across, offsets, self._means.T, alpha=-1)
        return distances.add_(along.square_().mul_(weight / remaining)).mul_(recoil.square_()).div_(-2)


def left_out(spaces: list[Space], beliefs: Beliefs, count: int) -> list[LeftOut]:
    """One discriminant for each space and ridge."""
    classes, chances = beliefs.classes.flatten(), beliefs.chances.flatten()
    order, sizes = classes.argsort(), classes.bincount(minlength=count)
    members, starts = order // beliefs.classes.shape[1], sizes.cumsum(dim=0) - sizes
    counts = classes.bincount(chances, minlength=count)
    fitted = []
    for space in spaces:
        sums = torch.nn.functional.embedding_bag(
            members, space.points, starts, mode="sum", per_sample_weights=chances[order]
        )
        fitted += [LeftOut(space, ridge, sums, counts) for ridge in space.ridges]
    return fitted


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
