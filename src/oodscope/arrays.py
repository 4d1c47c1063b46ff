"""Small operations on tensors and arrays that every layer needs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from oodscope.errors import OodscopeError

Array: TypeAlias = NDArray[Any]


def as_tensor(values: Any, what: str) -> Tensor:
    """Numbers as a tensor, sharing their memory where torch can."""
    if isinstance(values, Tensor):
        return values.detach()
    try:
        array = np.asarray(values)
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise OodscopeError(
            f"{what} must be a tensor or a rectangular array of numbers, not this {type(values).__name__}."
        ) from error


def as_array(values: Any) -> Array:
    """A tensor from any device, or any array-like, as a NumPy array."""
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    return np.asarray(values)


def as_labels(values: Any) -> Array:
    """One class label a row, as int64 numbers or as strings."""
    labels = as_array(values)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise OodscopeError(
            f"Labels have shape {labels.shape}; give one class number or name a row "
            "(for one-hot labels, take the argmax)."
        )
    if labels.dtype == object:
        if any(label is None or label != label for label in labels):
            raise OodscopeError("Some labels are missing (None or NaN). Label those rows or drop them.")
        labels = np.array(labels.tolist())
    if labels.dtype.kind not in "biuf":
        return labels.astype(str)
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == labels.round())).all():
        raise OodscopeError("Some labels are fractions, NaN or infinite. Give class numbers or names.")
    return labels.astype(np.int64)


def joined_labels(batches: Sequence[Array | None]) -> Array | None:
    """Those of several batches; None if these have none."""
    labelled = [labels for labels in batches if labels is not None]
    if 0 < len(labelled) < len(batches):
        raise OodscopeError("Only some batches of the data have labels. Label all of them, or none.")
    return np.concatenate(labelled) if labelled else None


def widen(values: Tensor) -> Tensor:
    """At least float32: sums of squares overflow in half precision."""
    return values if values.dtype == torch.float64 else values.float()


def finite_rows(values: Tensor) -> Tensor:
    """Which rows are free of NaN and infinity, on the CPU."""
    rows = values.flatten(1)
    if math.isfinite(rows.sum()):  # much faster than testing each entry, though it may also overflow
        return torch.ones(len(rows), dtype=torch.bool)
    return rows.isfinite().all(dim=1).cpu()


def unit_rows(rows: Tensor) -> Tensor:
    """Each row divided by its length; a row of zeros stays zero."""
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return rows / lengths.clamp_min(torch.finfo(rows.dtype).tiny)


def channel_statistics(maps: Tensor) -> Tensor:
    """N×C×... maps as N×2C: each channel's mean, then its deviation. A 1×1 map gives the means alone."""
    values = maps.reshape(*maps.shape[:2], -1)
    wide = torch.promote_types(values.dtype, torch.float32)
    if values.shape[2] == 1:
        return values[:, :, 0].to(wide, copy=True)
    # Two plain reductions take a tenth of the time of `torch.var_mean` on a CPU.
    mean = values.mean(dim=2, dtype=wide)
    mean_square = torch.linalg.vector_norm(values, dim=2, dtype=wide).square() / values.shape[2]
    return torch.cat([mean, ((mean_square - mean.square()).clamp_min(0) + 1e-6).sqrt()], dim=1)


def exp_(values: Tensor) -> Tensor:
    """In place, with a floor of exp(−80), since underflow is slow. On AMD's CPUs `exp2` is twice as fast as `exp`."""
    values.clamp_min_(-80)
    if torch.compiler.is_compiling() or not values.is_cpu or values.numel() < 4096:
        return values.exp_()
    return values.mul_(math.log2(math.e)).exp2_()


@contextmanager
def full_precision() -> Iterator[None]:
    """Shield statistics and scores from a caller's autocast, which is meant for the model."""
    if not (torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")):
        yield
        return
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield
