"""Small copies of single inputs, to show on a page."""

from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
from torch import Tensor

from oodscope.arrays import Array, as_array
from oodscope.models.observing import Arrival

PIXELS, POINTS, CHARACTERS = 128, 400, 400


@dataclass(frozen=True)
class Preview:
    name: str
    values: Array | None = None
    text: str | None = None

    @property
    def short_name(self) -> str:
        return PurePath(self.name).name


def preview(seen: Arrival, row: int) -> Preview:
    inputs, name = seen.inputs, seen.names[row]
    name = name if isinstance(name, str) else f"row {name}"
    if isinstance(inputs, Tensor):
        steps = [slice(None, None, max(1, length // (2 * PIXELS))) for length in inputs.shape[1:]]
        return Preview(name, as_array(inputs[row][tuple(steps)]).copy())
    if inputs is None or inputs.kind == "encoded" or row in seen.invalid:
        return Preview(name)
    item = inputs.values[row]
    if inputs.kind == "text":
        return Preview(f"row {seen.start + row}", text=item if len(item) <= CHARACTERS else f"{item[:CHARACTERS]}…")
    if inputs.kind == "audio":
        return Preview(name, item.samples[:: max(1, len(item.samples) // POINTS)].copy())
    small = item.reduce(max(1, max(item.size) // PIXELS))
    return Preview(name, np.asarray(small, dtype=np.float16).transpose(2, 0, 1) / 255)
