"""Tensors, arrays, datasets and iterables of batches as a `Source`."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from oodscope.arrays import as_labels, as_tensor
from oodscope.data.batches import Batch, Reading, Source
from oodscope.errors import OodscopeError
from oodscope.features import Features


def from_memory(data: Any, reading: Reading) -> Source:
    if isinstance(data, TensorDataset):
        data = data.tensors[:2]
    if isinstance(data, Features):
        step = Reading(reading.batch_size).rows_per_batch((sum(data.widths.values()),))  # these skip the model
        batches = (_as_batch(part) for part in data.split(step))
        return Source(batches, len(data), data.label_values(), data.classes)
    if _is_array(data) or (isinstance(data, list) and data and _is_numbers(data[0])):
        return from_arrays(data, None, reading)
    if _is_pair(data):
        return from_arrays(data[0], data[1], reading)
    if isinstance(data, DataLoader):
        rows = len(data.dataset) if isinstance(data.dataset, Sized) else None
        return Source(_iterate(data), rows, classes=_stated_classes(data.dataset))
    if isinstance(data, Dataset) or (isinstance(data, list) and data and _is_labelled_sample(data[0])):
        rows = len(data) if isinstance(data, Sized) else None
        return Source(_collate(data, reading), rows, classes=_stated_classes(data))
    if isinstance(data, Iterable) and not isinstance(data, Mapping):
        return Source(_iterate(data))
    raise OodscopeError(
        f"Cannot read data from a {type(data).__name__}. Pass inputs, an (inputs, labels) pair, "
        "a Dataset, an iterable of batches, Features or a path."
    )


def from_arrays(inputs: Any, labels: Any, reading: Reading) -> Source:
    if not isinstance(inputs, np.ndarray):  # an array may be memory-mapped: convert it batch by batch
        inputs = as_tensor(inputs, "Inputs")
    labels = None if labels is None else as_labels(labels)
    _check_shapes(tuple(inputs.shape), labels)
    step = reading.rows_per_batch(tuple(inputs.shape[1:]))
    batches = (
        Batch(as_tensor(inputs[rows], "Inputs"), None if labels is None else labels[rows])
        for rows in (slice(start, start + step) for start in range(0, len(inputs), step))
    )
    return Source(batches, len(inputs), labels)


def _check_shapes(shape: tuple[int, ...], labels: Sized | None) -> None:
    if len(shape) < 2 and shape != (0,):
        raise OodscopeError(
            f"Inputs have shape {shape}, but the first axis must count the inputs. For a single input x, pass x[None]."
        )
    if labels is not None and len(labels) != shape[0]:
        raise OodscopeError(f"There are {shape[0]} inputs but {len(labels)} labels; give one label an input.")


def _iterate(batches: Iterable[Any]) -> Iterator[Batch]:
    return (batch for batch in map(_as_batch, batches) if len(batch))


def _as_batch(item: Any) -> Batch:
    if isinstance(item, Features):
        return Batch(item, item.label_values())
    inputs, labels = _inputs_and_labels(item)
    batch = Batch(as_tensor(inputs, "A batch's inputs"), None if labels is None else as_labels(labels))
    assert isinstance(batch.inputs, torch.Tensor)
    _check_shapes(tuple(batch.inputs.shape), batch.labels)
    return batch


def _inputs_and_labels(item: Any) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or not item:
        return item, None
    return item[0], item[1] if len(item) > 1 else None


def _collate(dataset: Any, reading: Reading) -> Iterator[Batch]:
    """Stack samples into batches, starting a new batch wherever the shape changes."""
    samples = dataset if isinstance(dataset, IterableDataset) else (dataset[i] for i in range(len(dataset)))
    inputs: list[torch.Tensor] = []
    labels: list[Any] = []

    def take() -> Batch:
        batch = _as_batch((torch.stack(inputs), None if labels[0] is None else np.array(labels)))
        inputs.clear()
        labels.clear()
        return batch

    for sample in samples:
        values, label = _inputs_and_labels(sample)
        if type(values).__module__.startswith("PIL."):
            raise OodscopeError("The dataset yields PIL images. Give it a transform such as ToTensor().")
        tensor = as_tensor(values, "A dataset's sample")
        if inputs and (tensor.shape != inputs[0].shape or len(inputs) == reading.rows_per_batch(tensor.shape)):
            yield take()
        inputs.append(tensor)
        labels.append(label.tolist() if isinstance(label, torch.Tensor) else label)
    if inputs:
        yield take()


def _stated_classes(dataset: object) -> tuple[str, ...] | None:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    return tuple(str(name) for name in classes) if isinstance(classes, list | tuple) else None


def _is_array(data: object) -> bool:
    return hasattr(data, "__array__")


def _is_numbers(row: object) -> bool:
    return isinstance(row, list) and all(isinstance(value, int | float | list) for value in row)


def _is_pair(data: object) -> bool:
    """A tuple of two is (inputs, labels); a list of two may also be two batches without labels."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    if isinstance(data, tuple):
        return _is_array(data[0]) or _is_numbers(data[0])
    return _is_array(data[0]) and (not _is_array(data[1]) or data[1].ndim == 1)


def _is_labelled_sample(item: object) -> bool:
    if not isinstance(item, tuple) or len(item) < 2:
        return False
    return isinstance(item[1], int | str) or getattr(item[1], "ndim", None) == 0
