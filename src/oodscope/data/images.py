"""Pictures: decoding them, and bringing them to the N×C×H×W tensors in [0, 1] that a plain model takes."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from oodscope.arrays import Array, as_tensor
from oodscope.data.batches import Reading
from oodscope.errors import OodscopeError

SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".avif", ".heic", ".heif"}  # where Pillow cannot decode these, they still get their rows
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
GREY_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R 601, as Pillow and torchvision use


def decode(file: BinaryIO) -> Image.Image:
    """From an open file: given a path, Pillow maps an uncompressed TIFF into memory and turns it wrongly."""
    try:
        image = Image.open(file)
    except UnidentifiedImageError:
        raise ValueError("its format is unknown") from None
    ImageOps.exif_transpose(image, in_place=True)
    return image


def pixels_of(image: Image.Image) -> Array:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        return np.asarray(image).astype(np.uint16)
    return np.asarray(image if image.mode in ("L", "RGB", "F") else image.convert("RGB"))


def as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        return pictures(pixels_of(image)[None])[0]
    return image if image.mode == "RGB" else image.convert("RGB")


def pictures(images: Array) -> list[Image.Image]:
    """An array of images as 8-bit RGB pictures, for a model with its own preprocessing."""
    pixels = from_pixels(images, Reading(channels=3))
    if not (pixels.min() >= 0 and pixels.max() <= 1):
        raise OodscopeError("Float images must lie in [0, 1] for a model's own preprocessing. Store them as uint8.")
    return [Image.fromarray(each) for each in (pixels * 255).round().byte().permute(0, 2, 3, 1).numpy()]


def common_form(files: Iterable[Path], first: Image.Image, reading: Reading) -> Reading:
    """Settle the size and channels that `reading` leaves open, from the files' headers."""
    colour = Image.getmodebase(first.mode) != "L"
    for path in files:
        try:
            with Image.open(path) as image:
                colour |= Image.getmodebase(image.mode) != "L"
        except UNREADABLE:
            continue  # reported, with the reason, when its turn comes
        if reading.size is None and sorted(image.size) != sorted(first.size):  # EXIF may yet turn it
            raise OodscopeError(
                f"The images differ in size: the first is {first.size} and {path} is {image.size}. "
                "Say what size the model takes, with image_size= or --image-size."
            )
    size = reading.size or (first.height, first.width)
    return replace(reading, size=size, channels=reading.channels or (3 if colour else 1))


def from_pixels(images: Array, reading: Reading) -> Tensor:
    """N×H×W, N×H×W×C or N×C×H×W pixels. Unsigned integers are scaled to [0, 1]; floats are kept."""
    if images.ndim == 3:
        images = images[:, None]
    elif images.ndim == 4 and images.shape[3] in (1, 3, 4):
        images = images[..., :3].transpose(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] not in (1, 3) or 0 in images.shape[2:]:
        raise OodscopeError(
            f"Images have the shape {images.shape[1:]} each, but must be H×W, H×W×3 or 3×H×W. "
            "Store other arrays under the name `inputs`, which the model gets unchanged."
        )
    if images.dtype.kind not in "fb" and images.dtype not in (np.uint8, np.uint16):
        raise OodscopeError(f"Images of type {images.dtype} have no agreed range. Store them as uint8, or as floats.")
    if images.dtype.kind == "u" and not reading.unit_range:
        raise OodscopeError(
            "Images are read as floats in [0, 1], but the guard was fitted on tensors of another type or range. "
            "Pass tensors prepared in the same way, or fit on raw images with preprocess=."
        )
    pixels = as_tensor(images.astype(np.float32, order="C"), "Images")
    if images.dtype.kind == "u":
        pixels /= np.iinfo(images.dtype).max
    return _to_channels(_to_size(pixels, reading.size), reading.channels)


def _to_size(pixels: Tensor, size: tuple[int, int] | None) -> Tensor:
    """Scale until the image just covers `size`, then crop the centre."""
    if size is None or pixels.shape[2:] == size:
        return pixels
    scale = min(pixels.shape[2] / size[0], pixels.shape[3] / size[1])
    for axis, wanted in enumerate(size, start=2):
        kept = max(1, round(wanted * scale))
        pixels = pixels.narrow(axis, (pixels.shape[axis] - kept) // 2, kept)
    resized: Tensor = torch.nn.functional.interpolate(pixels, size, mode="bilinear", antialias=True)
    return resized


def _to_channels(pixels: Tensor, channels: int | None) -> Tensor:
    if channels in (None, pixels.shape[1]):
        return pixels
    if channels == 3:
        return pixels.repeat(1, 3, 1, 1)
    return (pixels * pixels.new_tensor(GREY_WEIGHTS).view(1, 3, 1, 1)).sum(dim=1, keepdim=True)
