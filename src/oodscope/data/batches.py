"""`Batch` and `Source`: the one form that every kind of data takes before it meets a model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, TypeAlias, TypeVar

from torch import Tensor

from oodscope.arrays import Array
from oodscope.data.items import Items, Kind
from oodscope.features import Features

Inputs: TypeAlias = Tensor | Items
Holding: TypeAlias = Literal["text", "image", "audio", "vectors", "numbers"]
Element = TypeVar("Element")


@dataclass
class Batch:
    inputs: Inputs | Features
    labels: Array | None = None
    names: Array | None = None
    unreadable: dict[int, str] = field(default_factory=dict)
    """Why each of these rows could not be read; their inputs are stand-ins."""

    def __len__(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True)
class Columns:
    """Which columns of a table were read."""

    inputs: Sequence[str]
    label: str | None
    holding: Holding
    ignored: Sequence[str] = ()
    decimal: str | None = None
    """The decimal mark, and the sheet: defaults for later files that leave them unclear."""
    sheet: str | None = None


@dataclass(frozen=True)
class Table:
    """Data with instructions for reading it as a table; needed only where that is ambiguous.

    Args:
        data: a path, a pandas `DataFrame` or a Hugging Face `Dataset`.
        inputs: the column of texts, file paths or embeddings, or the columns of numbers.
        label: the column of class labels; False to read no labels, also from a folder.
        encoding: of a text file, such as "cp1252".
        decimal: the decimal mark, "." or ",".
        sheet: of a workbook, by name.
    """

    data: object
    inputs: str | Sequence[str] | None = None
    label: str | Literal[False] | None = None
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None


@dataclass
class Source:
    """Batches to go through once, and what is known of them beforehand."""

    batches: Iterator[Batch]
    rows: int | None = None
    labels: Array | None = None
    classes: tuple[str, ...] | None = None
    """The order of classes that the data itself states."""
    columns: Columns | None = None
    turn: tuple[int, int] = (0, 1)
    """This process takes batch number `turn[0]` of every `turn[1]`."""

    def peek(self) -> Batch | None:
        """The first batch, which stays in the stream; None if there is none."""
        first = next(self.batches, None)
        if first is not None:
            self.batches = _prepend(first, self.batches)
        return first


@dataclass(frozen=True)
class Reading:
    """What the model or guard that will get the data wants of it."""

    batch_size: int | None = None
    model_device: str | None = None
    """The kind of device that runs the model; None where there is no model."""
    kind: Kind | Literal["tensor"] | None = None
    """What the model takes. For all but tensors, files become `Items` for its own preprocessing."""
    channels: int | None = None
    size: tuple[int, int] | None = None
    unit_range: bool = True
    """Whether pixels in [0, 1] are what the model's tensors were."""
    labels: bool = True
    classes: Sequence[str] = ()
    columns: Columns | None = None
    """Those that the guard was fitted on."""

    def rows_per_batch(self, input_shape: tuple[int, ...]) -> int:
        """A CPU is fastest while activations fit its cache; a GPU, or no model, wants long batches."""
        values, rows = {"cpu": (2**20, 256), None: (2**24, 8192)}.get(self.model_device, (2**24, 1024))
        return self.batch_size or max(1, min(rows, values // max(1, math.prod(input_shape))))

    def items_per_batch(self, kind: Kind) -> int:
        """Long for texts, which are then sorted by length; short for pictures, which can be large."""
        return self.batch_size or {"text": 2048, "encoded": 256, "audio": 64, "image": 32}[kind]


def chunks(elements: Iterable[Element], size: int) -> Iterator[list[Element]]:
    remaining = iter(elements)
    while chunk := list(islice(remaining, size)):
        yield chunk


def _prepend(first: Batch, rest: Iterator[Batch]) -> Iterator[Batch]:
    yield first
    del first  # or it would stay in memory for the whole stream
    yield from rest
