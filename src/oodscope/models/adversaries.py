"""A generator and a discriminator that fit given inputs: a DCGAN (Radford et al., arXiv:1511.06434) for images of
any size, and perceptrons for anything else."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

NOISE = 100
SMALLEST_MAP = 4
LEAK = 0.2


class _Scaled(nn.Module):
    """Works in units in which each channel of an image spans −1 to 1, and any other value has unit deviation."""

    def __init__(self, sample: Tensor, width: int) -> None:
        super().__init__()
        self.shape = tuple(sample.shape[1:])
        self.convolutional = len(self.shape) == 3 and min(self.shape[1:]) > SMALLEST_MAP
        sample = sample.float()
        if self.convolutional:
            low, high = sample.amin((0, 2, 3), keepdim=True), sample.amax((0, 2, 3), keepdim=True)
            spread, centre = (high - low) / 2, (high + low) / 2
            halvings = math.ceil(math.log2(max(self.shape[1:]) / SMALLEST_MAP))
            self.channels = [width * min(2**level, 8) for level in range(halvings)]
            self.smallest = [math.ceil(side / 2**halvings) for side in self.shape[1:]]
        else:
            spread, centre = torch.std_mean(sample, dim=0, correction=0)
        self.centre, self.spread = nn.Buffer(centre), nn.Buffer(spread)


class Generator(_Scaled):
    def __init__(self, sample: Tensor, width: int) -> None:
        super().__init__(sample, width)
        if not self.convolutional:
            self.layers = _perceptron(NOISE, 8 * width, math.prod(self.shape))
            return
        start = (self.channels[-1], *self.smallest)
        self.layers = nn.Sequential(nn.Linear(NOISE, math.prod(start), bias=False), nn.Unflatten(1, start))
        for before, after in pairwise([*reversed(self.channels), self.shape[0]]):
            self.layers.extend([nn.BatchNorm2d(before), nn.ReLU(), nn.ConvTranspose2d(before, after, 4, 2, 1)])
        _prepare(self.layers.append(nn.Tanh()))

    def forward(self, count: int) -> Tensor:
        """That many raw inputs, from fresh noise."""
        made: Tensor = self.layers(torch.randn(count, NOISE, device=self.centre.device))
        made = made[:, :, : self.shape[1], : self.shape[2]] if self.convolutional else made.view(count, *self.shape)
        return (self.centre + self.spread * made).contiguous()


class Discriminator(_Scaled):
    def __init__(self, sample: Tensor, width: int) -> None:
        super().__init__(sample, width)
        if not self.convolutional:
            self.layers = _perceptron(math.prod(self.shape), 8 * width, 1)
            return
        below, right = (
            small * 2 ** len(self.channels) - side for small, side in zip(self.smallest, self.shape[1:], strict=True)
        )
        self.layers = nn.Sequential(nn.ZeroPad2d((0, right, 0, below)))
        for level, (before, after) in enumerate(pairwise([self.shape[0], *self.channels])):
            normalise = nn.BatchNorm2d(after) if level else nn.Identity()
            self.layers.extend([nn.Conv2d(before, after, 4, 2, 1, bias=False), normalise, nn.LeakyReLU(LEAK)])
        self.layers.extend([nn.Flatten(), nn.Linear(self.channels[-1] * math.prod(self.smallest), 1)])
        _prepare(self.layers)

    def forward(self, inputs: Tensor) -> Tensor:
        """The log-odds that each raw input is real."""
        odds: Tensor = self.layers((inputs.float() - self.centre) / self.spread.where(self.spread > 0, 1))
        return odds[:, 0]


def _prepare(layers: nn.Sequential) -> None:
    """DCGAN's small first weights, which Adam can reshape in few steps, in the layout that convolves fastest."""
    for weight in layers.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=0.02)
    layers.to(memory_format=torch.channels_last)


def _perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(inputs, hidden),
        nn.LeakyReLU(LEAK),
        nn.Linear(hidden, hidden),
        nn.LeakyReLU(LEAK),
        nn.Linear(hidden, outputs),
    )
