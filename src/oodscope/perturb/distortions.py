"""Heavy distortions, after which an input is no longer an ordinary one (Hendrycks & Gimpel 2017, arXiv:1610.02136).

Each takes a batch and the range of ordinary values, so it suits pixels, normalised images and log-mel features
alike. The last two axes are the picture: height and width, or frequency and time in either order. Random numbers
are drawn on the CPU, so a seed gives the same result on every device.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Generator, Tensor, nn

from oodscope.perturb.pictures import blurred

BLUR_SHARE = 5 / 28  # the paper's five pixels of an MNIST image


class Range(NamedTuple):
    low: float
    width: float


Distortion: TypeAlias = Callable[[Tensor, Range, Generator], Tensor]


def noise(inputs: Tensor, values: Range, random: Generator) -> Tensor:
    """Gaussian noise about as strong as the whole range, unclipped."""
    strength = _per_row(inputs, 0.9, 1.2, random) * values.width
    return inputs + strength * torch.randn(inputs.shape, generator=random).to(inputs)


def blur(inputs: Tensor, values: Range, random: Generator) -> Tensor:
    """A Gaussian blur of each picture alone, over about a sixth of each side."""
    reach = _per_row(inputs, 0.9, 1.0, random).view(-1, 1, 1, 1) * BLUR_SHARE
    return blurred(as_planes(inputs), reach).reshape(inputs.shape)


def turn(inputs: Tensor, values: Range, random: Generator) -> Tensor:
    """A quarter turn either way, stretched back to the picture's shape."""
    turned = nn.functional.interpolate(as_planes(inputs).rot90(1, (2, 3)), inputs.shape[-2:], mode="bilinear")
    turned = turned.reshape(inputs.shape)
    return torch.where(_per_row(inputs, 0, 1, random) < 0.5, turned, turned.flip(-2, -1))


def background(inputs: Tensor, values: Range, random: Generator) -> Tensor:
    """What white, pink or brown noise does to a log spectrogram: a grainy, sloping floor that buries quiet parts.

    The floor falls along either axis, since either may be frequency. On an image it is an uneven haze.
    """
    down, across = (torch.linspace(0.5, -0.5, length).to(inputs) for length in inputs.shape[-2:])
    slope = torch.where(_per_row(inputs, 0, 1, random) < 0.5, down[:, None], across) * _per_row(inputs, 0, 0.4, random)
    grain = 0.04 * torch.randn(inputs.shape, generator=random).to(inputs)
    floor = _per_row(inputs, 0.4, 0.8, random) + slope + grain
    decibels_like = 16  # the range of speech in nats; powers add, not their logarithms
    mixed = torch.logaddexp((inputs - values.low) / values.width * decibels_like, floor * decibels_like)
    return values.low + mixed / decibels_like * values.width


def shuffle(inputs: Tensor, values: Range, random: Generator) -> Tensor:
    """Each number taken from another row of the batch: ordinary one by one, but not together."""
    return inputs.gather(0, torch.randint(len(inputs), inputs.shape, generator=random).to(inputs.device))


def splice(inputs: Tensor, values: Range, random: Generator) -> Tensor:
    """One side taken from another row of the batch: ordinary parts, but no ordinary whole."""
    side = torch.linspace(0, 1, inputs.shape[-1]).to(inputs) < _per_row(inputs, 0.35, 0.65, random)
    if inputs.ndim > 2 and inputs.shape[-2] > 1:
        top = torch.linspace(0, 1, inputs.shape[-2]).to(inputs)[:, None] < _per_row(inputs, 0.35, 0.65, random)
        side = torch.where(_per_row(inputs, 0, 1, random) < 0.5, top, side)
    return torch.where(side, inputs, inputs.roll(1, dims=0))


DISTORTIONS: dict[str, Distortion] = {each.__name__: each for each in (noise, blur, turn, background, shuffle, splice)}
FOR_VECTORS = ("noise", "shuffle", "splice")
"""The others need a picture."""


def distort(inputs: Tensor, names: Sequence[str], values: Range, random: Generator) -> Tensor:
    """Each row under one of the named distortions, drawn at random; a name given twice is drawn twice as often."""
    drawn = torch.randint(len(names), (len(inputs),), generator=random)
    distorted = inputs.to(torch.float32, copy=True)
    pictures = channels_first(distorted)
    for index in drawn.unique().tolist():
        rows = (drawn == index).to(inputs.device)
        pictures[rows] = DISTORTIONS[names[index]](pictures[rows], values, random)
    return (distorted.round().clamp(0, 255) if inputs.dtype == torch.uint8 else distorted).to(inputs.dtype)


def channels_first(inputs: Tensor) -> Tensor:
    """A view whose last two axes are the picture, also of N×H×W×C images."""
    return inputs.movedim(3, 1) if inputs.ndim == 4 and inputs.shape[3] <= 4 < inputs.shape[1] else inputs


def as_planes(inputs: Tensor) -> Tensor:
    """As rows × planes × height × width; a vector is a picture of height one."""
    picture = inputs.shape[-2:] if inputs.ndim > 2 else (1, inputs.shape[1])
    return inputs.reshape(len(inputs), math.prod(inputs.shape[1:-2]), *picture)


def _per_row(inputs: Tensor, low: float, high: float, random: Generator) -> Tensor:
    shape = (len(inputs),) + (1,) * (inputs.ndim - 1)
    return (low + (high - low) * torch.rand(shape, generator=random)).to(inputs)
