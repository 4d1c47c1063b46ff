"""Corruptions of the kinds in CIFAR-C (Hendrycks & Dietterich, arXiv:1903.12261), though not its exact ones."""

import io
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms.v2 import functional

from oodscope.arrays import as_array
from oodscope.data.batches import Reading
from oodscope.data.images import decode, from_pixels, pictures, pixels_of

SEVERITIES = (0.2, 0.4, 0.6, 0.8, 1.0)


def corrupted(images: Tensor) -> Tensor:
    """N×C×H×W images in [0, 1], each with one random corruption at one of five severities."""
    kinds, levels = torch.randint(len(CORRUPTIONS), (len(images),)), torch.randint(len(SEVERITIES), (len(images),))
    result = images.clone()
    for kind, corrupt in enumerate(CORRUPTIONS.values()):
        for level, severity in enumerate(SEVERITIES):
            if (rows := (kinds == kind) & (levels == level)).any():
                result[rows] = corrupt(images[rows], severity)
    return result.clamp_(0, 1)


def _impulse(images: Tensor, severity: float) -> Tensor:
    return torch.where(torch.rand_like(images) < 0.07 * severity, torch.rand_like(images).round(), images)


def _motion_blur(images: Tensor, severity: float) -> Tensor:
    reach = max(1, round(severity * images.shape[3] / 11))
    return nn.functional.avg_pool2d(images, (1, 2 * reach + 1), 1, (0, reach), count_include_pad=False)


def _fog(images: Tensor, severity: float) -> Tensor:
    clouds = nn.functional.interpolate(torch.rand(len(images), 1, 4, 4), images.shape[2:], mode="bicubic")
    return images.lerp(0.4 + 0.6 * clouds, 0.6 * severity)


def _pixelate(images: Tensor, severity: float) -> Tensor:
    coarse = nn.functional.interpolate(images, scale_factor=1 - 0.4 * severity, mode="area")
    blocks: Tensor = nn.functional.interpolate(coarse, images.shape[2:], mode="nearest-exact")
    return blocks


def _jpeg(images: Tensor, severity: float) -> Tensor:
    decoded = []
    for picture in pictures(as_array(images)):
        picture.save(file := io.BytesIO(), "jpeg", quality=round(90 - 50 * severity))
        decoded.append(pixels_of(decode(file)))
    return from_pixels(np.stack(decoded), Reading(channels=images.shape[1]))


CORRUPTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "Gaussian noise": lambda images, severity: images + 0.1 * severity * torch.randn_like(images),
    "shot noise": lambda images, severity: torch.poisson(images * 50 / severity) * severity / 50,
    "impulse noise": _impulse,
    "blur": lambda images, severity: functional.gaussian_blur(images, [7, 7], [0.3 + 0.7 * severity] * 2),
    "motion blur": _motion_blur,
    "fog": _fog,
    "brightness": lambda images, severity: images + 0.3 * severity,
    "contrast": lambda images, severity: images.lerp(images.mean(dim=(2, 3), keepdim=True), 0.85 * severity),
    "pixelation": _pixelate,
    "JPEG": _jpeg,
}
