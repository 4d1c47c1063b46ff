"""The audit's one pass over the data, which keeps every row's features, label and name."""

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from oodscope.arrays import Array
from oodscope.data.batches import Table
from oodscope.errors import OodscopeError
from oodscope.label_noise.ensemble import levels_of
from oodscope.models.observing import Observation

MOST_RAW_VALUES = 1024


@dataclass(frozen=True)
class Gathered:
    names: Array
    labels: Array
    reasons: Array
    """Why a row is invalid; otherwise empty."""
    levels: dict[str, Tensor]
    raw: Tensor | None
    """The inputs, if these are a few numbers each: a level that no training has touched."""


def gather(observations: Iterable[Observation], keep_raw: bool) -> Gathered:
    names, labels, reasons = [], [], []
    levels: dict[str, list[Tensor]] = {}
    raw: list[Tensor] | None = [] if keep_raw else None
    for seen in observations:
        if seen.labels is None:
            raise OodscopeError("An audit needs labels. Give (inputs, labels), a label column, or a folder a class.")
        names.append(seen.names)
        labels.append(seen.labels)
        reasons.append(np.full(len(seen), "", dtype=object))
        reasons[-1][list(seen.invalid)] = list(seen.invalid.values())
        for name, values in levels_of(seen.features).items():
            levels.setdefault(name, []).append(values.to("cpu", copy=True))
        inputs = seen.inputs
        if raw is not None and isinstance(inputs, Tensor) and _is_small(inputs, raw):
            raw.append(inputs.flatten(1).to("cpu", torch.float32, copy=True))
        else:
            raw = None
    joined = {name: _joined(parts, name) for name, parts in levels.items()}
    columns = np.concatenate(names), np.concatenate(labels), np.concatenate(reasons).astype(str)
    return Gathered(*columns, joined, torch.cat(raw) if raw else None)


def in_order(data: Any) -> Any:
    """Results go by position, so a `DataLoader` that shuffles or drops rows is replaced by one that does not."""
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return data
    sampler = data.sampler if data.batch_sampler is None else getattr(data.batch_sampler, "sampler", None)
    if isinstance(sampler, SequentialSampler) and not data.drop_last:
        return data
    if not isinstance(sampler, RandomSampler | SequentialSampler):
        raise OodscopeError(
            "This DataLoader has a sampler of its own, so results could not be matched to its rows. "
            "Pass its dataset, or a Subset of that."
        )
    return DataLoader(
        data.dataset,
        getattr(data.batch_sampler, "batch_size", None),
        num_workers=data.num_workers,
        collate_fn=data.collate_fn,
        worker_init_fn=data.worker_init_fn,
    )


def can_be_reread(data: Any) -> bool:
    """In the same order: a file, a folder, or something with an index. A stream may shuffle."""
    data = data.data if isinstance(data, Table) else data.dataset if isinstance(data, DataLoader) else data
    if isinstance(data, str | os.PathLike):
        path = Path(os.path.expanduser(data))
        return path.is_file() or path.is_dir()
    return hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)


def _is_small(inputs: Tensor, earlier: list[Tensor]) -> bool:
    width = math.prod(inputs.shape[1:])
    return inputs.is_floating_point() and width <= MOST_RAW_VALUES and all(e.shape[1] == width for e in earlier[:1])


def _joined(parts: list[Tensor], name: str) -> Tensor:
    if len(widths := {part.shape[1] for part in parts}) > 1:
        raise OodscopeError(f"The {name} has the widths {sorted(widths)} in different batches. Give all one shape.")
    joined = parts[0] if len(parts) == 1 else torch.cat(parts)
    parts.clear()
    return joined
