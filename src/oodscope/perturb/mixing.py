"""PixMix's mixing (arXiv:2112.05135) and the AugMix operations that it uses, on N×C×H×W batches in [0, 1].

An operation takes each image's level, from 0 to 1.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from oodscope.perturb.pictures import places, turned


def autocontrast(images: Tensor, level: Tensor) -> Tensor:
    low, high = images.amin(dim=(2, 3), keepdim=True), images.amax(dim=(2, 3), keepdim=True)
    return torch.where(high > low, (images - low) / (high - low), images)


def equalise(images: Tensor, level: Tensor) -> Tensor:
    """As Pillow does, so an image of fewer than 255 pixels is left alone."""
    shades = (images * 255).round().long().flatten(2)
    counts = shades.new_zeros(*shades.shape[:2], 256).scatter_add_(2, shades, torch.ones_like(shades))
    step = (shades.shape[2] - counts.gather(2, shades.amax(dim=2, keepdim=True))) // 255
    table = ((counts.cumsum(dim=2) - counts + step // 2) // step.clamp_min(1)).clamp_max(255)
    return (torch.where(step > 0, table.gather(2, shades), shades) / 255).to(images).view(images.shape)


def posterise(images: Tensor, level: Tensor) -> Tensor:
    step = 2 ** (4 + (4 * level).floor())
    return ((images * 255).round() / step).floor() * step / 255


def solarise(images: Tensor, level: Tensor) -> Tensor:
    return torch.where(images >= 1 - level, 1 - images, images)


def rotate(images: Tensor, level: Tensor) -> Tensor:
    half_sides = images.new_tensor([images.shape[3], images.shape[2]]).view(2, 1, 1)
    return _read(images, turned(places(images) * half_sides, _signed(level) * math.radians(30)) / half_sides)


def shear(images: Tensor, level: Tensor) -> Tensor:
    sources = places(images)
    return _read(images, sources + _along_an_axis(0.3 * level) * sources.flip(1))


def translate(images: Tensor, level: Tensor) -> Tensor:
    return _read(images, places(images) + _along_an_axis(2 / 3 * level))


OPERATIONS: tuple[Callable[[Tensor, Tensor], Tensor], ...] = (
    *(autocontrast, equalise, posterise, solarise, rotate),
    *(shear, translate) * 2,  # AugMix counts each axis as an operation
)


def augmented(images: Tensor, severity: float) -> Tensor:
    """Each image under one of the `OPERATIONS`."""
    drawn, changed = torch.randint(len(OPERATIONS), (len(images),)), torch.empty_like(images)
    levels = (0.1 + (severity - 0.1) * _uniform(images)) / 10
    for index in drawn.unique().tolist():
        rows = (drawn == index).nonzero()[:, 0].to(images.device)
        changed.index_copy_(0, rows, OPERATIONS[index](images.index_select(0, rows), levels[rows]))
    return changed


def mixed(images: Tensor, others: Tensor, own: Tensor, other: Tensor, multiply: bool) -> Tensor:
    """A weighted sum about mid-grey, or a weighted product."""
    if multiply:  # through logarithms, which are several times faster than powers
        logs = [(2 * each).clamp_min_(1e-37).log_() for each in (images, others)]
        return logs[0].mul_(own).addcmul_(logs[1], other).clamp_(-30, math.log(2)).exp_().div_(2)
    return torch.addcmul((1 - own - other) / 2, images, own).addcmul_(others, other).clamp_(0, 1)


def mixing_weights(images: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Beta(β, 1) and Beta(1, β); or, as often, 1 + Beta(1, β) and −Beta(1, β)."""
    first, second = (1 - _uniform(images) ** (1 / beta) for _ in range(2))
    second_way = _signed(torch.ones_like(first))
    return 1 + second_way * first, -second_way * second


def pixmix(images: Tensor, pictures: Tensor, rounds: int = 4, beta: float = 3, severity: float = 3) -> Tensor:
    """Each image, changed or not, mixed up to `rounds` times with a changed copy of itself or with its picture."""
    count, device = len(images), images.device
    steps = torch.arange(rounds + 1)[:, None] <= torch.randint(rounds + 1, (count,))
    copies, multiplies = torch.rand(2, *steps.shape) < 0.5
    # Every partner of every round is a row of one pool: the images, their pictures, then the changed copies.
    wanted = steps & copies
    pool = torch.cat([images, pictures, augmented(images[wanted.nonzero()[:, 1].to(device)], severity)])
    unchanged = torch.arange(count) + count * (torch.arange(rounds + 1)[:, None] > 0)
    partners = torch.where(wanted, 2 * count - 1 + wanted.flatten().cumsum(0).view(steps.shape), unchanged).to(device)
    result = pool.index_select(0, partners[0])
    for step in range(1, rounds + 1):
        for multiply in (False, True):
            rows = (steps[step] & (multiplies[step] == multiply)).nonzero()[:, 0].to(device)
            own, others = result.index_select(0, rows), pool.index_select(0, partners[step, rows])
            result.index_copy_(0, rows, mixed(own, others, *mixing_weights(own, beta), multiply))
    return result


def _uniform(images: Tensor) -> Tensor:
    return torch.rand(len(images), 1, 1, 1).to(images)


def _signed(level: Tensor) -> Tensor:
    return torch.where(_uniform(level) < 0.5, level, -level)


def _along_an_axis(level: Tensor) -> Tensor:
    across = _uniform(level) < 0.5
    return torch.cat([across, ~across], dim=1) * _signed(level)


def _read(images: Tensor, sources: Tensor) -> Tensor:
    """Black beyond the edge."""
    return nn.functional.grid_sample(images, sources.permute(0, 2, 3, 1), align_corners=False)
