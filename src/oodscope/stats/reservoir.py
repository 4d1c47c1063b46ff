"""A uniform sample of bounded size from a stream."""

import numpy as np
import torch
from torch import Tensor

from oodscope.features import Features


class Reservoir:
    """Each row draws a random key and the smallest keys stay, so two reservoirs merge into a uniform sample.

    Reservoirs that will be merged need different seeds.
    """

    def __init__(self, size: int, seed: int = 0) -> None:
        self.size = size
        self._random = np.random.default_rng(seed)
        self._keys = torch.zeros(0, dtype=torch.float64)
        self._parts: list[Features] = []

    def update(self, features: Features) -> None:
        self._offer(features, torch.from_numpy(self._random.random(len(features))))

    def merge(self, other: "Reservoir") -> None:
        if other._parts:
            self._offer(other.finish(), other._keys)

    def finish(self) -> Features:
        self._parts = [Features.concatenate(self._parts)]
        return self._parts[0]

    def _offer(self, features: Features, keys: Tensor) -> None:
        room = self.size - len(self._keys)
        if room > 0:
            self._parts.append(features[:room].map(torch.clone))
            self._keys = torch.cat([self._keys, keys[:room]])
            features, keys = features[room:], keys[room:]
        if len(keys):
            cut = torch.cat([self._keys, keys]).kthvalue(self.size).values
            leaving, entering = (self._keys > cut).nonzero()[:, 0], (keys <= cut).nonzero()[:, 0]
            entering = entering[: len(leaving)]  # equal keys, from equal seeds, must not overfill it
            self.finish()[leaving] = features[entering]
            self._keys[leaving] = keys[entering]
