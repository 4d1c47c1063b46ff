"""Telling whether a model and its preprocessing are the ones a guard was fitted on."""

import hashlib
import math
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from oodscope.data.batches import Inputs, Reading
from oodscope.data.items import Items
from oodscope.errors import ModelError, OodscopeError
from oodscope.models.extractor import Extractor
from oodscope.models.pretrained.base import Pretrained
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
    """Notices, cheaply enough for every call, that a tensor was written to or moved, or a layer replaced."""

    def __init__(self, model: nn.Module) -> None:
        self._tensors = [t for t in chain(model.parameters(), model.buffers()) if not t.is_inference()]
        self._children = [module._modules for module in model.modules() if module._modules]
        self._stamp = self._read()

    def touched(self) -> bool:
        return self._read() != self._stamp

    def _read(self) -> object:
        versions = [tensor._version for tensor in self._tensors]
        return versions, [t.data_ptr() for t in self._tensors[:1]], [[*each.values()] for each in self._children]


@dataclass(frozen=True)
class Probe:
    """What the raw inputs were like. Synthetic ones of that form reveal changes that leave the weights alone,
    such as other preprocessing or another activation function."""

    kind: str
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    low: float = 0.0
    high: float = 1.0

    @classmethod
    def like(cls, inputs: Inputs) -> Self:
        if isinstance(inputs, Items):
            return cls(inputs.kind)
        values, dtype = inputs.double().nan_to_num(0, 0, 0), str(inputs.dtype).removeprefix("torch.")
        return cls("tensor", tuple(inputs.shape[1:]), dtype, float(values.min()), float(values.max()))

    def reading(self, reading: Reading) -> Reading:
        """Image files take the channels and size of the tensors that the guard was fitted on."""
        if reading.kind != "tensor" or len(self.shape) != 3 or self.shape[0] not in (1, 3):
            return reading
        unit_range = "float" in self.dtype and self.low > -0.01 and self.high < 1.01
        return replace(reading, channels=self.shape[0], size=self.shape[1:], unit_range=unit_range)

    def response(self, extractor: Extractor) -> dict[str, Tensor]:
        """Empty where no synthetic input will do, as for dictionaries or a column of categories."""
        if self.kind == "tensor":
            steps = torch.arange(2 * math.prod(self.shape), dtype=torch.float64)
            pattern = (steps.sqrt() * 7).sin().add(1).div(2).view(2, *self.shape)
            inputs: Inputs = (self.low + (self.high - self.low) * pattern).to(getattr(torch, self.dtype))
        elif self.kind != "encoded" and isinstance(extractor.adapter, Pretrained):
            inputs = extractor.adapter.probe()
        else:
            return {}
        looks_up = any(isinstance(module, nn.Embedding) for module in extractor.model.modules())
        if looks_up and self.kind == "tensor" and len(self.shape) == 1 and "float" in self.dtype:
            return {}  # an index out of range would be fatal on a GPU
        try:
            return {name: part.cpu().float().nan_to_num(0, 0, 0) for name, part in extractor(inputs).matrices().items()}
        except ModelError:
            return {}

    def verify(self, extractor: Extractor, expected: dict[str, Tensor]) -> None:
        found = self.response(extractor) if expected else {}
        for name, values in expected.items():
            same_shape = name in found and found[name].shape == values.shape
            if not same_shape or (found[name] - values).norm() > TOLERANCE * values.norm():
                raise OodscopeError(
                    "The model has the weights that this file was fitted on, but gives other outputs: its "
                    "code or its preprocessing is different. Pass the original ones, or fit again."
                )
