"""Batches of pictures or sounds, from a folder, a column of a table, or objects in memory."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image

from oodscope.data import audio, images
from oodscope.data.batches import Batch, Reading, Source, chunks
from oodscope.data.items import Items, stand_in
from oodscope.data.sharing import passed_over
from oodscope.errors import OodscopeError

Medium = Literal["image", "audio"]
LITTER = (".", "__MACOSX")  # what file managers and archivers leave beside the data
SPLIT_NAMES = {"train", "val", "valid", "validation", "dev", "test"}
SURVEYED = 1000


class Entry(NamedTuple):
    content: Any
    """A path, a file's bytes, a PIL image, a mapping of samples, or None where there is nothing."""
    label: Any = None
    name: object = None


def medium_of(path: str | os.PathLike[str]) -> Medium | None:
    suffix = os.path.splitext(path)[1].lower()
    return "image" if suffix in images.SUFFIXES else "audio" if suffix in audio.SUFFIXES else None


def from_folder(root: Path, reading: Reading) -> Source:
    """Every picture or sound under `root`, sorted by path. The first level of subfolders names the classes."""
    found = sorted(_walk(root), key=lambda path: path.parts)
    media = {medium for path in found if (medium := medium_of(path))}
    wanted = "image" if reading.kind == "tensor" else reading.kind
    if not media:
        raise OodscopeError(
            f"The folder {root} is empty of images and sounds. For a table or text, name the file itself."
        )
    if len(media) > 1 and wanted not in media:
        raise OodscopeError(f"The folder {root} holds both images and sounds. Keep one kind, or name a model.")
    medium = next(each for each in media if len(media) == 1 or each == wanted)
    paths = [path for path in found if medium_of(path) == medium]
    places = [path.relative_to(root).parts for path in paths]
    # A file beside the class folders has no label, which matters only where labels are used.
    labels = [place[0] if len(place) > 1 else "" for place in places]
    labelled = reading.labels and any(labels)
    if labelled and "train" in (folders := {label.lower() for label in labels}) and folders <= SPLIT_NAMES:
        raise OodscopeError(
            f"The subfolders of {root} are splits, not classes. Give one of them, such as {root / 'train'}."
        )
    entries = [Entry(path, label if labelled else None, str(path)) for path, label in zip(paths, labels, strict=True)]
    return Source(media_batches(medium, entries, reading), len(paths), np.array(labels) if labelled else None)


def media_batches(medium: Medium, entries: Iterable[Entry], reading: Reading) -> Iterator[Batch]:
    as_tensors = medium == "image" and reading.kind == "tensor"
    if as_tensors and (reading.size is None or reading.channels is None):
        remaining = iter(entries)
        surveyed = list(islice(remaining, None if isinstance(entries, list) else SURVEYED))
        reading, entries = _surveyed(surveyed, reading), chain(surveyed, remaining)
    shape = (reading.channels or 1, *(reading.size or ()))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for chunk in chunks(entries, reading.rows_per_batch(shape) if as_tensors else reading.items_per_batch(medium)):
            if skipped := passed_over(len(chunk)):
                yield skipped
                continue
            read = list(pool.map(partial(_read, medium, reading if as_tensors else None), chunk))
            unreadable = {row: reason for row, reason in enumerate(read) if isinstance(reason, str)}
            for row in unreadable:
                read[row] = torch.zeros(shape) if as_tensors else stand_in(medium)
            inputs = torch.stack(read) if as_tensors else Items(medium, read)
            yield batch_of(inputs, chunk, unreadable)


def batch_of(inputs: Any, entries: Sequence[Entry], unreadable: dict[int, str]) -> Batch:
    labels = None if entries[0].label is None else np.array([entry.label for entry in entries])
    names = None if entries[0].name is None else np.array([entry.name for entry in entries], dtype=object)
    return Batch(inputs, labels, names, unreadable)


def _surveyed(entries: list[Entry], reading: Reading) -> Reading:
    readable = (image for entry in entries if not isinstance(image := _read("image", None, entry, False), str))
    paths = (entry.content for entry in entries if isinstance(entry.content, Path))
    return images.common_form(paths, next(readable, stand_in("image")), reading)


def _read(medium: Medium, form: Reading | None, entry: Entry, rgb: bool = True) -> Any:
    """The input, as a tensor if a `form` is given; or the reason why it cannot be read."""
    content = entry.content
    try:
        if isinstance(content, Path | bytes):
            with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
                content = images.decode(file) if medium == "image" else audio.decode(file)
        elif medium == "audio" and isinstance(content, Mapping):
            content = audio.from_mapping(content)
        elif medium == "audio" or not isinstance(content, Image.Image):
            return "is missing"
        if medium == "audio":
            return content
        if form is None:
            return images.as_rgb(content) if rgb else content
        pixels = images.pixels_of(content)
    except images.UNREADABLE as error:
        return f"cannot be read as {'an image' if medium == 'image' else 'audio'}: {error}"
    return images.from_pixels(pixels[None], form)[0]


def _walk(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for folder, subfolders, files in os.walk(root, onerror=refuse, followlinks=True):
        here = Path(folder)
        if here.resolve() in {above.resolve() for above in here.parents if above.is_relative_to(root)}:
            subfolders.clear()  # a link back to a folder above
            continue
        subfolders[:] = [name for name in subfolders if not name.startswith(LITTER)]
        yield from (here / name for name in files if not name.startswith(LITTER))
