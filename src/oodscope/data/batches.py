"""`Batch` and `Source`: the one form that every kind of data takes before it meets a model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from oodscope.arrays import Array
from oodscope.features import Features


@dataclass
class Batch:
    inputs: Tensor | Features
    labels: Array | None = None
    names: Array | None = None
    unreadable: dict[int, str] = field(default_factory=dict)
    """Why each of these rows could not be read; their inputs are placeholders."""

    def __len__(self) -> int:
        return len(self.inputs)


@dataclass
class Source:
    """Batches to go through once, and what is known of them beforehand."""

    batches: Iterator[Batch]
    rows: int | None = None
    labels: Array | None = None
    classes: tuple[str, ...] | None = None
    """The order of classes that the data itself states."""

    def peek(self) -> Batch | None:
        """The first batch, which stays in the stream; None if there is none."""
        first = next(self.batches, None)
        if first is not None:
            self.batches = _prepend(first, self.batches)
        return first


@dataclass(frozen=True)
class Reading:
    """How to cut data into batches, and the form to give images that come from files."""

    batch_size: int | None = None
    model_device: str | None = None
    """The kind of device that runs the model; None where there is no model."""
    channels: int | None = None
    size: tuple[int, int] | None = None

    def rows_per_batch(self, input_shape: tuple[int, ...]) -> int:
        """A CPU is fastest while activations fit its cache; a GPU, or no model, wants long batches."""
        values, rows = {"cpu": (2**20, 256), None: (2**24, 8192)}.get(self.model_device, (2**24, 1024))
        return self.batch_size or max(1, min(rows, values // max(1, math.prod(input_shape))))


def _prepend(first: Batch, rest: Iterator[Batch]) -> Iterator[Batch]:
    yield first
    del first  # or it would stay in memory for the whole stream
    yield from rest
