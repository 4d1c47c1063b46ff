"""Tensors, arrays, lists, datasets and iterables of batches as a `Source`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from oodscope.arrays import Array, as_labels, as_tensor
from oodscope.data.batches import Batch, Reading, Source, chunks
from oodscope.data.items import Items, Kind, encoded_row, encoded_rows
from oodscope.data.media import Entry, batch_of, media_batches, medium_of
from oodscope.data.text import text_batches
from oodscope.errors import OodscopeError
from oodscope.features import Features

LABEL_KEYS = ("labels", "label")


def from_memory(data: Any, reading: Reading) -> Source:
    if isinstance(data, TensorDataset):
        data = data.tensors[:2]
    if isinstance(data, Features):
        step = Reading(reading.batch_size).rows_per_batch((sum(data.widths.values()),))  # these skip the model
        parts = (Batch(part, part.label_values() if reading.labels else None) for part in data.split(step))
        return Source(parts, len(data), data.label_values() if reading.labels else None, data.classes)
    if _is_pair(data):
        return _from_collection(data[0], data[1] if reading.labels else None, reading)
    if _is_collection(data):
        return _from_collection(data, None, reading)
    dataset = data.dataset if isinstance(data, DataLoader) else data
    if is_indexed(data):
        batches = _from_samples((data[index] for index in range(len(data))), reading)
    elif isinstance(data, Iterable):
        batches = _from_stream(data, reading)
    else:
        raise OodscopeError(
            f"Cannot read data from a {type(data).__name__}. Pass inputs, an (inputs, labels) pair, "
            "a Dataset, an iterable of batches, Features or a path."
        )
    rows = len(dataset) if isinstance(dataset, Dataset) and isinstance(dataset, Sized) else None
    classes = _stated_classes(dataset)
    if classes is not None and len(set(classes)) == len(classes) and set(classes) <= set(reading.classes):
        batches = (_named(batch, classes) for batch in batches)  # it may number them otherwise, or lack some
    return Source(batches, rows, classes=classes)


def is_indexed(data: object) -> bool:
    """Like a map-style `Dataset`, whether or not it derives from one."""
    others = isinstance(data, Sequence | Features | IterableDataset) or _is_collection(data)
    return hasattr(data, "__getitem__") and isinstance(data, Sized) and not others


def from_arrays(inputs: Any, labels: Array | None, reading: Reading) -> Source:
    if not isinstance(inputs, np.ndarray):  # an array may be memory-mapped: convert it batch by batch
        inputs = as_tensor(inputs, "Inputs")
    _check_sizes(tuple(inputs.shape), labels)
    step = reading.rows_per_batch(tuple(inputs.shape[1:]))
    batches = (
        Batch(as_tensor(inputs[rows], "Inputs"), None if labels is None else labels[rows])
        for rows in (slice(start, start + step) for start in range(0, len(inputs), step))
    )
    return Source(batches, len(inputs), labels)


def _from_collection(inputs: Any, given_labels: Any, reading: Reading) -> Source:
    """All the inputs in one array, list or dictionary batch."""
    if isinstance(inputs, Mapping) and _kind_of(inputs) == "encoded":
        inputs, own_labels = _without_labels(inputs)
        given_labels = own_labels if given_labels is None and reading.labels else given_labels
        inputs = encoded_rows(inputs).values
    elif _kind_of(inputs) is not None:
        inputs = [inputs]
    labels = None if given_labels is None else as_labels(given_labels)
    if _kind_of(_first(inputs)) is None:
        return from_arrays(inputs, labels, reading)
    _check_sizes((len(inputs), 1), labels)
    samples = ((each, None if labels is None else labels[row]) for row, each in enumerate(inputs))
    return Source(_from_samples(samples, reading), len(inputs), labels)


def _from_stream(stream: Iterable[Any], reading: Reading) -> Iterator[Batch]:
    """Of batches; or of single samples, which show in a lone label or in being a text, picture or sound."""
    remaining = iter(stream)
    first = list(islice(remaining, 1))
    inputs, label = _inputs_and_label(first[0]) if first else (None, None)
    if _kind_of(inputs) not in (None, "encoded") or (label is not None and not np.shape(label)):
        yield from _from_samples(chain(first, remaining), reading)
        return
    whole = replace(reading, batch_size=reading.batch_size or 2**31)  # the user's batches stay as they are
    for item in chain(first, remaining):
        inputs, label = (item, None) if _is_collection(item) else _inputs_and_label(item)
        if isinstance(inputs, Features):
            yield from from_memory(inputs, reading).batches
        else:
            yield from _from_collection(inputs, label if reading.labels else None, whole).batches


def _from_samples(samples: Iterable[Any], reading: Reading) -> Iterator[Batch]:
    """A new batch starts wherever the kind or the shape changes."""
    remaining = iter(samples)
    first = list(islice(remaining, 1))
    content = _inputs_and_label(first[0])[0] if first else None
    paths = isinstance(content, str) and reading.kind != "text" and medium_of(content) is not None
    entries = (_entry(sample, reading, isinstance(content, str), paths) for sample in chain(first, remaining))
    for form, alike in groupby(entries, lambda entry: _kind_of(entry.content) or tuple(entry.content.shape)):
        if form == "text":
            yield from text_batches(alike, reading)
        elif form in ("image", "audio"):
            yield from media_batches(form, alike, reading)
        elif form == "encoded":
            for chunk in chunks(alike, reading.items_per_batch(form)):
                yield batch_of(Items(form, [encoded_row(entry.content) for entry in chunk]), chunk, {})
        else:
            for chunk in chunks(alike, reading.rows_per_batch(form)):
                _check_sizes((len(chunk), *form), None)
                yield batch_of(torch.stack([entry.content for entry in chunk]), chunk, {})


def _entry(sample: Any, reading: Reading, strings: bool, paths: bool) -> Entry:
    """`strings` says that the samples are strings, and `paths` that these name files."""
    content, label = _inputs_and_label(sample)
    if strings and not isinstance(content, str) and (content is None or type(content).__name__ in ("float", "NAType")):
        content = ""  # a missing value, which keeps its row
    if isinstance(content, os.PathLike) or (paths and isinstance(content, str)):
        content = Path(content)
    if _kind_of(content) is None:
        content = as_tensor(content, "A sample")
    label = (
        as_labels([label.tolist() if hasattr(label, "tolist") else label])[0]
        if label is not None and reading.labels
        else None
    )
    return Entry(content, label, str(content) if isinstance(content, Path) else None)


def _inputs_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and _kind_of(item) == "encoded":
        return _without_labels(item)
    if not isinstance(item, tuple | list) or not item or (isinstance(item, list) and _is_collection(item)):
        return item, None
    inputs, own_label = _inputs_and_label(item[0]) if isinstance(item[0], Mapping) else (item[0], None)
    return inputs, item[1] if len(item) > 1 and item[1] is not None else own_label


def _without_labels(batch: Mapping[str, Any]) -> tuple[Any, Any]:
    inputs = {name: values for name, values in batch.items() if name not in LABEL_KEYS}
    return inputs, next((batch[name] for name in LABEL_KEYS if name in batch), None)


def _kind_of(single: object) -> Kind | None:
    """Of one input; None for numbers."""
    if isinstance(single, os.PathLike):
        return medium_of(single) or "image"
    if isinstance(single, Mapping):
        return "audio" if "sampling_rate" in single else "encoded"
    return "text" if isinstance(single, str) else "image" if isinstance(single, Image.Image) else None


def _first(collection: Any) -> Any:
    if isinstance(collection, torch.Tensor) and collection.ndim:
        collection = collection[:1]  # iterating a tensor makes a view of every row at once
    return next(iter(collection), None) if isinstance(collection, Sized) and np.iterable(collection) else None


def _is_collection(data: object) -> bool:
    """Whether this is inputs alone, all at once."""
    if hasattr(data, "__array__") or isinstance(data, Mapping | Image.Image):
        return True
    if not isinstance(data, list | tuple) or not data:
        return False
    nested_numbers = isinstance(data[0], list) and all(isinstance(value, int | float | list) for value in data[0])
    return nested_numbers or _kind_of(data[0]) not in (None, "encoded")


def _is_pair(data: object) -> bool:
    """Two things of which the second is a column of labels, and not a second batch of inputs."""
    if not isinstance(data, tuple | list) or len(data) != 2 or isinstance(data[0], str | Image.Image):
        return False
    inputs, labels = data
    if hasattr(labels, "__array__") and hasattr(inputs, "__array__"):
        own, other = np.shape(labels), np.shape(inputs)
        return len(own) != len(other) or len(own) == 1 or (len(own) == 2 and own[0] == other[0] and own != other)
    if isinstance(inputs, Mapping):
        return not isinstance(labels, Mapping)
    if isinstance(inputs, list) and inputs and hasattr(inputs[0], "__array__") and isinstance(data, tuple):
        return not isinstance(_first(labels), torch.Tensor) or not np.shape(_first(labels))
    return _is_collection(inputs) and (isinstance(data, tuple) or not isinstance(inputs, list | tuple))


def _check_sizes(shape: tuple[int, ...], labels: Sized | None) -> None:
    if len(shape) < 2 and shape != (0,):
        raise OodscopeError(
            f"Inputs have shape {shape}, but the first axis must count the inputs. For a single input x, pass x[None]."
        )
    if labels is not None and len(labels) != shape[0]:
        raise OodscopeError(f"There are {shape[0]} inputs but {len(labels)} labels; give one label an input.")


def _named(batch: Batch, classes: tuple[str, ...]) -> Batch:
    labels = batch.labels
    if labels is not None and labels.dtype.kind == "i" and ((labels >= 0) & (labels < len(classes))).all():
        batch.labels = np.array(classes)[labels]
    return batch


def _stated_classes(dataset: object) -> tuple[str, ...] | None:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    return tuple(str(name) for name in classes) if isinstance(classes, list | tuple) else None
