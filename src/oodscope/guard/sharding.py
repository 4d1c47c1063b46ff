"""Dividing data among the processes of a job, and putting together what each has seen of it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from oodscope.data.batches import Reading, Source, Table
from oodscope.data.hashing import row_hashes
from oodscope.data.opening import is_dataset, open_data
from oodscope.data.sharing import Dealt
from oodscope.data.text import STANDARD_INPUT
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.models.connecting import Connection
from oodscope.models.fingerprint import weights_hash
from oodscope.models.observing import first_batch
from oodscope.processes import Team

Part = TypeVar("Part")
COMPARED_LABELS = 16
NOT_THE_SAME = (
    "The processes were given different data, or shuffle it differently. Give all the same data in the same order "
    "(for a DataLoader, its dataset), or wrap each one's own part in oodscope.Shard."
)


@dataclass(frozen=True)
class Shard:
    """Tells `fit` that `data` is this process's own part of a set, and that the job's other processes have the rest.

    Shards may differ in size, and may lack classes. Every process must then call `fit`.
    """

    data: Any


def bare(data: Any) -> Any:
    return data.data if isinstance(data, Shard) else data


def own_part(data: Any, team: Team) -> Any:
    """What this process is to open."""
    sampled_apart = isinstance(data, DataLoader) and isinstance(data.sampler, DistributedSampler)
    if team.size == 1 or isinstance(data, Shard) or sampled_apart:
        return bare(data)
    named = data.data if isinstance(data, Table) else data
    if isinstance(named, str | Path) and Path(named) == STANDARD_INPUT:
        raise OodscopeError("Several processes cannot share standard input. Give a file.")
    if not is_dataset(data) or isinstance(data, TensorDataset) or len(data) < team.size:
        return Dealt(data, team.rank, team.size)
    # A dataset decodes a row when it is asked for it. Its inputs may be random, so labels must identify it.
    spread = Subset(data, range(0, len(data), 1 + len(data) // COMPARED_LABELS))
    labels = [batch.labels for batch in open_data(spread, Reading()).batches]
    team.require_same((len(data), [each.tolist() for each in labels if each is not None]), NOT_THE_SAME)
    return Subset(data, range(len(data) * team.rank // team.size, len(data) * (team.rank + 1) // team.size))


def agreed(source: Source, team: Team, what: str) -> Source:
    """Refuses data that cannot be put together. Shards that state different classes state none."""
    if team.size == 1:
        return source
    batch = first_batch(source, what if source.turn[1] > 1 else f"{what} of process {team.rank}")
    rows = batch.inputs.main if isinstance(batch.inputs, Features) else batch.inputs
    team.require_same((source.rows, row_hashes(rows).tobytes()) if source.turn[1] > 1 else None, NOT_THE_SAME)
    numbered = batch.labels is not None and batch.labels.dtype.kind == "i"
    stated = team.gather((source.classes, numbered, source.labels))
    if len({classes for classes, _, _ in stated}) > 1:
        if any(numbered for _, numbered, _ in stated):
            raise OodscopeError("The shards number their classes differently. Name all of them with classes=.")
        source = replace(source, classes=None)
    known = [labels for _, _, labels in stated if labels is not None]
    return replace(source, labels=np.unique(np.concatenate(known)) if known else None)


def agreed_connection(met: Connection, settings: object, team: Team) -> Connection:
    """Refuses processes that have different models, or `settings` that print differently."""
    if team.size == 1:
        return met
    extractor = met.extractor
    model = extractor and (weights_hash(extractor.model), extractor.anatomy)
    team.require_same(model, "The processes have different models. Load the same weights in each.")
    team.require_same(repr(settings), "The processes were given different options. Give each the same.")
    team.require_same(met.reading.size, "The shards' images differ in size. Choose one with image_size=.")
    return replace(met, source=agreed(met.source, team, "training data"), probe=team.broadcast(met.probe))


def in_order(own: Iterable[Part], source: Source, team: Team) -> list[Part]:
    """From each process's results, one a batch, those of the whole data: shards follow each other by rank."""
    every = team.gather(list(own))
    if source.turn[1] == 1:
        return list(chain(*every))
    return [part for turn in zip_longest(*every) for part in turn if part is not None]


def pool_inputs_seen(met: Connection, team: Team) -> None:
    """Let the extractor know the shapes and the range of every process's inputs."""
    if (extractor := met.extractor) is not None:
        seen = team.gather((extractor.shapes_seen, extractor.range_seen))
        extractor.shapes_seen = {shape for shapes, _ in seen for shape in shapes}
        ends = [end for _, pair in seen for end in pair or ()]
        extractor.range_seen = (min(ends), max(ends)) if ends else None
