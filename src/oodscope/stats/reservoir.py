"""A uniform sample of bounded size from a stream."""

import numpy as np
import torch
from torch import Tensor

from oodscope.features import Features

MOST_COPIES = 3  # of one key; further ones draw their own, or a much repeated row would be all in or all out


class Reservoir:
    """Each row has a random key and the smallest keys stay, so two reservoirs merge into a uniform sample.

    Keys made from the rows' hashes give one sample, in one order, however the rows are ordered or divided.
    Without those, reservoirs that will be merged need different seeds.
    """

    def __init__(self, size: int, seed: int = 0) -> None:
        self.size = size
        self._random = np.random.default_rng(seed)
        self._keys = torch.zeros(0, dtype=torch.float64)
        self._parts: list[Features] = []
        self._hashed = False

    def update(self, features: Features, hashes: Tensor | None = None) -> None:
        self._hashed = hashes is not None
        self._offer(features, self._drawn(len(features)) if hashes is None else hashes.double() / 2.0**64 + 0.5)

    def merge(self, other: "Reservoir") -> None:
        if other._parts:
            self._hashed = other._hashed
            self._offer(other._joined(), other._keys)

    def relabel(self, numbers: Tensor) -> None:
        """Label k becomes `numbers[k]`."""
        if self._parts and (labels := self._joined().labels) is not None:
            labels.copy_(numbers.to(labels.device)[labels])

    def finish(self) -> Features:
        if self._hashed:
            self._keys, order = self._keys.sort(stable=True)
            self._parts = [self._joined()[order]]
        return self._joined()

    def _joined(self) -> Features:
        self._parts = [Features.concatenate(self._parts)]
        return self._parts[0]

    def _drawn(self, count: int) -> Tensor:
        return torch.from_numpy(self._random.random(count))

    def _offer(self, features: Features, keys: Tensor) -> None:
        room = self.size - len(self._keys)
        if room > 0:
            self._parts.append(features[:room].map(torch.clone))
            self._keys = torch.cat([self._keys, keys[:room]])
            features, keys = features[room:], keys[room:]
        if not len(keys):
            return
        pool = torch.cat([self._keys, keys])
        ascending, order = pool.sort(stable=True)
        surplus = order[MOST_COPIES:][ascending[MOST_COPIES:] == ascending[:-MOST_COPIES]]
        if len(surplus):
            pool[surplus] = self._drawn(len(surplus))
            order = pool.argsort(stable=True)
        kept = torch.zeros(len(pool), dtype=torch.bool).index_fill_(0, order[: self.size], True)
        leaving, entering = (~kept[: self.size]).nonzero()[:, 0], kept[self.size :].nonzero()[:, 0]
        self._joined()[leaving] = features[entering]
        pool[leaving] = pool[self.size + entering]
        self._keys = pool[: self.size]
