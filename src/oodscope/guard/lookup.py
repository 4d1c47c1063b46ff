"""P-values as step functions of the score: for NumPy, and as tensor operations that ONNX has."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import Array

BRANCHES = 32  # of each step of the search: three steps cover any usual holdout


def exact(threshold: float) -> Tensor:
    """The exporter would round a Python number to float32, and a p-value of just 0.01 would then exceed 0.01."""
    return torch.tensor(threshold, dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class Steps:
    """A p-value that falls each time the score passes one of the ascending `bounds`."""

    bounds: Array
    p_values: Array
    """Of a score above 0, 1, ... or all of the bounds."""

    def __call__(self, scores: Array) -> Array:
        return self.p_values[np.searchsorted(self.bounds, scores, side="left")]


class Lookup:
    """Several `Steps` end to end, so that each score may use another. ONNX has no `searchsorted`."""

    def __init__(self, functions: Sequence[Steps]) -> None:
        self.p_values = torch.from_numpy(np.concatenate([each.p_values for each in functions]))
        self._bounds = torch.from_numpy(np.concatenate([np.append(each.bounds, np.inf) for each in functions]))
        sizes = torch.tensor([len(each.p_values) for each in functions])
        self._firsts, self._lasts = sizes.cumsum(0) - sizes, sizes.cumsum(0) - 1
        self._strides = [1]
        while self._strides[0] * BRANCHES < sizes.max():
            self._strides.insert(0, self._strides[0] * BRANCHES)

    def places(self, scores: Tensor, which: Tensor) -> Tensor:
        """Where in `p_values` each score falls, under the function that `which` numbers. The two broadcast."""
        places, last = self._firsts[which], self._lasts[which]
        for stride in self._strides:
            offsets = torch.arange(stride - 1, stride * BRANCHES - 1, stride)
            passed = self._bounds[(places[..., None] + offsets).minimum(last[..., None])] < scores[..., None]
            places = places + stride * passed.sum(dim=-1)
        return places

    def __call__(self, scores: Tensor, which: Tensor) -> Tensor:
        return self.p_values[self.places(scores, which)]
