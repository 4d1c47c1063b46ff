"""What `gram` and `rankfeat` read from N×C×positions maps. A tap computes it, so one forward pass is enough."""

from collections.abc import Callable

import torch
from torch import Tensor

from oodscope.arrays import full_precision, widen

GRAM_ORDERS = 5
SQUARINGS = 10  # as 1,024 power iterations: exact in float32 unless the top singular values are within 1%


@full_precision()
def gram_sums(maps: Tensor) -> Tensor:
    """For each order j, the signed j-th root of the row sums of AAᵀ, where A is the map to the power j."""
    maps = widen(maps)
    peak = torch.maximum(maps.amax(dim=(1, 2)), -maps.amin(dim=(1, 2))).clamp_min(1e-30)[:, None]
    unit = maps.mT / peak[:, None]  # so that no power overflows
    power, roots = unit, []
    for order in range(1, GRAM_ORDERS + 1):
        if order > 1:
            power = power * unit if order == 2 else power.mul_(unit)
        sums = (power.sum(dim=2)[:, None] @ power)[:, 0]  # A(Aᵀ1) needs no C×C matrix
        roots.append(sums.sign() * sums.abs() ** (1 / order))
    return torch.cat(roots, dim=1) * peak.square()


@full_precision()
def without_rank_one(maps: Tensor) -> Tensor:
    """Each map less its leading singular component."""
    maps = widen(maps)
    if maps.shape[1] < maps.shape[2]:
        return without_rank_one(maps.mT).mT
    return maps - maps @ _leading_projector(maps)


@full_precision()
def mean_without_rank_one(maps: Tensor) -> Tensor:
    """The mean of `without_rank_one` over the positions."""
    maps = widen(maps)
    if maps.shape[1] < maps.shape[2]:
        return without_rank_one(maps).mean(dim=2)
    kept = 1 - _leading_projector(maps).sum(dim=1, keepdim=True)
    return (kept @ maps.mT)[:, 0] / maps.shape[2]


def _leading_projector(maps: Tensor) -> Tensor:
    """vvᵀ for the leading right singular vector. Squaring is faster than an SVD, and a NaN stays in its own row."""
    power = maps.mT @ maps
    for _ in range(SQUARINGS):
        power = _of_unit_size(power)
        power = power @ power
    return _of_unit_size(power)


def _of_unit_size(matrices: Tensor) -> Tensor:
    trace = matrices.diagonal(dim1=1, dim2=2).sum(dim=1)
    return matrices / trace.clamp_min(1e-30)[:, None, None]


REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"gram": gram_sums, "rankfeat": mean_without_rank_one}
