"""Data that can be gone through again and again: in memory, a `Dataset`, or a `DataLoader`."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from oodscope import progress
from oodscope.arrays import Array, finite_rows, joined_labels
from oodscope.data.batches import Batch, Inputs, Reading, Source
from oodscope.data.hashing import row_hashes
from oodscope.data.items import Items
from oodscope.data.opening import is_dataset, open_data
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.models.observing import Arrival, first_batch

MOST_BYTES = 16 * 2**30
SCALING_VALUES = 2**23
WHOLE = 2**31  # as a batch size: all rows at once


class Portion(NamedTuple):
    """One process's part of a batch."""

    inputs: Inputs
    labels: Array
    whole: int
    """The rows of the batch over all processes."""


@dataclass
class Rows:
    """Inputs held in memory."""

    example: Inputs
    """The first few inputs."""
    labels: Array | None
    count: int
    content: Any
    reading: Reading

    def take(self, rows: Tensor) -> Inputs:
        return _pick(self.content, rows)

    def sample(self, count: int) -> Inputs:
        """Random inputs, all different if there are enough."""
        few = count > self.count / 100  # from many rows a repeat is rare, and shuffling them all is slow
        shuffled = torch.randperm(self.count) if few else torch.randint(self.count, (count,))
        return self.take(shuffled[torch.arange(count) % len(shuffled)])

    def scaling_sample(self) -> Tensor:
        """Enough of these tensors to measure the range or spread of their values."""
        assert isinstance(self.example, Tensor)
        sample = self.sample(min(self.count, max(2, SCALING_VALUES // self.example[0].numel())))
        assert isinstance(sample, Tensor)
        return sample

    def steps(self, batch_size: int) -> int:
        return max(1, min(math.ceil(self.count / batch_size), self.count // min(2, batch_size)))

    def epoch(self, batch_size: int, seed: int, rank: int, processes: int) -> Iterator[Portion]:
        """Shuffled batches of nearly equal size, so that batch normalisation never gets a lone last row."""
        assert self.labels is not None
        order = torch.randperm(self.count, generator=torch.Generator().manual_seed(seed))
        for rows in order.tensor_split(self.steps(batch_size)):
            own = rows[rank::processes]
            yield Portion(self.take(own), self.labels[own.numpy()], len(rows))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(np.asarray(self.count if self.labels is None else self.labels).tobytes())
        for inputs in self._identifying():
            digest.update(row_hashes(inputs).tobytes())
        return digest.hexdigest()

    def _identifying(self) -> Iterator[Inputs]:
        return (self.content[start : start + 4096] for start in range(0, self.count, 4096))


class DatasetRows(Rows):
    """Read anew for each batch, so that the dataset's own random transforms vary."""

    def take(self, rows: Tensor) -> Inputs:
        source = open_data(Subset(self.content, rows.tolist()), replace(self.reading, batch_size=WHOLE, labels=False))
        return join([_inputs_of(batch) for batch in source.batches])

    def _identifying(self) -> Iterator[Inputs]:
        yield self.example  # which was read under the run's seed


@dataclass
class LoaderRows(Rows):
    """In the loader's own batches and order, from its own workers."""

    batches: int

    def take(self, rows: Tensor) -> Inputs:
        """A loader has no row numbers, so these are as many of its first rows."""
        taken: list[Inputs] = []
        while sum(map(len, taken)) < len(rows):
            for batch in open_data(self.content, self.reading).batches:
                taken.append(_inputs_of(batch))
                if sum(map(len, taken)) >= len(rows):
                    break
        return join(taken)[: len(rows)]

    def steps(self, batch_size: int) -> int:
        return self.batches

    def fingerprint(self) -> str:
        """Of what does not depend on the order, which the loader's own generator may decide."""
        labels = hashlib.sha256(np.sort(np.asarray(self.labels)).tobytes()).hexdigest()
        return f"{self.batches} batches, {labels}"

    def epoch(self, batch_size: int, seed: int, rank: int, processes: int) -> Iterator[Portion]:
        sampler = self.content.sampler
        for generator in filter(None, (self.content.generator, getattr(sampler, "generator", None))):
            generator.manual_seed(seed)  # or an epoch's order would depend on the epochs run before it
        if isinstance(sampler, DistributedSampler):
            sampler.set_epoch(seed % 2**31)
        for batch in open_data(self.content, self.reading).batches:
            assert batch.labels is not None
            inputs, own = _inputs_of(batch), torch.arange(len(batch))[rank::processes]
            if isinstance(sampler, DistributedSampler):  # which has shared the rows out already
                yield Portion(inputs, batch.labels, len(batch) * processes)
            elif len(batch) >= min(max(2, processes), self.count // self.batches):  # a lone last row is dropped
                yield Portion(_pick(inputs, own), batch.labels[own.numpy()], len(batch))


def read_rows(data: Any, source: Source, reading: Reading, what: str) -> Rows:
    """Go through `source`, the opened `data`, once. Only what cannot be read again is kept."""
    example = _inputs_of(first_batch(source, what))
    if isinstance(data, TensorDataset) or (isinstance(data, tuple) and isinstance(data[0], Tensor | np.ndarray)):
        source = open_data(data, replace(reading, batch_size=WHOLE))  # as one batch, it need not be copied
    kept = not isinstance(data, DataLoader) and (isinstance(data, TensorDataset) or not is_dataset(data))
    parts, labels, count, size = [], [], 0, 0
    for batch in _valid(progress.track(source.batches, f"Reading the {what}", source.rows), what):
        labels.append(batch.labels)
        count += len(batch)
        if kept:
            parts.append(inputs := _inputs_of(batch))
            size += inputs.nbytes if isinstance(inputs, Tensor) and len(parts) > 1 else 0
        if size > MOST_BYTES:
            raise OodscopeError(
                f"The {what} takes over {MOST_BYTES // 2**30} GiB in memory. Use a smaller image size, or pass a "
                "DataLoader, which is streamed."
            )
    truth = joined_labels(labels)
    if isinstance(data, DataLoader):
        return LoaderRows(example, truth, count, data, reading, len(labels))
    return (
        Rows(example, truth, count, join(parts), reading) if kept else DatasetRows(example, truth, count, data, reading)
    )


def join(parts: Sequence[Inputs]) -> Inputs:
    """Several batches as one."""
    first = parts[0]
    forms = {part.kind if isinstance(part, Items) else tuple(part.shape[1:]) for part in parts}
    if len(forms) > 1:
        raise OodscopeError(f"Inputs that train together must be alike, but these are {forms}. Resize them to match.")
    if isinstance(first, Items):
        return Items(first.kind, [value for part in parts if isinstance(part, Items) for value in part.values])
    return first if len(parts) == 1 else torch.cat([part for part in parts if isinstance(part, Tensor)])


def _pick(inputs: Inputs, rows: Tensor) -> Inputs:
    if isinstance(inputs, Items):
        return Items(inputs.kind, [inputs.values[row] for row in rows.tolist()])
    return inputs.index_select(0, rows.to(inputs.device))


def _inputs_of(batch: Batch) -> Inputs:
    """Stored embeddings train like any rows of numbers."""
    return batch.inputs.main if isinstance(batch.inputs, Features) else batch.inputs


def _valid(batches: Iterable[Batch], what: str) -> Iterator[Batch]:
    start = 0
    for batch in batches:
        come = Arrival.of(batch, start)
        if isinstance(inputs := _inputs_of(batch), Tensor):
            come.note_invalid(finite_rows(inputs))
        come.require_valid(what)
        start += len(batch)
        yield batch
