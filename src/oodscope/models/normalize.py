"""The one kind of preprocessing that is data, and so can be saved in a guard."""

import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from oodscope.errors import OodscopeError


class Normalize:
    """(x − mean) / std along the channel axis, with one number for all channels or one for each."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        try:
            self.mean, self.std = ([float(value) for value in np.ravel(values)] for values in (mean, std))
        except (TypeError, ValueError, OverflowError) as error:
            raise OodscopeError(f"Normalize needs numbers, not the mean {mean!r} and deviation {std!r}.") from error
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std, default=0) <= 0:
            raise OodscopeError(f"Normalize needs finite means and positive deviations, not {self}.")

    def __call__(self, inputs: Tensor) -> Tensor:
        if not inputs.is_floating_point() or {len(self.mean), len(self.std)} - {1, inputs.shape[1]}:
            raise OodscopeError(
                f"{self} does not fit {inputs.dtype} inputs of shape {tuple(inputs.shape[1:])}. "
                "It needs float inputs, and one number or one for each channel."
            )
        shape = (-1, *[1] * (inputs.ndim - 2))
        return (inputs - inputs.new_tensor(self.mean).view(shape)) / inputs.new_tensor(self.std).view(shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Normalize) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((*self.mean, *self.std))

    def __repr__(self) -> str:
        return f"Normalize(mean={self.mean}, std={self.std})"
