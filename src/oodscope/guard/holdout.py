"""Ordinary rows that the model never saw: collecting them, and keeping used rows out."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import compress, groupby

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import Array, joined_labels
from oodscope.data.batches import Inputs
from oodscope.data.hashing import row_hashes
from oodscope.data.items import Items
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.guard.conformal import Promise
from oodscope.models.observing import Observation

SKETCH_ROWS = 16_384
NEAR_COPY_ROWS = 500
ANY_HASH = 2**63 - 1


def hashes_of(seen: Observation) -> Array:
    return row_hashes(seen.features.main if seen.inputs is None else seen.inputs)


@dataclass(frozen=True, eq=False)
class Holdout:
    features: Features
    labels: Array | None
    hashes: Array
    inputs: list[Tensor]
    """In batches; kept only where the model will be run again."""
    items: list[Items] = field(default_factory=list)
    """In their place where the inputs are no tensors, one entry a row."""
    input_limit: int = ANY_HASH
    """Rows with a larger hash have no entry in `inputs` or `items`."""

    @staticmethod
    def batches(observations: Iterable[Observation], keep_inputs: bool, what: str) -> Iterator["Holdout"]:
        for seen in observations:
            seen.require_valid(what)
            raw = seen.inputs if keep_inputs else None
            inputs = [raw] if isinstance(raw, Tensor) else []
            items = [raw[row : row + 1].abridged() for row in range(len(raw))] if isinstance(raw, Items) else []
            yield Holdout(seen.features.with_labels(None), seen.labels, hashes_of(seen), inputs, items)

    def copy(self) -> "Holdout":
        """For rows that are kept: whoever gave them may reuse its buffers."""
        return replace(self, features=self.features.map(torch.clone), inputs=[*map(torch.clone, self.inputs)])

    @staticmethod
    def collect(batches: Iterable["Holdout"], most_inputs: int | None) -> list["Holdout"]:
        """Copies, of which only about `most_inputs` rows keep their raw inputs: those of the smallest hashes."""
        parts, smallest, thinned_at = list[Holdout](), SmallestHashes(most_inputs), 0
        for batch in batches:
            parts.append(batch.with_inputs_up_to(smallest.update(batch.hashes)).copy())
            if most_inputs and smallest.admitted > thinned_at + most_inputs / 2:
                parts, thinned_at = [part.with_inputs_up_to(smallest.limit) for part in parts], smallest.admitted
        return parts

    @staticmethod
    def join(batches: Iterable["Holdout"], most_inputs: int | None = None) -> "Holdout":
        return Holdout.of_parts(Holdout.collect(batches, most_inputs), most_inputs)

    @staticmethod
    def of_parts(parts: list["Holdout"], most_inputs: int | None) -> "Holdout":
        """From what `collect` gave, in one process or in several."""
        if not parts:
            raise OodscopeError("The holdout is empty. Give rows that the model was not trained on.")
        hashes, longest = np.concatenate([part.hashes for part in parts]), max(map(len, parts))
        limit = min(SmallestHashes(most_inputs).update(hashes), *(part.input_limit for part in parts))
        parts = [part.with_inputs_up_to(limit) for part in parts]
        inputs = [batch for part in parts for batch in part.inputs]
        return Holdout(
            Features.concatenate([part.features for part in parts]),
            joined_labels([part.labels for part in parts]),
            hashes,
            inputs if limit == ANY_HASH else _rebatched(inputs, longest),
            [item for part in parts for item in part.items],
            limit,
        )

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def has_inputs(self) -> Array:
        """For each row, whether its raw input was kept."""
        return (self.hashes <= self.input_limit) & bool(self.inputs or self.items)

    def raw(self) -> list[Inputs]:
        """The raw inputs of those rows, in batches that an extractor takes."""
        if not self.items:
            return [*self.inputs]
        return [Items(self.items[0].kind, [value for item in self.items for value in item.values])]

    def where(self, keep: Array) -> "Holdout":
        if keep.all():
            return self
        labels = None if self.labels is None else self.labels[keep]
        return replace(self._inputs_where(keep), features=self.features[keep], labels=labels, hashes=self.hashes[keep])

    def with_inputs_up_to(self, limit: int) -> "Holdout":
        if limit >= self.input_limit:
            return self
        return replace(self._inputs_where(self.hashes <= limit), input_limit=limit)

    def _inputs_where(self, keep: Array) -> "Holdout":
        keep = keep[self.has_inputs]
        starts = np.cumsum([0, *map(len, self.inputs)])
        inputs = (batch[keep[start : start + len(batch)]] for start, batch in zip(starts, self.inputs, strict=False))
        longest = max(map(len, self.inputs), default=1)
        return replace(self, inputs=_rebatched(inputs, longest), items=[*compress(self.items, keep)])


class SmallestHashes:
    """Follows the hash at or below which lie `count` rows of a stream; with None, all of them."""

    def __init__(self, count: int | None) -> None:
        self._count, self._hashes = count, _no_hashes()
        self.limit, self.admitted = ANY_HASH, 0

    def update(self, hashes: Array) -> int:
        if self._count:
            hashes = hashes[hashes <= self.limit]
            self.admitted += len(hashes)
            self._hashes = np.sort(np.concatenate([self._hashes, hashes]))[: self._count]
            self.limit = int(self._hashes[-1]) if self.admitted > self._count else ANY_HASH
        return self.limit


def _rebatched(batches: Iterable[Tensor], rows: int) -> list[Tensor]:
    """Neighbours of one shape are joined, as thinned batches would run slowly."""
    runs = groupby(filter(len, batches), lambda batch: batch.shape[1:])
    return [batch for _, run in runs for batch in torch.cat(list(run)).split(rows)]


class Sampler:
    """Keeps the rows of a stream that have the smallest hashes: a uniform sample, whatever their order."""

    def __init__(self, size: int) -> None:
        self._size, self._limit = size, ANY_HASH
        self._parts: list[Holdout] = []

    def update(self, rows: Holdout) -> None:
        if (keep := rows.hashes <= self._limit).any():
            self._parts.append(rows.where(keep).copy())
        if sum(map(len, self._parts)) > 1.25 * self._size:
            self._limit = self.finish().hashes.max()

    def finish(self) -> Holdout:
        rows = Holdout.join(self._parts)
        self._parts = [rows.where(rows.hashes.argsort(kind="stable").argsort() < self._size)]
        return self._parts[0]


def _no_hashes() -> Array:
    return np.zeros(0, dtype=np.int64)


@dataclass
class UsedRows:
    """Hashes of the rows that shaped the detector, which must never also set its threshold."""

    training: Array = field(default_factory=_no_hashes)
    """Only the smallest hashes: a uniform sample, which is enough to recognise the training data."""
    set_aside: Array = field(default_factory=_no_hashes)
    """Holdout rows that tuned the detector or were copies of training rows."""
    calibration: Array = field(default_factory=_no_hashes)
    """Holdout rows that set thresholds or fitted the confidence. They may do so again, but not choose a cut."""

    def add_training(self, hashes: Array) -> None:
        if len(self.training) == SKETCH_ROWS:
            hashes = hashes[hashes < self.training[-1]]
        self.training = np.union1d(self.training, hashes)[:SKETCH_ROWS]

    def add_calibration(self, hashes: Array) -> None:
        self.calibration = np.union1d(self.calibration, hashes)

    def among_training(self, hashes: Array) -> tuple[Array, int]:
        """Which rows are known to be training rows, and for how many rows that could be told."""
        testable = len(hashes) if len(self.training) < SKETCH_ROWS else int((hashes <= self.training[-1]).sum())
        return np.isin(hashes, self.training), testable

    def fresh(self, holdout: Holdout, promise: Promise) -> Holdout:
        """The rows not known to be used. Refuses a holdout that is mostly training rows, or ends too small."""
        hashes = holdout.hashes
        trained, testable = self.among_training(hashes)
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


def require_no_near_copies(holdout: Features, sample: Features, training_rows: int) -> None:
    """Features extracted twice differ by rounding, which hashes cannot see through. Such a copy lies far closer
    to a training row than to any other row of the holdout."""
    held, trained = (features.main.double() for features in (holdout, sample))
    held = held[:: math.ceil(len(held) / NEAR_COPY_ROWS)].to(trained.device)
    if held.shape[1] < 3:
        return  # in so few dimensions, rows are that close by chance
    centre = held.mean(dim=0)
    among = torch.cdist(held - centre, held - centre).fill_diagonal_(torch.inf).amin(dim=1)
    copies = int((torch.cdist(held - centre, trained - centre).amin(dim=1) < among / 100).sum())
    if copies >= 3:
        require_mostly_unseen(copies, max(copies, round(len(held) * len(trained) / training_rows)))
