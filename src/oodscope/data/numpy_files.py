"""NumPy files: `.npz` archives of images, sounds, other inputs or stored features, and single `.npy` arrays."""

import zipfile
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from oodscope.arrays import Array, as_labels, as_tensor
from oodscope.data import images
from oodscope.data.batches import Batch, Reading, Source
from oodscope.data.items import Items
from oodscope.data.memory import from_arrays, from_memory
from oodscope.data.sharing import passed_over
from oodscope.errors import OodscopeError, decoding, listing
from oodscope.features import Features

MOST_BYTES = 16 * 2**30  # an archive's arrays are unpacked into memory
NAMES = {"images", "inputs", "embedding", "logits", "samples", "offsets", "rate", "labels", "classes"}
KINDS = {"inputs": "biufcU", "labels": "biufSUM", "classes": "biufSUM"}  # NumPy's codes; other arrays are real numbers
OTHER_SPELLINGS = {"x": "inputs", "y": "labels", "embeddings": "embedding", "label": "labels"}


def from_npz(path: Path, reading: Reading) -> Source:
    arrays = read_arrays(path)
    labels, classes = _named_labels(path, arrays) if reading.labels else (None, None)
    if "images" in arrays:
        source = _from_images(lambda: arrays["images"], labels, reading)
    elif "samples" in arrays:
        source = from_memory((_clips(path, arrays), labels), reading)
    elif "inputs" in arrays:
        source = from_arrays(arrays["inputs"], labels, reading)
    else:
        source = from_memory(Features(arrays.get("embedding"), arrays.get("logits"), labels), reading)
    return replace(source, classes=classes)


def from_npy(path: Path, reading: Reading) -> Source:
    """Mapped afresh for each batch, so that the rows already read leave memory."""

    def mapped() -> Array:
        with decoding(f"{path} is truncated, or is not a .npy file of numbers", "Save it again."):
            return _usable("inputs", np.lib.format.open_memmap(path, mode="r"))

    shape = mapped().shape
    if len(shape) > 2 and (mapped().dtype == np.uint8 or reading.kind != "tensor"):
        return _from_images(mapped, None, reading)
    if len(shape) < 2:
        return from_arrays(mapped(), None, reading)
    step = reading.rows_per_batch(shape[1:])
    return Source((Batch(as_tensor(mapped()[i : i + step], "Inputs")) for i in range(0, shape[0], step)), shape[0])


def _from_images(array: Callable[[], Array], labels: Array | None, reading: Reading) -> Source:
    shape = images.from_pixels(np.atleast_1d(array())[:1], reading).shape[1:]
    count, as_tensors = len(array()), reading.kind == "tensor"
    if labels is not None and len(labels) != count:
        raise OodscopeError(f"There are {count} images but {len(labels)} labels; give one an image.")

    def batch(rows: slice) -> Batch:
        pixels = array()[rows]
        if skipped := passed_over(len(pixels)):
            return skipped
        inputs = images.from_pixels(pixels, reading) if as_tensors else Items("image", images.pictures(pixels))
        return Batch(inputs, None if labels is None else labels[rows])

    step = reading.rows_per_batch(shape) if as_tensors else reading.items_per_batch("image")
    return Source((batch(slice(start, start + step)) for start in range(0, count, step)), count, labels)


def _clips(path: Path, arrays: dict[str, Array]) -> list[dict[str, object]]:
    offsets, rate = arrays.get("offsets", np.zeros(0)), arrays.get("rate", np.zeros(0))
    if offsets.ndim != 1 or offsets.dtype.kind not in "iu" or rate.size != 1 or not 0 < rate.item() < 10**6:
        raise OodscopeError(f"Beside `samples`, {path} needs `rate`, and `offsets` at which the clips start and end.")
    if arrays["samples"].ndim not in (1, 2) or (offsets < 0).any() or (offsets > len(arrays["samples"])).any():
        raise OodscopeError(f"In {path}, `samples` must be all clips end to end, and `offsets` positions in that.")
    return [{"array": arrays["samples"][a:b], "sampling_rate": rate.item()} for a, b in pairwise(offsets)]


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays that oodscope uses, under their usual names."""
    remedy = "Save it again with numpy.savez, with text as strings and not as objects."
    with (
        decoding(f"{path} is truncated or damaged, or is not an .npz of plain arrays", remedy),
        zipfile.ZipFile(path) as archive,
    ):
        members = _members_by_name(path, archive)
        return {name: _usable(name, np.lib.format.read_array(archive.open(each))) for name, each in members.items()}


def _usable(name: str, array: Array) -> Array:
    if array.dtype.kind not in KINDS.get(name, "biuf"):
        raise ValueError(f"the {name} cannot be of type {array.dtype}")
    if not array.nbytes and any(array.shape[:1]):  # a few bytes could then state endless rows
        raise ValueError(f"the {name} have the shape {array.shape}, and so hold nothing")
    if array.dtype.kind in "SU":
        array.astype(str).tolist()  # raises unless it is text
    return array


def _members_by_name(path: Path, archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    stored = [member.filename.removesuffix(".npy") for member in archive.infolist()]
    names = [OTHER_SPELLINGS.get(name.lower(), name.lower()) for name in stored]
    members = {name: member for name, member in zip(names, archive.infolist(), strict=True) if name in NAMES}
    kinds = sum(name in names for name in ("images", "inputs", "samples")) + bool({"embedding", "logits"} & set(names))
    if kinds != 1 or any(names.count(name) > 1 for name in members):
        raise OodscopeError(
            f"{path} holds the arrays: {listing(stored) or 'none'}. It must hold exactly one of `images`, "
            "`inputs`, `samples`, or `embedding` and/or `logits`, and may hold `labels` and `classes`."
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
            labels = classes[labels] if len(set(classes)) == len(classes) else labels
        elif not np.isin(labels.astype(str), classes).all():
            raise OodscopeError(
                f"In {path}, labels run from {labels.min()} to {labels.max()} but there are {len(classes)} "
                "classes. Labels must be positions in `classes`, counted from 0."
            )
    return labels, tuple(classes.tolist())
