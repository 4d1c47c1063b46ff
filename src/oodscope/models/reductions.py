"""What `gram` and `rankfeat` read from N×C×positions maps. A tap computes it, so one forward pass is enough."""

from collections.abc import Callable

import torch
from torch import Tensor

from oodscope.arrays import full_precision, widen

GRAM_ORDERS = 5
SQUARINGS = 9  # as 512 power iterations, which err by under 10⁻⁴ unless the top singular values are within 1%


@full_precision()
def gram_sums(maps: Tensor) -> Tensor:
    """For each order j, the signed j-th root of the row sums of AAᵀ, where A is the map to the power j."""
    maps = widen(maps)
    peak = torch.maximum(maps.amax(dim=(1, 2)), -maps.amin(dim=(1, 2))).clamp_min(1e-30)[:, None]
    unit = maps.mT / peak[:, None]  # so that no power overflows
    power, by_order = unit, []
    for order in range(1, GRAM_ORDERS + 1):
        if order > 1:
            power = power * unit if order == 2 else power.mul_(unit)
        by_order.append(torch.bmm(power.sum(dim=2, keepdim=True).mT, power))  # A(Aᵀ1) needs no C×C matrix
    sums, orders = torch.cat(by_order, dim=1), torch.arange(1, GRAM_ORDERS + 1, device=maps.device, dtype=maps.dtype)
    return (sums.sign() * sums.abs() ** orders.reciprocal()[:, None]).flatten(1) * peak.square()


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
    power = torch.bmm(maps.mT, maps)
    for done in range(SQUARINGS):
        if done % 3 == 0:  # often enough that nothing underflows
            power = _of_unit_size(power)
        power = torch.bmm(power, power)
    return _of_unit_size(power)


def _of_unit_size(matrices: Tensor) -> Tensor:
    traces = matrices.diagonal(dim1=1, dim2=2).sum(dim=1).view(-1, 1, 1)
    return matrices / traces.clamp_min(torch.finfo(matrices.dtype).tiny)


REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"gram": gram_sums, "rankfeat": mean_without_rank_one}
