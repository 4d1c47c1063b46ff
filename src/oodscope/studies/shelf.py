"""Finding the catalogue's sets in a folder, and reading them into memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oodscope.data.batches import Reading
from oodscope.data.image_lists import read_image_list
from oodscope.data.images import from_pixels
from oodscope.data.numpy_files import read_arrays
from oodscope.data.opening import open_data
from oodscope.errors import OodscopeError, listing
from oodscope.studies.catalogue import CATALOGUE, CORRUPTED, Download, Entry
from oodscope.training.hardware import own_randomness
from oodscope.training.rows import read_rows

Labelled = tuple[Tensor, Tensor]
"""Images in [0, 1] and their class numbers, which are −1 in a set without labels."""


@dataclass(frozen=True)
class Form:
    channels: int
    side: int
    lists: tuple[str, ...] = ()
    """The folders of the OpenOOD lists to use. Lists differ by benchmark, as each leaves out the known classes."""

    @property
    def reading(self) -> Reading:
        return Reading(kind="tensor", channels=self.channels, size=(self.side, self.side))


class Origin(NamedTuple):
    source: str
    substitute: str
    read: Callable[[Form, int | None], Labelled]


@dataclass
class Shelf:
    folder: Path
    download: bool = False
    used: dict[str, tuple[str, str, int]] = field(default_factory=dict)
    """The source, any substitution and the size of each set that was read."""

    def images(self, name: str, form: Form, rows: int | None = None) -> Labelled:
        """At most `rows`: the first of an `.npz`, or a fixed sample of a source that may be sorted by class."""
        self.require([name], form)
        origin = self._origin(name, form)
        assert origin is not None
        images, labels = origin.read(form, rows)
        self.used[name] = origin.source, origin.substitute, max(len(images), self.used.get(name, ("", "", 0))[2])
        return images, labels

    def file(self, name: str) -> Path:
        """A data file that is not one of the catalogue's image sets."""
        if not (self.folder / name).is_file():
            raise OodscopeError(f"{self.folder} lacks {name}. Give the folder that holds it, with --data.")
        return self.folder / name

    def has(self, name: str, form: Form) -> bool:
        return self._origin(name, form) is not None

    def require(self, names: Iterable[str], form: Form) -> None:
        """Name every missing set at once, before any long work."""
        missing = [CATALOGUE[name] for name in names if not self.has(name, form)]
        if missing:
            files = (" and ".join(f"{file}.npz" for file in entry.files) or entry.lists[0] for entry in missing)
            fetched = [entry.download.name for entry in missing if entry.download]
            fetch = f", or give --download to fetch {listing(fetched, 12)} through torchvision" if fetched else ""
            raise OodscopeError(
                f"{self.folder} lacks {listing(files, 12)}. Give the folder that holds them or OpenOOD's image "
                f"lists, with --data{fetch}."
            )

    def _origin(self, name: str, form: Form) -> Origin | None:
        return next(self._origins(CATALOGUE[name], form), None)

    def _origins(self, entry: Entry, form: Form) -> Iterator[Origin]:
        for listed in (f"{folder}/{name}.txt" for folder in form.lists for name in entry.lists):
            if (self.folder / listed).is_file():
                yield Origin(listed, "", partial(_from_list, self.folder / listed))
        files = [self.folder / f"{name}.npz" for name in entry.files]
        if files and all(path.is_file() for path in files):
            source = ", ".join(path.name for path in files)
            yield Origin(source, entry.substitute, partial(_from_files, files, entry.part))
        if (download := entry.download) and (self.download or (self.folder / "torchvision" / download.name).is_dir()):
            yield Origin(f"torchvision's {download.name}", download.substitute, partial(self._downloaded, download))
        if entry.corrupts and (clean := self._origin(entry.corrupts, form)):
            substitute = CORRUPTED.format(f"{entry.corrupts.upper().replace('R', 'R-')}-C")
            yield Origin(clean.source, substitute, partial(_corrupted, clean))

    def _downloaded(self, download: Download, form: Form, rows: int | None) -> Labelled:
        from torchvision import datasets  # slow to import

        root = self.folder / "torchvision" / download.name
        try:
            dataset = getattr(datasets, download.name)(root, download=self.download, **download.options)
        except (RuntimeError, OSError) as error:
            raise OodscopeError(
                f"Cannot get {download.name} into {root}: {error}\nCheck the connection, and give --download."
            ) from error
        pictures, labels = [], []
        for index in _shuffled(len(dataset)).tolist():
            picture, label = dataset[index]
            if download.classes is None or label in download.classes:
                pictures.append(from_pixels(np.asarray(picture.convert("RGB"))[None], form.reading))
                labels.append(label if download.classes is None else download.classes[label])
            if len(labels) == rows:
                break
        return torch.cat(pictures), torch.tensor(labels)


def _from_list(path: Path, form: Form, rows: int | None) -> Labelled:
    files, labels = read_image_list(path)
    kept = _shuffled(len(files))[:rows]
    chosen = [files[index] for index in kept]
    images = read_rows(chosen, open_data(chosen, form.reading), form.reading, f"list {path}").content
    return images, torch.from_numpy(labels[kept])


def _from_files(files: list[Path], part: tuple[float, float], form: Form, rows: int | None) -> Labelled:
    pixels, labels = [], []
    for path in files:
        arrays = read_arrays(path)
        images = arrays.get("images", np.zeros(0))
        numbers = arrays.get("labels", np.full(len(images), -1))
        if images.ndim < 3 or not len(images) or numbers.shape != images.shape[:1] or numbers.dtype.kind not in "iu":
            raise OodscopeError(f"{path} needs an array `images`, and in any `labels` a class number for each.")
        start, end = (round(share * len(images)) for share in part)
        kept: Any = slice(rows) if part == (0, 1) else _shuffled(len(images))[start:end]
        pixels.append(from_pixels(images[kept], form.reading))
        labels.append(torch.from_numpy(numbers[kept].astype(np.int64)))
    return torch.cat(pixels)[:rows], torch.cat(labels)[:rows]


def _corrupted(clean: Origin, form: Form, rows: int | None) -> Labelled:
    """From the set's last images, since its first are in the benchmark as they are."""
    from oodscope.perturb.corruptions import corrupted  # torchvision is slow to import

    images, labels = (part[-(rows or 0) :] for part in clean.read(form, None))
    with own_randomness(0):
        return corrupted(images), labels


def _shuffled(count: int) -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).permutation(count)
