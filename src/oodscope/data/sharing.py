"""Dealing the batches of one stream out among processes, each of which decodes only its own."""

from collections.abc import Iterator
from contextvars import ContextVar
from itertools import count
from typing import NamedTuple

import torch

from oodscope import progress
from oodscope.data.batches import Batch, Source

_passing: ContextVar[bool] = ContextVar("passing_over", default=False)


class Dealt(NamedTuple):
    """Data of which this process takes batch number `rank` of every `size`."""

    data: object
    rank: int
    size: int


def own_batches(source: Source, title: str) -> Iterator[tuple[int, Batch]]:
    """This process's batches, each after the position of its first row in the whole data."""
    (rank, size), start = source.turn, 0
    batches = progress.track(source.batches, title, source.rows)
    for index in count():
        token = _passing.set(index % size != rank)
        try:
            batch = next(batches, None)
        finally:
            _passing.reset(token)
        if batch is None:
            return
        if index % size == rank:
            yield start, batch
        start += len(batch)


def passed_over(rows: int) -> Batch | None:
    """For readers whose decoding is slow: a stand-in, if the batch that is being asked for is another process's."""
    return Batch(torch.empty(rows, 0)) if _passing.get() else None
