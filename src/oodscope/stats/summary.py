"""All that a set of detectors needs from the training data, gathered in one pass and shared."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from oodscope.arrays import full_precision, unit_rows
from oodscope.errors import OodscopeError
from oodscope.features import Features, Needs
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


Request = MomentsOf | SampleOf | LevelMoments


@dataclass
class Summary:
    rows: int
    example: Features
    """One row, which shows the parts, widths, type, device and head."""
    gaussians: dict[MomentsOf, Gaussians]
    samples: dict[SampleOf, Features]


class Summariser:
    """`update` with batches of any size, `merge` with other shards (each with its own seed), `finish`."""

    def __init__(self, requests: Iterable[Request], seed: int = 0) -> None:
        self._requests = set(requests)
        self._moments: dict[MomentsOf, ClassMoments] = {}
        self._reservoirs = {r: Reservoir(r.size, seed) for r in self._requests if isinstance(r, SampleOf)}
        self._example: Features | None = None
        self._waiting: list[Features] = []
        self._waiting_rows = 0
        self._rows = 0

    def update(self, features: Features) -> None:
        if not len(features):
            return
        self._admit(features)
        self._rows += len(features)
        for block in features.split(math.ceil(len(features) / math.ceil(len(features) / BLOCK_ROWS))):
            if len(block) >= FEWEST_ROWS and not self._waiting:
                self._absorb(block)
                continue
            self._waiting.append(block.map(torch.clone))  # the caller may reuse its buffers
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

    def finish(self) -> Summary:
        if self._example is None:
            raise OodscopeError("The training data is empty. Give at least one row.")
        self._flush()
        gaussians = {request: moments.finish() for request, moments in self._moments.items()}
        samples = {request: reservoir.finish() for request, reservoir in self._reservoirs.items()}
        return Summary(self._rows, self._example, gaussians, samples)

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
            block, self._waiting, self._waiting_rows = Features.concatenate(self._waiting), [], 0
            self._absorb(block)

    @full_precision()
    def _absorb(self, block: Features) -> None:
        for request, moments in self._moments.items():
            rows = block.levels[request.level]
            moments.update(unit_rows(rows) if request.normalised else rows, classes_of(block))
        for sample, reservoir in self._reservoirs.items():
            reservoir.update(block.only(sample.parts))


def classes_of(block: Features) -> Tensor:
    """The labels; failing those the predictions; failing those, one class for all."""
    if block.labels is not None:
        return block.labels
    if block.logits is not None:
        return block.logits.argmax(dim=1)
    return torch.zeros(len(block), dtype=torch.int64)
