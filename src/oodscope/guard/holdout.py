"""Ordinary rows that the model never saw: collecting them, splitting them, and keeping used rows out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import Array, as_labels
from oodscope.data.hashing import row_hashes
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.guard.conformal import Promise
from oodscope.models.observing import Observation

SKETCH_ROWS = 4096
MOST_SPLIT_OFF = 10_000

Rows: TypeAlias = tuple[Features, Array | None, Array]
"""A batch of features, with its labels and hashes."""


def hashes_of(seen: Observation) -> Array:
    return row_hashes(next(iter(seen.features.matrices().values())) if seen.inputs is None else seen.inputs)


@dataclass(frozen=True, eq=False)
class Holdout:
    features: Features
    labels: Array | None
    hashes: Array
    inputs: list[Tensor]
    """In batches; kept only for a detector that runs the model again."""

    @staticmethod
    def collect(observations: Iterable[Observation], keep_inputs: bool, what: str = "holdout") -> "Holdout":
        features, labels, hashes, inputs = [], [], [], []
        for seen in observations:
            seen.require_valid(what)
            features.append(seen.features.with_labels(None).map(torch.clone))
            hashes.append(hashes_of(seen))
            labels += [] if seen.labels is None else [seen.labels]
            inputs += [seen.inputs.clone()] if keep_inputs and seen.inputs is not None else []
        if not features:
            raise OodscopeError(f"The {what} is empty. Give rows that the model was not trained on.")
        if 0 < len(labels) < len(features):
            raise OodscopeError(f"Only some batches of the {what} have labels. Label all of them, or none.")
        joined = np.concatenate(labels) if labels else None
        return Holdout(Features.concatenate(features), joined, np.concatenate(hashes), inputs)

    def __len__(self) -> int:
        return len(self.hashes)

    def where(self, keep: Array) -> "Holdout":
        if keep.all():
            return self
        starts = np.cumsum([0, *map(len, self.inputs)])
        inputs = (batch[keep[start : start + len(batch)]] for start, batch in zip(starts, self.inputs, strict=False))
        labels = None if self.labels is None else self.labels[keep]
        return Holdout(self.features[keep], labels, self.hashes[keep], [batch for batch in inputs if len(batch)])

    def split(self, groups: Any, least: int, seed: int) -> tuple["Holdout", "Holdout"]:
        """Rows to fit on and rows to hold out: at random within each class, never dividing a group or
        parting duplicates."""
        units = _units(self.hashes, groups)
        _, first_rows, sizes = np.unique(units, return_index=True, return_counts=True)
        if len(sizes) < 2:
            raise OodscopeError("The rows are all duplicates or of one group, so they cannot be split. Add others.")
        strata = np.zeros(len(sizes)) if self.labels is None else self.labels[first_rows]
        # Each class's units are shuffled and spread evenly over [0, 1], so any prefix is stratified.
        random = np.random.default_rng(seed)
        shuffled = np.lexsort((random.random(len(sizes)), strata))
        _, starts, counts = np.unique(strata[shuffled], return_index=True, return_counts=True)
        ranks = np.arange(len(sizes)) - np.repeat(starts, counts)
        places = (ranks + 1 + random.random(len(sizes)) * 1e-3) / np.repeat(counts, counts)
        order = shuffled[np.argsort(places)]
        wanted = max(least, min(len(self) // 2, MOST_SPLIT_OFF))
        taken = min(int(np.searchsorted(sizes[order].cumsum(), wanted)) + 1, len(sizes) - 1)
        held = np.isin(units, order[:taken])
        return self.where(~held), self.where(held)

    def in_batches(self, rows: int = 8192) -> Iterator[Rows]:
        for start in range(0, len(self), rows):
            part = slice(start, start + rows)
            yield self.features[part], None if self.labels is None else self.labels[part], self.hashes[part]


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


def _no_hashes() -> Array:
    return np.zeros(0, dtype=np.int64)


@dataclass
class UsedRows:
    """Hashes of the rows that shaped the detector, which must never also set its threshold."""

    training: Array = field(default_factory=_no_hashes)
    """Only the smallest hashes: a uniform sample, which is enough to recognise the training data."""
    set_aside: Array = field(default_factory=_no_hashes)
    """Holdout rows that tuned the detector or were copies of training rows."""

    def add_training(self, hashes: Array) -> None:
        if len(self.training) == SKETCH_ROWS:
            hashes = hashes[hashes < self.training[-1]]
        self.training = np.union1d(self.training, hashes)[:SKETCH_ROWS]

    def fresh(self, holdout: Holdout, promise: Promise) -> Holdout:
        """The rows not known to be used. Refuses a holdout that is mostly training rows, or ends too small."""
        hashes = holdout.hashes
        trained = np.isin(hashes, self.training)
        testable = len(hashes) if len(self.training) < SKETCH_ROWS else int((hashes <= self.training[-1]).sum())
        require_mostly_unseen(int(trained.sum()), testable)
        fresh = holdout.where(~trained & ~np.isin(hashes, self.set_aside))
        used = len(holdout) - len(fresh)
        promise.require_rows(len(fresh), f" besides {used} that also shaped the detector" if used else "")
        return fresh


def require_mostly_unseen(trained: int, rows: int) -> None:
    if trained > rows / 2:
        raise OodscopeError(
            f"The holdout is the training data, or mostly so: {trained / rows:.0%} of its rows are also "
            "training rows. Thresholds set on them would break the false-alarm rate. Give rows that the model "
            "was not trained on; if it saw none of this data, pass it as unseen= (--unseen) to have it split."
        )
