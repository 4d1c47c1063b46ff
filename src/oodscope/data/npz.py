"""NumPy `.npz` files of images, other inputs or stored features."""

import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from oodscope.arrays import Array, as_labels
from oodscope.data.batches import Batch, Reading, Source
from oodscope.data.images import from_pixels
from oodscope.data.memory import from_arrays, from_memory
from oodscope.errors import OodscopeError, listing
from oodscope.features import Features

MOST_BYTES = 16 * 2**30  # the arrays are unpacked into memory
NAMES = {"images", "inputs", "embedding", "logits", "labels", "classes"}
OTHER_SPELLINGS = {"x": "inputs", "y": "labels", "embeddings": "embedding", "label": "labels"}


def from_npz(path: Path, reading: Reading) -> Source:
    arrays = read_arrays(path)
    labels, classes = _named_labels(path, arrays)
    if "images" in arrays:
        source = from_image_array(arrays["images"], labels, reading)
    elif "inputs" in arrays:
        source = from_arrays(arrays["inputs"], labels, reading)
    else:
        source = from_memory(Features(arrays.get("embedding"), arrays.get("logits"), labels), reading)
    return replace(source, classes=classes)


def from_image_array(images: Array, labels: Array | None, reading: Reading) -> Source:
    step = reading.rows_per_batch(tuple(from_pixels(np.atleast_1d(images)[:1], reading).shape[1:]))
    if labels is not None and len(labels) != len(images):
        raise OodscopeError(f"There are {len(images)} images but {len(labels)} labels; give one an image.")
    batches = (
        Batch(from_pixels(images[rows], reading), None if labels is None else labels[rows])
        for rows in (slice(start, start + step) for start in range(0, len(images), step))
    )
    return Source(batches, len(images), labels)


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays that oodscope uses, under their usual names."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = _members_by_name(path, archive)
            return {name: np.lib.format.read_array(archive.open(member)) for name, member in members.items()}
    except OodscopeError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, NotImplementedError) as error:
        raise OodscopeError(
            f"{path} is truncated or damaged, or is not an .npz of plain arrays ({error}). "
            "Save it again with numpy.savez, with text as strings and not as objects."
        ) from error


def _members_by_name(path: Path, archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    stored = [member.filename.removesuffix(".npy") for member in archive.infolist()]
    names = [OTHER_SPELLINGS.get(name.lower(), name.lower()) for name in stored]
    members = {name: member for name, member in zip(names, archive.infolist(), strict=True) if name in NAMES}
    kinds = sum(name in names for name in ("images", "inputs")) + bool({"embedding", "logits"} & set(names))
    if kinds != 1 or any(names.count(name) > 1 for name in members):
        raise OodscopeError(
            f"{path} holds the arrays: {listing(stored) or 'none'}. It must hold exactly one of `images`, "
            "`inputs`, or `embedding` and/or `logits`, and may hold `labels` and `classes`."
        )
    if sum(member.file_size for member in members.values()) > MOST_BYTES:
        raise OodscopeError(
            f"{path} unpacks to more than {MOST_BYTES // 2**30} GiB. Split it, or stream it from Python."
        )
    return members


def _named_labels(path: Path, arrays: dict[str, Array]) -> tuple[Array | None, tuple[str, ...] | None]:
    labels = as_labels(arrays["labels"]) if "labels" in arrays else None
    if "classes" not in arrays:
        return labels, None
    classes = as_labels(arrays["classes"]).astype(str)
    if labels is not None and labels.dtype.kind == "i":
        if ((labels >= 0) & (labels < len(classes))).all():
            labels = classes[labels]
        elif not np.isin(labels.astype(str), classes).all():
            raise OodscopeError(
                f"In {path}, labels run from {labels.min()} to {labels.max()} but there are {len(classes)} "
                "classes. Labels must be positions in `classes`, counted from 0."
            )
    return labels, tuple(classes.tolist())
