"""Generated pictures with structure at every scale, for when the user brings none to mix with."""

import math

import torch
from torch import Tensor

from oodscope.perturb.pictures import places

ITERATIONS = 24


def fractals(count: int, like: Tensor) -> Tensor:
    """Random views of random Julia sets, in random palettes. Each is in [0, 1], and otherwise like that C×H×W image."""

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return (low + (high - low) * torch.rand(count, channels, 1, 1)).to(like.device)

    def around(radius: Tensor) -> Tensor:
        return torch.polar(radius, uniform(0, 2 * math.pi))

    # Near the edge of the Mandelbrot set's main cardioid, Julia sets are at their most intricate.
    edge = around(uniform(0.95, 1.15))
    constant = edge / 2 - edge**2 / 4
    point = torch.complex(*places(like[None].float()).split(1, dim=1)) * around(uniform(0.3, 1.4))
    point = point + around(uniform(0, 0.7))
    depth = torch.zeros(point.shape, device=like.device)
    for _ in range(ITERATIONS):
        size = point.real.square() + point.imag.square()
        depth += 1 / (1 + size)  # smooth, unlike a count of the steps to escape
        point = torch.where(size < 1e4, point * point + constant, point)
    waves = depth.log1p() * uniform(2, 9) + uniform(0, 2 * math.pi, len(like))
    return (waves.sin() / 2 + 0.5).to(like.dtype)
