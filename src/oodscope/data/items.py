"""Inputs that are not one tensor: texts, pictures, sounds, and the rows of a dictionary batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from oodscope.arrays import Array, as_tensor
from oodscope.errors import OodscopeError

Kind = Literal["text", "image", "audio", "encoded"]
MASK = "attention_mask"
KEPT_SIDE, KEPT_SECONDS = 384, 30


class Clip(NamedTuple):
    samples: Array
    """Mono float32, nominally within [−1, 1]."""
    rate: int


@dataclass(frozen=True)
class Items:
    """A batch of strings, PIL images, `Clip`s, or (`encoded`) dictionaries of one row's tensors."""

    kind: Kind
    values: list[Any]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Items":
        return Items(self.kind, self.values[rows])

    def abridged(self) -> "Items":
        """For keeping many in memory: large pictures are shrunk, and long sounds cut short."""
        return Items(self.kind, [*map(_abridged, self.values)])


def _abridged(value: Any) -> Any:
    if isinstance(value, Image.Image) and (factor := max(value.size) // KEPT_SIDE) > 1:
        if value.mode in ("L", "RGB"):
            return value.reduce(factor)
        return value.resize((-(-value.width // factor), -(-value.height // factor)), Image.Resampling.NEAREST)
    if isinstance(value, Clip) and len(value.samples) > KEPT_SECONDS * value.rate:
        return Clip(value.samples[: KEPT_SECONDS * value.rate].copy(), value.rate)
    return value


def stand_in(kind: Kind) -> Any:
    """What takes the place of an unreadable input, so that its row stays where it is."""
    return {"text": ".", "image": Image.new("RGB", (32, 32)), "audio": Clip(np.zeros(1600, np.float32), 16_000)}[kind]


def encoded_rows(batch: Mapping[str, Any]) -> Items:
    """A dictionary batch row by row, with the padding taken off, so that no score depends on it."""
    columns = {name: values for name, values in batch.items() if not isinstance(values, str)}
    if len({len(values) for values in columns.values()}) != 1:
        raise OodscopeError(f"Every entry of a dictionary batch needs one row per input; it has {list(batch)}.")
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return Items("encoded", [encoded_row(row) for row in rows])


def encoded_row(row: Mapping[str, Any]) -> dict[str, Tensor]:
    tensors = {name: as_tensor(values, f"The entry `{name}`") for name, values in row.items()}
    mask = tensors.get(MASK)
    if mask is None or mask.ndim != 1 or mask.all() or not mask.any() or "input_features" in tensors:
        return tensors  # spectrogram models expect their padding
    kept = mask.nonzero()[:, 0]
    span = slice(int(kept[0]), int(kept[-1]) + 1)
    return {name: values[span] if values.shape[:1] == mask.shape else values for name, values in tensors.items()}


def stacked(rows: Sequence[Mapping[str, Tensor]], fill: Mapping[str, int]) -> dict[str, Tensor]:
    """Rows as one dictionary batch, padded on the right with `fill`, or else zero."""
    return {
        name: torch.stack([row[name] for row in rows])
        if len({row[name].shape for row in rows}) == 1
        else torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], True, fill.get(name, 0))
        for name in rows[0]
    }
