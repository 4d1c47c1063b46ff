"""Images, from a folder or from an array of pixels, as N×C×H×W batches in [0, 1]."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from oodscope.arrays import Array, as_tensor
from oodscope.data.batches import Batch, Reading, Source
from oodscope.errors import OodscopeError

SUFFIXES = {".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
LITTER = (".", "__MACOSX")  # what file managers and archivers leave beside the images
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)
GREY_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R 601, as Pillow and torchvision use


def from_folder(root: Path, reading: Reading) -> Source:
    """Every image under `root`, sorted by path. If all lie in subfolders, these name the classes."""
    paths = sorted(_walk(root), key=lambda path: path.parts)
    if not paths:
        raise OodscopeError(
            f"The folder {root} is empty of images. These endings are read: {' '.join(sorted(SUFFIXES))}."
        )
    places = [path.relative_to(root).parts for path in paths]
    if all(len(place) == 1 for place in places):
        return from_files(paths, None, reading)
    # An image beside the class folders has no label, which matters only where labels are used.
    labels = np.array([place[0] if len(place) > 1 else "" for place in places])
    return from_files(paths, labels, reading)


def from_files(paths: list[Path], labels: Array | None, reading: Reading) -> Source:
    if reading.size is None or reading.channels is None:
        reading = _common_form(paths, reading)
    return Source(_read_files(paths, labels, reading), len(paths), labels)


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


def _walk(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        if here.resolve() in {above.resolve() for above in here.parents if above.is_relative_to(root)}:
            subfolders.clear()  # a link back to a folder above
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(LITTER)]
        paths = (here / name for name in files if not name.startswith(LITTER))
        yield from (path for path in paths if path.suffix.lower() in SUFFIXES)


def _common_form(paths: list[Path], reading: Reading) -> Reading:
    """Settle what `reading` leaves open from the files' headers."""
    sizes: dict[tuple[int, int], Path] = {}
    colour = False
    for path in paths:
        try:
            with Image.open(path) as image:
                sizes.setdefault((min(image.size), max(image.size)), path)  # EXIF may yet turn it
                colour |= Image.getmodebase(image.mode) != "L"
        except UNREADABLE:
            continue  # reported, with the reason, when its turn comes
    if reading.size is None and len(sizes) > 1:
        (first, one), (second, other) = list(sizes.items())[:2]
        raise OodscopeError(
            f"The images differ in size: {one} is {first} and {other} is {second}. "
            "Say what size the model takes, with image_size= or --image-size."
        )
    first_image = _read_file(next(iter(sizes.values()), paths[0]), reading)
    size = reading.size or ((1, 1) if isinstance(first_image, str) else (first_image.shape[1], first_image.shape[2]))
    return replace(reading, size=size, channels=reading.channels or (3 if colour else 1))


def _read_files(paths: list[Path], labels: Array | None, reading: Reading) -> Iterator[Batch]:
    assert reading.size is not None and reading.channels is not None
    shape = (reading.channels, *reading.size)
    step = reading.rows_per_batch(shape)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(paths), step):
            rows = slice(start, start + step)
            read = list(pool.map(partial(_read_file, reading=reading), paths[rows]))
            yield Batch(
                torch.stack([torch.zeros(shape) if isinstance(image, str) else image for image in read]),
                None if labels is None else labels[rows],
                np.array([str(path) for path in paths[rows]]),
                {row: reason for row, reason in enumerate(read) if isinstance(reason, str)},
            )


def _read_file(path: Path, reading: Reading) -> Tensor | str:
    """The image, or the reason why it cannot be read."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and then turns it wrongly.
        with path.open("rb") as file, Image.open(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                pixels = np.asarray(image).astype(np.uint16)
            else:
                pixels = np.asarray(image if image.mode in ("L", "RGB", "F") else image.convert("RGB"))
    except UnidentifiedImageError:
        return "cannot be read as an image: its format is unknown"
    except UNREADABLE as error:
        return f"cannot be read as an image: {error}"
    return from_pixels(pixels[None], reading)[0]
