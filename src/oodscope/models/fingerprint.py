"""Telling whether a model and its preprocessing are the ones a guard was fitted on."""

import hashlib
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from oodscope.errors import OodscopeError
from oodscope.models.extractor import Extractor
from oodscope.storage import tensor_bytes

TOLERANCE = 0.03  # of a response's size: above the rounding of another device, below any real change


def weights_hash(model: nn.Module) -> str:
    """Independent of the device, and unchanged when half-precision weights are widened."""
    digest = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        if isinstance(tensor, Tensor):
            digest.update(str(list(tensor.shape)).encode())
            digest.update(tensor_bytes(tensor.dequantize() if tensor.is_quantized else tensor.float()))
    return digest.hexdigest()


class WeightsWatch:
    """Notices, cheaply enough for every call, that a parameter was written to, moved or converted."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = [parameter for parameter in model.parameters() if not parameter.is_inference()]
        self._stamp = self._read()

    def touched(self) -> bool:
        return self._read() != self._stamp

    def _read(self) -> list[tuple[int, int]]:
        return [(parameter.data_ptr(), parameter._version) for parameter in self._parameters]


@dataclass(frozen=True)
class Probe:
    """A synthetic input of the data's shape, type and range. It reveals changes that leave the weights
    alone, such as other preprocessing or another activation function."""

    shape: tuple[int, ...]
    dtype: str
    low: float
    high: float

    @classmethod
    def like(cls, inputs: Tensor) -> Self:
        values = inputs.double()
        dtype = str(inputs.dtype).removeprefix("torch.")
        return cls(tuple(inputs.shape[1:]), dtype, float(values.min()), float(values.max()))

    def response(self, extractor: Extractor) -> dict[str, Tensor]:
        steps = torch.arange(2 * math.prod(self.shape), dtype=torch.float64)
        pattern = (steps.sqrt() * 7).sin().add(1).div(2).view(2, *self.shape)
        inputs = (self.low + (self.high - self.low) * pattern).to(getattr(torch, self.dtype))
        return {name: part.cpu().float().nan_to_num(0, 0, 0) for name, part in extractor(inputs).matrices().items()}

    def verify(self, extractor: Extractor, expected: dict[str, Tensor]) -> None:
        found = self.response(extractor)
        for name, values in expected.items():
            if found[name].shape != values.shape or (found[name] - values).norm() > TOLERANCE * values.norm():
                raise OodscopeError(
                    "The model has the weights that this guard was fitted on, but gives other outputs: its "
                    "code or its preprocessing is different. Pass the original ones, or fit a new guard."
                )
