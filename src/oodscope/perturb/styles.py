"""Random changes of style that keep an image's class.

Figures on a plain ground (characters, drawings, cut-outs) are known by their shape, so they are changed boldly.
Scenes are also known by their colours and textures, so they are changed less. The batch shows which it holds.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from oodscope.perturb import pictures
from oodscope.perturb.pictures import Dice


class Manner(NamedTuple):
    dice: Dice
    strength: float
    figures: bool


def geometry(images: Tensor, manner: Manner) -> Tensor:
    """Moved, tilted, slanted, stretched and zoomed: a figure at most until it fills the frame."""
    dice, strength, figures = manner
    if figures:
        room = -pictures.extent(images).clamp_min(0.5).log()[..., None, None]
        zoom = torch.lerp(
            torch.full_like(room[:, :1], -0.2), room.amin(dim=1, keepdim=True) + 0.05, dice.uniform(images)
        )
        wider = torch.minimum(zoom + dice.either_way(images, 0.45), room[:, :1] + 0.05)
        zoom = torch.cat([wider, zoom], dim=1)
    else:
        zoom = dice.uniform(images, -0.1, 0.3) + dice.either_way(images, 0.1, (2, 1, 1))
    sources = pictures.places(images) + dice.either_way(images, 0.15 * strength, (2, 1, 1))
    sources = pictures.turned(sources, dice.either_way(images, (0.25 if figures else 0.1) * strength))
    if figures:
        sources[:, :1] += dice.either_way(images, 0.3 * strength) * sources[:, 1:]
    return pictures.resampled(images, sources * (-strength * zoom).exp(), figures)


def thickness(images: Tensor, manner: Manner) -> Tensor:
    """Bolder or finer strokes."""
    amount = manner.dice.uniform(images, -0.6, 1) * manner.strength
    light = images.mean(dim=(1, 2, 3), keepdim=True) > pictures.ground(images).mean(dim=1, keepdim=True)
    sign = ((amount > 0) == light) * 2 - 1
    grown = images * sign
    for _ in range(max(1, min(images.shape[2:]) // 28)):
        padded = nn.functional.pad(grown, [1] * 4, mode="replicate")
        grown = padded[:, :, :-2].maximum(padded[:, :, 1:-1]).maximum(padded[:, :, 2:])
        grown = grown[..., :-2].maximum(grown[..., 1:-1]).maximum(grown[..., 2:])
    return images.lerp(grown * sign, amount.abs().clamp_max(1))


def clutter(images: Tensor, manner: Manner) -> Tensor:
    """Other figures beside, above or below this one, cut off by the frame."""
    dice, size = manner.dice, pictures.extent(images)[..., None, None]
    sideways = dice.chance(images, 0.8)
    axis = torch.cat([sideways, ~sideways], dim=1)
    figures = images
    for side in (-1, 1):
        others = dice.uniform(images, shape=()).argsort()
        distance = (size + size[others] + dice.uniform(images, 0.05, 0.35)).clamp_min(0.65)
        distance = distance + 2 * dice.chance(images, 0.25)  # out of sight
        beside = pictures.resampled(figures[others], pictures.places(images) + side * distance * axis, True)
        images = pictures.overlaid(images, beside)
    return images


def backdrop(images: Tensor, manner: Manner) -> Tensor:
    """The ground ends near some of the frame's sides, and another shade lies beyond."""
    dice, strength, _ = manner
    places = pictures.turned(pictures.places(images), dice.either_way(images, 0.15))
    beyond = torch.cat([places, -places], dim=1) - dice.uniform(images, 0.55, 1.4, (4, 1, 1))
    outside, shade = (30 * beyond.amax(dim=1, keepdim=True)).sigmoid(), dice.either_way(images, strength)
    return (images + shade * outside + (-shade).relu()) / (1 + shade.abs())


def blur(images: Tensor, manner: Manner) -> Tensor:
    reach = manner.dice.uniform(images, 0.01, 0.07 if manner.figures else 0.035)
    return pictures.blurred(images, reach * manner.strength)


def inversion(images: Tensor, manner: Manner) -> Tensor:
    return 1 - images


def colour(images: Tensor, manner: Manner) -> Tensor:
    """Another saturation, and a tint each for the dark and the light parts."""
    dice, strength, figures = manner
    grey = images.mean(dim=1, keepdim=True)
    images = grey.lerp(images, 1 + dice.either_way(images, 0.5 * strength))
    dark, light = dice.either_way(images, (0.3 if figures else 0.06) * strength, (2, images.shape[1], 1, 1)).unbind(1)
    return images.lerp(0.5 * torch.ones_like(grey), 0.4 * min(strength, 1) * figures) + dark + (light - dark) * grey


def contrast(images: Tensor, manner: Manner) -> Tensor:
    """Fainter, and brighter or darker."""
    dice, strength, _ = manner
    mean = images.mean(dim=(1, 2, 3), keepdim=True)
    kept = (dice.uniform(images, -1.6, 0.2) * strength).exp()
    level = mean.lerp(dice.uniform(images, 0.15, 0.85), dice.uniform(images) * min(strength, 1))
    return level + kept * (images - mean)


def lighting(images: Tensor, manner: Manner) -> Tensor:
    """Uneven light or haze."""
    dice, strength, _ = manner
    return images + _spread(images) * dice.uniform(images, 0, 1.2 * strength) * dice.field(images, 4)


def noise(images: Tensor, manner: Manner) -> Tensor:
    dice, strength, _ = manner
    return images + _spread(images) * dice.uniform(images, 0, 0.7 * strength) * dice.either_way(
        images, 1, images.shape[1:]
    )


class Style(NamedTuple):
    change: Callable[[Tensor, Manner], Tensor]
    of_figures: float
    of_scenes: float
    """The shares of images that get it."""


STYLES = {
    style.change.__name__: style
    for style in (
        Style(thickness, 0.5, 0),
        Style(geometry, 0.9, 0.4),
        Style(clutter, 0.4, 0),
        Style(backdrop, 0.3, 0),
        Style(blur, 0.6, 0.3),
        Style(inversion, 0.4, 0),
        Style(colour, 0.5, 0.3),
        Style(contrast, 0.6, 0.3),
        Style(lighting, 0.5, 0.2),
        Style(noise, 0.3, 0.3),
    )
}
"""In the order in which they are applied: the thing itself, then the lens, the light and the sensor."""


def restyle(
    images: Tensor, random: Generator, exclude: Collection[str] = (), strength: float = 1.0, figures: bool | None = None
) -> Tensor:
    """N×C×H×W images in [0, 1], each under a random few of the `STYLES` that are not excluded.

    `strength` scales every change, and 0 makes none. `figures` says what the images are, if the batch is not to.
    """
    if "colour" in exclude and images.shape[1] > 1:
        exclude = {*exclude, "inversion"}  # which makes red cyan
    names = pictures.allowed(STYLES, exclude, "style")
    images = images.clone(memory_format=torch.contiguous_format)
    if not len(images) or not strength:
        return images
    manner = Manner(Dice(random), strength, pictures.are_figures(images) if figures is None else figures)
    for style in (STYLES[name] for name in names):
        share = style.of_figures if manner.figures else style.of_scenes
        rows = manner.dice.chance(images, share * min(1, 2 * strength)).flatten().nonzero()[:, 0]
        if len(rows):
            images.index_copy_(0, rows, style.change(images.index_select(0, rows), manner).clamp(0, 1))
    return images


def _spread(images: Tensor) -> Tensor:
    """The contrast that is left, so that what is added never drowns a faint image."""
    return (images - images.mean(dim=(2, 3), keepdim=True)).square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
