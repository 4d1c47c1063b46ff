"""Splitting data that the model never saw into rows to fit on and a holdout, in constant memory."""

import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from oodscope.arrays import Array, as_labels, joined_labels
from oodscope.data.batches import Reading, Source
from oodscope.data.opening import open_data
from oodscope.errors import OodscopeError
from oodscope.guard.conformal import Promise
from oodscope.guard.holdout import ANY_HASH, Holdout, SmallestHashes
from oodscope.guard.sharding import in_order
from oodscope.models.opening import adapter_for
from oodscope.processes import Team

MOST_HELD_OUT = 10_000
SPOOLED_BYTES = 2**27  # beyond this, features wait on disk until the split is known
SPARE_INPUTS = 8  # up to so many times the raw inputs that are wanted, all are kept, and the split is left to chance


class Spool:
    """The features of a stream, to be read again once each row's side is known.

    It holds this process's batches of the `source`, and knows the labels and hashes of every process's rows.
    """

    def __init__(self, batches: Iterable[Holdout], most_inputs: int | None, source: Source, team: Team) -> None:
        """Of a long stream, only the `most_inputs` rows of the smallest hashes keep their raw inputs."""
        self._file = tempfile.SpooledTemporaryFile(SPOOLED_BYTES)  # noqa: SIM115, closed by `close`
        short = SPARE_INPUTS * (most_inputs or math.inf)
        notes, rows, smallest = [], 0, SmallestHashes(most_inputs)
        for batch in batches:
            limit, rows = smallest.update(batch.hashes), rows + len(batch)
            pickle.dump(batch.with_inputs_up_to(limit) if rows > short else batch, self._file, pickle.HIGHEST_PROTOCOL)
            notes.append((team.rank, batch.labels, batch.hashes, batch.features.logits is not None))
        ranks, labels, hashes, logits = zip(*in_order(notes, source, team), strict=True)
        self.labels, self.hashes, self.has_logits = joined_labels([*labels]), np.concatenate(hashes), all(logits)
        self.input_limit = SmallestHashes(most_inputs).update(self.hashes) if len(self.hashes) > short else ANY_HASH
        self._own = np.repeat(np.equal(ranks, team.rank), [*map(len, hashes)])

    def rows(self, keep: Array) -> Iterator[Holdout]:
        """What `keep`, which is over all rows, leaves of each of this process's batches."""
        self._file.seek(0)
        keep, start = keep[self._own], 0
        while start < len(keep):
            batch: Holdout = pickle.load(self._file)  # written just above, to a file that has no name
            kept, start = keep[start : start + len(batch)], start + len(batch)
            yield batch.where(kept).with_inputs_up_to(self.input_limit)

    def close(self) -> None:
        self._file.close()


def never_trained_on(data: Path, model: Any, new_head: bool, device: str | None) -> Any:
    """The model, opened if it was a name. Refuses if it is, or the data comes from, a classifier that may have
    been trained on the data, which must then not be split without being asked."""
    if isinstance(model, str):
        model = adapter_for(model, None, device)
        safe = new_head or model.is_encoder
    elif model is None and data.suffix.lower() in (".npz", ".safetensors"):
        first = open_data(data, Reading()).peek()
        safe = first is None or getattr(first.inputs, "logits", None) is None
    else:
        safe = model is None
    if not safe:
        raise OodscopeError(
            "Give either --holdout, with data that the model was not trained on, or --unseen if it saw none of "
            "DATA. Thresholds set on training data break the false-alarm rate."
        )
    return model


def held_out(
    labels: Array | None, hashes: Array, groups: Any, promise: Promise, share: float, seed: int, first: int = ANY_HASH
) -> Array:
    """Which rows to hold out: at random within each class, never dividing a group or parting duplicates.
    Rows with a hash up to `first` are taken before the others."""
    if len(hashes) < 2 * promise.rows_needed:
        raise OodscopeError(
            f"The data is too small to split: it has {len(hashes)} rows, but {promise} needs at least "
            f"{2 * promise.rows_needed}, half of them ({promise.rows_needed}) for the holdout. "
            "Give more rows, or allow a higher rate."
        )
    units = _units(hashes, groups)
    _, first_rows, sizes = np.unique(units, return_index=True, return_counts=True)
    if len(sizes) < 2:
        raise OodscopeError("The rows are all duplicates or of one group, so they cannot be split. Add others.")
    strata = np.zeros(len(sizes)) if labels is None else labels[first_rows]
    # Each class's units are shuffled and spread evenly over [0, 1], so any prefix is stratified.
    random = np.random.default_rng(seed)
    later = np.bincount(units, hashes <= first) == 0
    shuffled = np.lexsort((random.random(len(sizes)), later, strata))
    _, starts, counts = np.unique(strata[shuffled], return_index=True, return_counts=True)
    ranks = np.arange(len(sizes)) - np.repeat(starts, counts)
    order = shuffled[np.argsort((ranks + 1 + random.random(len(sizes)) * 1e-3) / np.repeat(counts, counts))]
    wanted = max(promise.rows_needed, min(int(share * len(hashes)), MOST_HELD_OUT))
    taken = min(int(np.searchsorted(sizes[order].cumsum(), wanted)) + 1, len(sizes) - 1)
    return np.isin(units, order[:taken])


def _units(hashes: Array, groups: Any) -> Array:
    """A number from 0 for each row, shared by rows that a group or a duplicate links."""
    duplicates = np.unique(hashes, return_inverse=True)[1]
    if groups is None:
        return duplicates
    from scipy.sparse import coo_array, csgraph  # slow to import, and rarely needed

    numbers = np.unique(as_labels(groups), return_inverse=True)[1]
    if len(numbers) != len(hashes):
        raise OodscopeError(f"There are {len(hashes)} rows but {len(numbers)} groups entries; give one a row.")
    links = coo_array((np.ones(len(hashes)), (duplicates, len(hashes) + numbers)), shape=(2 * len(hashes),) * 2)
    return np.unique(csgraph.connected_components(links, directed=False)[1][duplicates], return_inverse=True)[1]
