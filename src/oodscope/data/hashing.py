"""Hashes of inputs, to find the same one in two places."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import Array, as_array
from oodscope.data.batches import Inputs


def row_hashes(inputs: Inputs) -> Array:
    """One int64 a row. Equal numbers hash alike whatever their type; texts, whatever their case and spacing."""
    digests = b"".join(hashlib.sha256(content).digest()[:8] for content in _contents(inputs))
    return np.frombuffer(digests, dtype="<i8").astype(np.int64)


def _contents(inputs: Inputs) -> Iterator[Any]:
    if isinstance(inputs, Tensor):
        return iter(_numbers(inputs.flatten(1)))
    if inputs.kind == "text":
        return (" ".join(text.split()).casefold().encode() for text in inputs.values)
    if inputs.kind == "encoded":
        return (b"".join(_numbers(row[name]).tobytes() for name in sorted(row)) for row in inputs.values)
    return ((each.samples if inputs.kind == "audio" else each).tobytes() for each in inputs.values)


def _numbers(values: Tensor) -> Array:
    return np.ascontiguousarray(as_array(values.to(torch.float32)))
