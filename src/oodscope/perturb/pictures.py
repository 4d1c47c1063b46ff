"""What style shifts and synthetic outliers are built from. Images are N×C×H×W floats in [0, 1]."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from oodscope import options

FLAT = 0.04  # how far a pixel of plain ground may be from the ground's colour
INK = 0.25  # and how far, as a share of the furthest, one of a figure is


class Dice(NamedTuple):
    """Random numbers for a batch of images. They are drawn where the generator is, and moved to the images."""

    random: Generator

    def uniform(self, images: Tensor, low: float = 0, high: float = 1, shape: tuple[int, ...] = (1, 1, 1)) -> Tensor:
        drawn = torch.rand(len(images), *shape, generator=self.random, device=self.random.device)
        return (low + (high - low) * drawn).to(images)

    def either_way(self, images: Tensor, reach: float, shape: tuple[int, ...] = (1, 1, 1)) -> Tensor:
        return self.uniform(images, -reach, reach, shape)

    def chance(self, images: Tensor, share: float = 0.5) -> Tensor:
        return self.uniform(images) < share

    def field(self, images: Tensor, cells: int, channels: int = 1) -> Tensor:
        """Smooth noise of about −1 to 1, with that many ups and downs a side."""
        coarse = self.either_way(images, 1, (channels, cells, cells))
        down, across = (_stretching_matrix(cells, length, images) for length in images.shape[2:])
        return down @ coarse @ across.T


def allowed(kinds: Iterable[str], exclude: Collection[str], what: str) -> list[str]:
    for name in exclude:
        options.choice(name, f"An excluded {what}", kinds)
    return [name for name in kinds if name not in exclude]


def are_figures(images: Tensor) -> bool:
    """Whether most are figures on a plain ground, such as characters, drawings or cut-outs, and not scenes."""
    flat = (_border(images) - ground(images)[..., 0]).abs().amax(dim=1) < FLAT
    return bool(flat.float().mean() > 0.75)


def ground(images: Tensor) -> Tensor:
    """The colour of each image's border, as N×C×1×1."""
    return _border(images).median(dim=2).values[..., None, None]


def ink(images: Tensor) -> Tensor:
    """How much of the figure each pixel holds, from 0 to 1, as N×1×H×W."""
    distance = (images - ground(images)).abs().mean(dim=1, keepdim=True)
    return distance / distance.amax(dim=(2, 3), keepdim=True).clamp_min(1e-6)


def extent(images: Tensor) -> Tensor:
    """The share of the width and of the height that each figure takes up, as N×2."""
    figure = ink(images)[:, 0]
    return torch.stack([(figure.amax(dim=axis) > INK).to(images.dtype).mean(dim=1) for axis in (1, 2)], dim=1)


def overlaid(images: Tensor, others: Tensor) -> Tensor:
    """The figures of both, on the ground of the first."""
    plain = ground(images)
    own, other = images - plain, others - ground(others)
    return plain + torch.maximum(own, other).clamp_min(0) + torch.minimum(own, other).clamp_max(0)


def places(images: Tensor) -> Tensor:
    """Each pixel's x and y, from −1 to 1, as 1×2×H×W."""
    down, across = ((torch.arange(length).to(images) * 2 + 1) / length - 1 for length in images.shape[2:])
    return torch.stack(torch.meshgrid(across, down, indexing="xy"))[None]


def resampled(images: Tensor, sources: Tensor, figures: bool) -> Tensor:
    """Each pixel read from its place in `sources`. Beyond the edge lies more ground, or a scene's mirror image."""
    grid = sources.expand(len(images), -1, -1, -1).permute(0, 2, 3, 1)
    if not figures:
        return nn.functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    plain = ground(images)
    return nn.functional.grid_sample(images - plain, grid, align_corners=False) + plain


def turned(sources: Tensor, angle: Tensor) -> Tensor:
    across, down = sources.split(1, dim=1)
    return torch.cat([angle.cos() * across - angle.sin() * down, angle.sin() * across + angle.cos() * down], dim=1)


def blurred(images: Tensor, reach: Tensor) -> Tensor:
    """A Gaussian blur whose deviation is each image's `reach`, as a share of the side."""
    down, across = (_blurring_matrix(length, reach) for length in images.shape[-2:])
    return down @ images @ across.mT


def _blurring_matrix(length: int, reach: Tensor) -> Tensor:
    """Its rows sum to one, so that the edges do not darken."""
    steps = torch.arange(length).to(reach) / length
    # The floor keeps far weights from becoming denormal numbers, which a CPU multiplies very slowly.
    return (-(((steps[:, None] - steps) / reach) ** 2) / 2).clamp_min(-30).softmax(dim=-1)


def _border(images: Tensor) -> Tensor:
    step = max(1, min(images.shape[2:]) // 6)
    sides = images[:, :, 0, ::step], images[:, :, -1, ::step], images[:, :, ::step, 0], images[:, :, ::step, -1]
    return torch.cat(sides, dim=2)


def _stretching_matrix(cells: int, length: int, like: Tensor) -> Tensor:
    basis = torch.eye(cells)[None, None]
    stretched: Tensor = nn.functional.interpolate(basis, (length, cells), mode="bicubic", align_corners=True)
    return stretched[0, 0].to(like)
