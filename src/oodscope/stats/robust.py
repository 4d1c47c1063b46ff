"""Class Gaussians that outliers within a class do not move: the minimum covariance determinant (MCD), with one
covariance for all classes (Rousseeuw & Van Driessen 1999; Lee et al. 2019, arXiv:1901.11300)."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from oodscope.arrays import full_precision
from oodscope.features import Head
from oodscope.options import number
from oodscope.stats.moments import ClassMoments, Gaussians
from oodscope.stats.products import product

MOST_STEPS = 10
STARTING_STEPS = 3
FLOOR = 0.1
INLIER_QUANTILE = 0.975
BLOCK_VALUES = 2**21


class RobustFit(NamedTuple):
    gaussians: Gaussians
    """Of the kept rows. Trimming shrinks the covariance, and nothing corrects for that."""
    kept: Tensor


@full_precision()
def robust_gaussians(rows: Tensor, labels: Tensor, fraction: float = 0.5, *, readmit: bool = True) -> RobustFit:
    """Keep the `fraction` of each class that lies closest to its mean, refit, and repeat until nothing changes.

    The fraction must not exceed the share of a class that truly belongs to it. `readmit` then takes back every
    row that the fit does not show to be an outlier, which makes the estimates more precise.
    """
    fraction = number(fraction, "The fraction of each class to keep", 0.1, 1)
    labels = labels.to(rows.device)
    classes, sizes = labels.unique(return_inverse=True, return_counts=True)[1:]
    # Of one or two rows, none can be told to be the outlier.
    quotas = (sizes.double() * fraction - 1e-9).ceil().long().clamp_min(2)
    kept = _start(rows, classes, quotas)
    untrimmed = _variances(rows, classes)
    gaussians = _floored(gaussians_of(rows, labels, kept), untrimmed)
    for _ in range(MOST_STEPS):
        closest = _closest(own_distances(rows, labels, gaussians), classes, quotas)
        if torch.equal(closest, kept):
            break
        kept, gaussians = closest, _floored(gaussians_of(rows, labels, closest), untrimmed)
    if readmit:
        kept = kept | _inliers(own_distances(rows, labels, gaussians), kept, rows.shape[1])
        gaussians = _floored(gaussians_of(rows, labels, kept), untrimmed)
    return RobustFit(gaussians, kept)


def gaussians_of(rows: Tensor, labels: Tensor, kept: Tensor | None = None) -> Gaussians:
    """The plain estimates, from all rows or the `kept` ones."""
    moments = ClassMoments(rows.shape[1], rows.device)
    chosen = torch.arange(len(rows), device=rows.device) if kept is None else kept.nonzero()[:, 0]
    for block in chosen.split(_block_rows(rows)):
        moments.update(rows[block], labels[block])
    return moments.finish()


def own_distances(rows: Tensor, labels: Tensor, gaussians: Gaussians) -> Tensor:
    """Each row's squared Mahalanobis distance to the mean of its labelled class."""
    means, whitening = gaussians.means.to(rows.dtype), gaussians.whitening().to(rows.dtype)
    classes, step = torch.searchsorted(gaussians.labels, labels), _block_rows(rows)
    blocks = zip(rows.split(step), classes.split(step), strict=True)
    return torch.cat([product(means[own].sub_(block), whitening).square_().sum(dim=1) for block, own in blocks])


def discriminant(gaussians: Gaussians) -> Head:
    """The log-posteriors of the classes, taken as equally likely, as a linear layer in float64."""
    whitening = gaussians.whitening()
    means = (gaussians.means - gaussians.centre) @ whitening
    weight = means @ whitening.T
    return Head(weight, -means.square().sum(dim=1) / 2 - weight @ gaussians.centre)


def _start(rows: Tensor, classes: Tensor, quotas: Tensor) -> Tensor:
    """The same steps with each column on its own scale, and no correlations. Wrong labels stretch the full
    covariance along just the directions that give them away, so steps that start from it keep them."""
    kept, step = torch.ones_like(classes, dtype=torch.bool), _block_rows(rows)
    blocks = list(zip(rows.split(step), classes.split(step), strict=True))
    ranges = rows.amax(dim=0) - rows.amin(dim=0)
    scales = ranges.reciprocal().where(ranges > 0, 0)
    for _ in range(STARTING_STEPS):
        sums = rows.new_zeros(len(quotas), rows.shape[1])
        for (block, own), chosen in zip(blocks, kept.split(step), strict=True):
            sums.index_add_(0, own[chosen], block[chosen])
        means = sums / classes[kept].bincount()[:, None]
        distances = torch.cat([means[own].sub_(block).mul_(scales).norm(dim=1) for block, own in blocks])
        kept = _closest(distances, classes, quotas)
    return kept


def _floored(trimmed: Gaussians, untrimmed: Tensor) -> Gaussians:
    """A unit that is mostly off may be off in every kept row, and would then outweigh all others. So each column
    gets back some of its `untrimmed` variance, though never more than is typical: outliers must not inflate it."""
    floor = untrimmed.clamp_max(trimmed.covariance.diagonal().mean())
    return replace(trimmed, covariance=trimmed.covariance * (1 - FLOOR) + (FLOOR * floor).diag())


def _variances(rows: Tensor, classes: Tensor) -> Tensor:
    """Of each column, within classes."""
    sizes, step = classes.bincount(), _block_rows(rows)
    means = rows.new_zeros(len(sizes), rows.shape[1]).index_add_(0, classes, rows) / sizes[:, None]
    blocks = zip(rows.split(step), classes.split(step), strict=True)
    squares = torch.stack([means[own].sub_(block).square_().sum(dim=0) for block, own in blocks])
    return squares.double().sum(dim=0) / len(rows)


def _closest(distances: Tensor, classes: Tensor, quotas: Tensor) -> Tensor:
    order = distances.argsort(stable=True)
    order = order[classes[order].argsort(stable=True)]
    sizes, ordered = classes.bincount(), classes[order]
    ranks = torch.arange(len(order), device=order.device) - (sizes.cumsum(dim=0) - sizes)[ordered]
    return torch.empty_like(order, dtype=torch.bool).index_put_((order,), ranks < quotas[ordered])


def _inliers(distances: Tensor, kept: Tensor, width: int) -> Tensor:
    """Distances are χ² up to a scale, which the median of the kept rows sets: on clean data, that is the
    quantile at half their share. Outliers make the scale, and so the cut, a little generous."""
    from scipy.special import chdtri  # slow to import

    cut, middle = chdtri(width, [1 - INLIER_QUANTILE, 1 - float(kept.float().mean()) / 2])
    return distances <= distances[kept].median() * float(cut / middle)


def _block_rows(rows: Tensor) -> int:
    return max(1024, BLOCK_VALUES // rows.shape[1])
