"""Images of no known class, made from images of the known ones."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from oodscope.errors import OodscopeError
from oodscope.perturb import pictures
from oodscope.perturb.pictures import Dice


class Material(NamedTuple):
    images: Tensor
    others: Tensor
    """For each image, one of another class."""
    dice: Dice
    figures: bool


def turn(material: Material) -> Tensor:
    """On its side or upside down, and half the time mirrored."""
    images, _, dice, figures = material
    sources = pictures.turned(pictures.places(images), dice.uniform(images, 1, 4).floor() * math.pi / 2)
    return pictures.resampled(images, torch.where(dice.chance(images), sources, sources.flip(3)), figures)


def mirror(material: Material) -> Tensor:
    """A figure's mirror image."""
    return material.images.flip(3)


def fold(material: Material) -> Tensor:
    """One half, and its reflection in place of the other."""
    images, _, dice, figures = material
    sideways = dice.chance(images)
    places = pictures.places(images)
    folded = (places.abs() + dice.either_way(images, 0.2)) * (dice.chance(images) * 2 - 1)
    return pictures.resampled(images, torch.where(torch.cat([sideways, ~sideways], dim=1), folded, places), figures)


def splice(material: Material) -> Tensor:
    """Halves of two classes."""
    images, others, dice, _ = material
    across = pictures.turned(pictures.places(images), dice.either_way(images, math.pi))[:, :1]
    return images.lerp(others, (20 * (across + dice.either_way(images, 0.1))).sigmoid())


def overlay(material: Material) -> Tensor:
    """Two classes in one place."""
    images, others, dice, figures = material
    if not figures:
        return images.lerp(others, 0.5)
    moved = pictures.places(images) + dice.either_way(images, 0.3, (2, 1, 1))
    return pictures.overlaid(images, pictures.resampled(others, moved, figures))


def jigsaw(material: Material) -> Tensor:
    """Cut into four or nine tiles, which are shuffled."""
    images, _, dice, figures = material
    places, tiles = pictures.places(images), dice.uniform(images, 2, 4).floor()
    tile = ((places + 1) / 2 * tiles).floor()
    number = tile[:, :1] + tiles * tile[:, 1:]
    order = (dice.uniform(images, shape=(9,)) + (torch.arange(9).to(images) >= tiles.view(-1, 1) ** 2)).argsort(dim=1)
    source = order.gather(1, number.flatten(1).long()).view_as(number)
    moved = torch.cat([source % tiles, source // tiles], dim=1) - tile
    return pictures.resampled(images, places + moved * 2 / tiles, figures)


def warp(material: Material) -> Tensor:
    """Bent out of shape."""
    images, _, dice, figures = material
    return pictures.resampled(images, pictures.places(images) + 0.55 * dice.field(images, 5, 2), figures)


def silhouette(material: Material) -> Tensor:
    """A solid shape with a pattern on it, on a plain ground."""
    images, others, dice, figures = material
    if figures:
        mass = pictures.blurred(pictures.ink(images) + pictures.ink(others), dice.uniform(images, 0.06, 0.14))
    else:
        mass = (1.2 - pictures.places(images).square().sum(dim=1, keepdim=True) + 0.5 * dice.field(images, 4)).relu()
    mass = mass / mass.amax(dim=(2, 3), keepdim=True).clamp_min(1e-6)
    inside = (30 * (mass - dice.uniform(images, 0.2, 0.55))).sigmoid()
    plain = pictures.ground(images) if figures else dice.uniform(images).round()
    fill = (1 - plain.round()).lerp(texture(material), dice.uniform(images, 0, 0.9))
    return plain.lerp(fill, inside)


def texture(material: Material) -> Tensor:
    """Clouds, patches and grain in two images' colours, or a piece of an image, repeated."""
    images, others, dice, figures = material
    slope = dice.uniform(images, -1.5, 0.3)
    clouds = sum(dice.field(images, cells) * (cells / 3) ** slope for cells in (3, 6, 12, 24))
    clouds = (clouds * dice.uniform(images, 0, 2.5).exp()).sigmoid()
    tinted = images.amin(dim=(2, 3), keepdim=True).lerp(others.amax(dim=(2, 3), keepdim=True), clouds)
    waves = pictures.turned(pictures.places(images), dice.either_way(images, math.pi))
    period = dice.uniform(images, 0.15, 0.6, (2, 1, 1))
    sources = (waves % (2 * period) - period).abs() + dice.uniform(images, -0.8, 0.3, (2, 1, 1))
    return torch.where(dice.chance(images), tinted, pictures.resampled(images, sources, figures))


class Kind(NamedTuple):
    make: Callable[[Material], Tensor]
    of_figures: float
    of_scenes: float
    """How often it is drawn, beside the other kinds."""


OUTLIERS = {
    kind.make.__name__: kind
    for kind in (
        Kind(turn, 2, 3),
        Kind(mirror, 0.5, 0),
        Kind(fold, 1, 0),
        Kind(splice, 1, 0.5),
        Kind(overlay, 1, 0.5),
        Kind(jigsaw, 1, 1),
        Kind(warp, 1, 1),
        Kind(silhouette, 1.5, 0.5),
        Kind(texture, 1, 1),
    )
}


def synthetic_outliers(
    images: Tensor, labels: Tensor, random: Generator, exclude: Collection[str] = (), figures: bool | None = None
) -> Tensor:
    """An outlier for each of N×C×H×W images in [0, 1], of a random kind among the `OUTLIERS` not excluded.

    They keep the images' style. `figures` says what the images are, if the batch is not to.
    """
    kinds = [OUTLIERS[name] for name in pictures.allowed(OUTLIERS, exclude, "kind of outlier")]
    if not len(images):
        return images.clone()
    dice, figures = Dice(random), pictures.are_figures(images) if figures is None else figures
    shares = torch.tensor([kind.of_figures if figures else kind.of_scenes for kind in kinds], device=random.device)
    if not shares.any():
        raise OodscopeError("Every kind of outlier that suits these images is excluded. Allow at least one.")
    drawn = torch.multinomial(shares.float(), len(images), replacement=True, generator=random).to(images.device)
    partners = _of_another_class(labels.to(images.device), dice.uniform(images, shape=()))
    outliers = torch.empty_like(images, memory_format=torch.contiguous_format)
    for index in drawn.unique().tolist():
        rows = (drawn == index).nonzero()[:, 0]
        outliers[rows] = kinds[index].make(Material(images[rows], images[partners[rows]], dice, figures))
    return outliers.clamp_(0, 1)


def _of_another_class(labels: Tensor, chance: Tensor) -> Tensor:
    """For each row, a random row with another label, if there is one."""
    ordered, order = labels.sort(stable=True)
    start, end = (torch.searchsorted(ordered, labels.contiguous(), right=right) for right in (False, True))
    others = len(labels) - (end - start)
    return order[(end + (chance * others.where(others > 0, len(labels))).long()) % len(labels)]
