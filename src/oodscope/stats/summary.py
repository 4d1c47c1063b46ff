"""All that a set of detectors needs from the training data, gathered in one pass and shared."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from oodscope.arrays import full_precision, unit_rows
from oodscope.errors import OodscopeError
from oodscope.features import Features, Needs
from oodscope.stats.means import Means, MeansOf
from oodscope.stats.moments import ClassMoments, Gaussians
from oodscope.stats.reservoir import Reservoir

BLOCK_ROWS = 32_768
FEWEST_ROWS = 4096  # shorter batches wait for more, so that products run at full speed


@dataclass(frozen=True)
class MomentsOf:
    """A request for the class Gaussians of the embedding, or of another of `Features.levels`."""

    normalised: bool = False
    level: str = "embedding"


@dataclass(frozen=True)
class SampleOf:
    """A request for a uniform sample of at most `size` rows."""

    size: int = 10_000
    parts: Needs = Needs.LOGITS | Needs.EMBEDDING | Needs.LAYERS


@dataclass(frozen=True)
class LevelMoments:
    """A request for the `MomentsOf` every level."""

    normalised: bool = False


Request = MomentsOf | SampleOf | LevelMoments | MeansOf


@dataclass
class Summary:
    rows: int
    example: Features
    """One row, which shows the parts, widths, type, device and head."""
    gaussians: dict[MomentsOf, Gaussians]
    samples: dict[SampleOf, Features]
    means: dict[MeansOf, Means] = field(default_factory=dict)


class Summariser:
    """`update` with batches of any size, `merge` with other shards (each with its own seed), `finish`."""

    def __init__(self, requests: Iterable[Request], seed: int = 0) -> None:
        self._requests = set(requests)
        self._moments: dict[MomentsOf, ClassMoments] = {}
        self._reservoirs = {r: Reservoir(r.size, seed) for r in self._requests if isinstance(r, SampleOf)}
        self._means = {r: Means(r) for r in self._requests if isinstance(r, MeansOf)}
        self._example: Features | None = None
        self._waiting: list[tuple[Features, Tensor | None]] = []
        self._waiting_rows = 0
        self._rows = 0

    def update(self, features: Features, hashes: Tensor | None = None) -> None:
        """With the `hashes` of all rows, the samples do not depend on the order or the shards, nor on the seed."""
        if not len(features):
            return
        self._admit(features)
        self._rows += len(features)
        step = math.ceil(len(features) / math.ceil(len(features) / BLOCK_ROWS))
        for index, block in enumerate(features.split(step)):
            own = None if hashes is None else hashes[index * step : (index + 1) * step]
            if len(block) >= FEWEST_ROWS and not self._waiting:
                self._absorb(block, own)
                continue
            self._waiting.append((block.map(torch.clone), own))  # the caller may reuse its buffers
            self._waiting_rows += len(block)
            if self._waiting_rows >= FEWEST_ROWS:
                self._flush()

    def merge(self, other: "Summariser") -> None:
        if other._example is None:
            return
        self._admit(other._example)
        other._flush()
        self._rows += other._rows
        for moments_request, moments in self._moments.items():
            moments.merge(other._moments[moments_request])
        for sample_request, reservoir in self._reservoirs.items():
            reservoir.merge(other._reservoirs[sample_request])
        for means_request, means in self._means.items():
            means.merge(other._means[means_request])

    def relabel(self, numbers: Tensor) -> None:
        """Label k becomes `numbers[k]`, for a shard without logits that met the classes in another order."""
        self._flush()
        for moments in self._moments.values():
            moments.relabel(numbers)
        for reservoir in self._reservoirs.values():
            reservoir.relabel(numbers)

    def finish(self) -> Summary:
        if self._example is None:
            raise OodscopeError("The training data is empty. Give at least one row.")
        self._flush()
        gaussians = {request: moments.finish() for request, moments in self._moments.items()}
        samples = {request: reservoir.finish() for request, reservoir in self._reservoirs.items()}
        return Summary(self._rows, self._example, gaussians, samples, self._means)

    def _admit(self, features: Features) -> None:
        if self._example is not None:
            self._example.require_same_parts(features)
            return
        self._example = features[:1].map(torch.clone)
        levels = features.levels
        every = (
            MomentsOf(r.normalised, name) for r in self._requests if isinstance(r, LevelMoments) for name in levels
        )
        for request in {*self._requests, *every}:
            if isinstance(request, MomentsOf) and (rows := levels.get(request.level)) is not None:
                self._moments[request] = ClassMoments(rows.shape[1], rows.device)

    def _flush(self) -> None:
        if self._waiting:
            hashes = [own for _, own in self._waiting if own is not None]
            block, self._waiting, self._waiting_rows = Features.concatenate([b for b, _ in self._waiting]), [], 0
            self._absorb(block, torch.cat(hashes) if hashes else None)

    @full_precision()
    def _absorb(self, block: Features, hashes: Tensor | None) -> None:
        for request, moments in self._moments.items():
            rows = block.levels[request.level]
            moments.update(unit_rows(rows) if request.normalised else rows, classes_of(block))
        for sample, reservoir in self._reservoirs.items():
            reservoir.update(block.only(sample.parts), hashes)
        for means in self._means.values():
            means.update(block)


def classes_of(block: Features) -> Tensor:
    """The labels; failing those the predictions; failing those, one class for all."""
    if block.labels is not None:
        return block.labels
    if block.logits is not None:
        return block.logits.argmax(dim=1)
    return torch.zeros(len(block), dtype=torch.int64)
