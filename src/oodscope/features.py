"""`Features`: what one forward pass says about a set of inputs, and all that most detectors see."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Flag, auto
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from oodscope import storage
from oodscope.arrays import (
    Array,
    as_array,
    as_labels,
    as_tensor,
    channel_statistics,
    finite_rows,
    full_precision,
    unit_rows,
    widen,
)
from oodscope.errors import OodscopeError


class Needs(Flag):
    """The parts of a forward pass that a detector reads."""

    NOTHING = 0
    LOGITS = auto()
    EMBEDDING = auto()
    LAYERS = auto()
    HEAD = auto()
    GRADIENTS = auto()

    def __str__(self) -> str:
        return ", ".join(str(part.name).lower() for part in self)


class Head(NamedTuple):
    """The final linear layer: logits = embedding · weightᵀ + bias."""

    weight: Tensor
    bias: Tensor

    def logits(self, embedding: Tensor) -> Tensor:
        """Computed in the head's precision, on the embedding's device."""
        weight, bias = self.weight.to(embedding.device), self.bias.to(embedding.device)
        with full_precision():
            return nn.functional.linear(embedding.to(weight.dtype), weight, bias)


class Features:
    """Per-input arrays from a classifier. Each is optional, and may be a tensor or a NumPy array.

    Args:
        embedding: N×D, what enters the final linear layer.
        logits: N×K, before any softmax. Computed from `embedding` and `head` if left out.
        labels: N class numbers or names. Names are kept as numbers into `classes`.
        head: the final `nn.Linear`, or its `(weight, bias)`; the bias may be None.
        layers: statistics of inner layers by name, lowest first; the first is the style signal.
            Each is N×C, or N×C×... maps, which are reduced to each channel's mean and deviation.
        classes: the names of the class numbers in `labels`.
    """

    def __init__(
        self,
        embedding: Any = None,
        logits: Any = None,
        labels: Any = None,
        *,
        head: Any = None,
        layers: Mapping[str, Any] | Sequence[Any] | None = None,
        classes: Sequence[object] | None = None,
    ) -> None:
        self.embedding = None if embedding is None else _matrix(embedding, "embedding")
        self.logits = None if logits is None else _logits(logits)
        self.head = None if head is None else _head(head)
        named = layers.items() if isinstance(layers, Mapping) else enumerate(layers or ())
        self.layers = {str(name): _layer(values, f"layers[{name!r}]") for name, values in named}
        self.labels, self.classes = _labels(labels, classes)
        self._check_sizes()
        if self.logits is None and self.head is not None and self.embedding is not None:
            self.logits = self.head.logits(self.embedding)

    def _check_sizes(self) -> None:
        if self.embedding is None and self.logits is None and not self.layers:
            raise OodscopeError("Features need at least one of embedding, logits and layers.")
        first, *others = self._columns().values()
        if any(values.shape[0] != first.shape[0] for values in others):
            rows = {name: len(values) for name, values in self._columns().items()}
            raise OodscopeError(f"Features need one row per input in every part, but the rows are {rows}.")
        if self.head is not None:
            classes, width = self.head.weight.shape
            widths = self.widths
            if widths.get("embedding", width) != width or widths.get("logits", classes) != classes:
                raise OodscopeError(
                    f"The head's weight has shape {classes}×{width} (classes × dimensions), which does "
                    f"not fit the widths {widths}. Pass the layer that turns this embedding into logits."
                )

    def matrices(self) -> dict[str, Tensor]:
        """The numeric parts that have a row per input."""
        parts = {} if self.embedding is None else {"embedding": self.embedding}
        if self.logits is not None:
            parts["logits"] = self.logits
        return parts | storage.nest("layers", self.layers) if self.layers else parts

    @property
    def main(self) -> Tensor:
        """The embedding; failing that the logits; failing those, the lowest layer."""
        return self.embedding if self.embedding is not None else self.style if self.logits is None else self.logits

    def _columns(self) -> dict[str, Tensor]:
        return self.matrices() if self.labels is None else self.matrices() | {"labels": self.labels}

    def _with_columns(self, columns: Mapping[str, Tensor]) -> Self:
        other = object.__new__(type(self))
        other.head, other.classes = self.head, self.classes
        other.embedding, other.logits = columns.get("embedding"), columns.get("logits")
        other.labels, other.layers = columns.get("labels"), storage.unnest("layers", columns)
        return other

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """New features, with `change` applied to every per-row part."""
        return self._with_columns({name: change(values) for name, values in self._columns().items()})

    def __len__(self) -> int:
        return len(self.main)

    def __getitem__(self, rows: slice | Tensor | Array | list[int]) -> Self:
        return self.map(lambda values: values[rows])

    def __setitem__(self, rows: slice | Tensor, other: "Features") -> None:
        replacements = other._columns()
        for name, values in self._columns().items():
            values[rows] = replacements[name].to(values)

    def __repr__(self) -> str:
        parts = (f"{name}={tuple(values.shape)}" for name, values in self._columns().items())
        return f"Features({', '.join(parts)})"

    @property
    def widths(self) -> dict[str, int]:
        return {name: values.shape[1] for name, values in self.matrices().items()}

    @property
    def parts(self) -> Needs:
        """Which needs these features can meet."""
        present = {
            Needs.LOGITS: self.logits is not None,
            Needs.EMBEDDING: self.embedding is not None,
            Needs.LAYERS: bool(self.layers),
            Needs.HEAD: self.head is not None,
        }
        return Needs(sum(need.value for need, there in present.items() if there))

    @cached_property
    def unit_embedding(self) -> Tensor:
        """The embedding at unit length, computed once for all the detectors that score these rows together."""
        assert self.embedding is not None
        return unit_rows(self.embedding)

    @property
    def style(self) -> Tensor:
        """The statistics of the lowest layer."""
        return next(iter(self.layers.values()))

    @property
    def levels(self) -> dict[str, Tensor]:
        """The inner layers that follow the style signal, lowest first, and then the embedding."""
        inner = dict(list(self.layers.items())[1:])
        return inner if self.embedding is None else inner | {"embedding": self.embedding}

    def label_values(self) -> Array | None:
        """The labels as they were given: names where there are names, else numbers."""
        if self.labels is None:
            return None
        numbers = as_array(self.labels)
        distinct = self.classes is not None and len(set(self.classes)) == len(self.classes)
        return np.array(self.classes)[numbers] if distinct else numbers

    def with_labels(self, labels: Any, classes: Sequence[object] | None = None) -> Self:
        other = self._with_columns(self.matrices())
        other.labels, other.classes = _labels(labels, classes)
        return other

    def only(self, needs: Needs) -> Self:
        """These features, less the per-row parts outside `needs`; labels stay."""
        other = self._with_columns({})
        other.embedding = self.embedding if Needs.EMBEDDING in needs else None
        other.logits = self.logits if Needs.LOGITS in needs else None
        other.labels, other.layers = self.labels, dict(self.layers) if Needs.LAYERS in needs else {}
        return other

    def matching(self, widths: Mapping[str, int], user: str) -> Self:
        """The parts named in `widths`, which must be there and be that wide."""
        matrices = self.matrices()
        if any(name not in matrices or matrices[name].shape[1] != width for name, width in widths.items()):
            raise OodscopeError(
                f"The {user} was fitted on features of another shape: it needs the widths {dict(widths)}, "
                f"but these have {self.widths}. Take them from the same model, in the same way."
            )
        return self._with_columns({name: matrices[name] for name in widths})

    def to(self, device: torch.device | str | None = None, dtype: torch.dtype | None = None) -> Self:
        if all(values.device == device and values.dtype == dtype for values in self._columns().values()):
            return self
        return self.map(lambda values: values.to(device, dtype if values.is_floating_point() else None))

    def finite(self) -> Tensor:
        """Which rows are free of NaN and infinity."""
        first, *others = (finite_rows(values) for values in self.matrices().values())
        for finite in others:
            first &= finite
        return first

    def split(self, rows: int) -> Iterator[Self]:
        return (self[start : start + rows] for start in range(0, len(self), rows))

    @staticmethod
    def concatenate(batches: Sequence["Features"]) -> "Features":
        first = batches[0]
        if len(batches) == 1:
            return first
        columns = [batch._columns() for batch in batches]
        for batch in batches:
            first.require_same_parts(batch)
        joined = first._with_columns({name: torch.cat([c[name] for c in columns]) for name in columns[0]})
        if all(batch.classes == first.classes for batch in batches):
            return joined
        return joined.with_labels(np.concatenate([np.asarray(batch.label_values()) for batch in batches]))

    def require_same_parts(self, other: "Features") -> None:
        if self.widths != other.widths or (self.labels is None) != (other.labels is None):
            raise OodscopeError(
                f"{self} and {other} differ in their parts or shape. Take all features from one model, in the same way."
            )

    def save(self, path: storage.PathLike) -> None:
        """Write one safetensors file, which `Features.load` and every command read."""
        head = {} if self.head is None else storage.nest("head", self.head._asdict())
        content = {"layers": list(self.layers), "classes": self.classes}
        storage.write_tensors(path, "features", content, self._columns() | head)

    @classmethod
    def load(cls, path: storage.PathLike) -> Self:
        with storage.reading_tensors(path, "features") as (content, tensors):
            head = storage.unnest("head", tensors)
            return cls(
                *(tensors.get(name) for name in ("embedding", "logits", "labels")),
                head=Head(**head) if head else None,
                layers={name: tensors[f"layers.{name}"] for name in content["layers"]},
                classes=content["classes"],
            )


def _matrix(values: Any, what: str) -> Tensor:
    matrix = as_tensor(values, what)
    if matrix.ndim != 2 or matrix.shape[1] == 0:
        raise OodscopeError(
            f"The {what} has shape {tuple(matrix.shape)}, but must be rows × dimensions. "
            "Pool tokens or feature maps into one vector per input first."
        )
    return widen(matrix)


def two_class(values: Tensor, dim: int) -> Tensor:
    """One output z scores class 1 against class 0, as do the logits (−z/2, z/2), which favour neither."""
    return torch.cat([-values / 2, values / 2], dim) if values.shape[dim] == 1 else values


def _logits(values: Any) -> Tensor:
    return two_class(_matrix(values, "logits array"), dim=1)


def _layer(values: Any, what: str) -> Tensor:
    maps = as_tensor(values, what)
    return _matrix(channel_statistics(widen(maps)) if maps.ndim > 2 else maps, what)


def _head(head: Any) -> Head:
    if isinstance(head, nn.Linear):
        head = (head.weight, head.bias)
    if not isinstance(head, tuple | list) or len(head) != 2:
        raise OodscopeError("head must be an nn.Linear or a (weight, bias) pair; the bias may be None.")
    weight = _matrix(head[0], "head's weight")
    bias = weight.new_zeros(len(weight)) if head[1] is None else as_tensor(head[1], "bias").to(weight)
    if bias.shape != weight.shape[:1]:
        raise OodscopeError(f"The head's bias has shape {tuple(bias.shape)}; it needs {len(weight)} entries.")
    return Head(two_class(weight, dim=0), two_class(bias, dim=0))


def _labels(labels: Any, classes: Sequence[object] | None) -> tuple[Tensor | None, tuple[str, ...] | None]:
    names = None if classes is None else tuple(str(name) for name in as_labels(classes))
    if labels is None:
        return None, names
    values = as_labels(labels)
    if values.dtype.kind == "U":
        found, values = np.unique(values, return_inverse=True)
        names = names or tuple(found.tolist())
        positions = {name: position for position, name in enumerate(names)}
        values = np.array([positions.get(name, -1) for name in found.tolist()], dtype=np.int64)[values]
    if names is not None and ((values < 0) | (values >= len(names))).any():
        raise OodscopeError(
            f"Some labels are not among the {len(names)} classes. Labels must be names in `classes`, "
            "or positions in it counted from 0."
        )
    return torch.from_numpy(values), names
