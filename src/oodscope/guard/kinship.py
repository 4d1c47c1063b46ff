"""Which holdout rows must be set aside together: those akin to a row that `auto` learnt from would score lower than
fresh ones, and thresholds set on them would break the false-alarm rate. Each row gets a key, shared with its kin."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch

from oodscope.arrays import Array, as_array, as_labels, full_precision
from oodscope.detectors.auto import Auto
from oodscope.features import Features

NEAR = 0.5  # of a row's distance from the training data
COMMON = 0.25  # a share of rows with near copies that chance does not give, unless the dimensions are few
CHUNK_ROWS = 4096


class Groups(NamedTuple):
    """Those that the user named."""

    hashes: Array
    """Of all rows, in order."""
    keys: Array

    @classmethod
    def of(cls, groups: Any, hashes: Array) -> Self:
        numbers, order = np.unique(as_labels(groups), return_inverse=True)[1], hashes.argsort(kind="stable")
        sums = np.zeros_like(hashes)
        np.add.at(sums, numbers, hashes)
        return cls(hashes[order], sums[numbers[order]])

    def keys_of(self, hashes: Array) -> Array:
        keys: Array = self.keys[self.hashes.searchsorted(hashes)]
        return keys


@full_precision()
def keys_of_near_copies(auto: Auto, features: Features, hashes: Array, chosen: Array) -> Array | None:
    """For frames of one video and the like: each row's key is the least hash among its own and those of the `chosen`
    rows that it nearly copies. None unless such copies are common."""
    knn = next((member for member in auto.members if member.name == "knn"), None)
    if knn is None or not chosen.any():
        return None
    rows = features.unit_embedding
    least_cosines = 1 - (NEAR * knn.score(features[chosen])).square() / 2
    originals, own = rows[chosen], torch.from_numpy(hashes).to(rows.device)
    keys, copied = [], torch.zeros_like(least_cosines, dtype=torch.bool)
    for chunk, chunk_hashes in zip(rows.split(CHUNK_ROWS), own[:, None].split(CHUNK_ROWS), strict=True):
        near = (chunk @ originals.T > least_cosines) & (chunk_hashes != own[chosen])
        copied |= near.any(dim=0)
        keys.append(own[chosen].where(near, chunk_hashes).amin(dim=1).minimum(chunk_hashes[:, 0]))
    return as_array(torch.cat(keys)) if copied.float().mean() > COMMON else None
