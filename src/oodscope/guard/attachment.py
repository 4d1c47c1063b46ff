"""The link between a guard and its model: what is saved of the model, and the checks that it is the same."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from oodscope.data.batches import Reading
from oodscope.errors import OodscopeError, decoding
from oodscope.models.adapter import Adapter
from oodscope.models.anatomy import Anatomy
from oodscope.models.extractor import Extractor, Shape
from oodscope.models.fingerprint import Probe, WeightsWatch, weights_hash
from oodscope.models.normalize import Normalize
from oodscope.models.opening import adapter_for, choose_device
from oodscope.models.pretrained.loading import open_pretrained
from oodscope.models.tracing import Tap
from oodscope.soundness import require
from oodscope.storage import Json, Tensors

MOST_INPUT_VALUES = 2**27  # a volume of 512³; opening a file makes two inputs of the size that it states
ANOTHER_MODEL = "Pass the model and weights that it was fitted on, or fit again."


@dataclass
class Attachment:
    anatomy: Anatomy
    input_shape: Shape
    preprocess: Json | str | None
    """`Normalize`'s numbers; "own" for a pretrained model's; or "custom" for code, which a file never holds."""
    hub_name: str | None
    weights: str
    probe: Probe
    response: Tensors

    def __post_init__(self) -> None:
        self._connection: tuple[Extractor, WeightsWatch] | None = None

    @classmethod
    def of(cls, extractor: Extractor, probe: Probe) -> Self:
        input_shape, adapter = extractor.settle_shape(), extractor.adapter
        preprocess: Json | str | None = "own" if adapter.kind != "tensor" else None
        if adapter.preprocess is not None:
            preprocess = vars(adapter.preprocess) if isinstance(adapter.preprocess, Normalize) else "custom"
        if extractor.range_seen is not None:
            probe = replace(probe, low=extractor.range_seen[0], high=extractor.range_seen[1])
        weights, response = weights_hash(extractor.model), probe.response(extractor)
        attachment = cls(extractor.anatomy, input_shape, preprocess, adapter.hub_name, weights, probe, response)
        attachment._connection = extractor, WeightsWatch(extractor.model)
        return attachment

    def connect(self, model: Any, preprocess: Any, device: str | None) -> None:
        """With no `model`, open the one on the hub if the guard names any."""
        adapter = self._adapter(model, preprocess, device)
        if adapter is None:
            return
        if weights_hash(adapter.model) != self.weights:
            raise OodscopeError(
                f"This file was fitted on another model: the fingerprint of the weights differs. {ANOTHER_MODEL}"
            )
        if adapter.preprocess is None and self.preprocess == "custom":
            raise OodscopeError(
                "This file was fitted with a preprocessing function, but holds no code. "
                "Pass the same function again, with preprocess= or --preprocess."
            )
        modules = dict(adapter.model.named_modules())
        for tap in self.anatomy.taps:
            if tap.module not in modules:
                raise OodscopeError(
                    f"This file was fitted on another model, which had a layer `{tap.module}`. {ANOTHER_MODEL}"
                )
        extractor = Extractor(adapter, self.anatomy, self.input_shape)
        with decoding("The model does not run as this file describes", ANOTHER_MODEL):
            self.probe.verify(extractor, self.response)
        self._connection = extractor, WeightsWatch(adapter.model)

    def _adapter(self, model: Any, preprocess: Any, device: str | None) -> Adapter | None:
        if model is None:
            return (
                None if self.hub_name is None else open_pretrained(self.hub_name, choose_device(device), trusted=False)
            )
        if preprocess is None and isinstance(self.preprocess, dict):
            preprocess = Normalize(**self.preprocess)
        return adapter_for(model, preprocess, device, plain=self.preprocess != "own" and not isinstance(model, str))

    def extractor(self) -> Extractor | None:
        """None if the guard was opened without its model. Refuses a model that has been trained since."""
        if self._connection is None:
            return None
        extractor, watch = self._connection
        if watch.touched():
            if weights_hash(extractor.model) != self.weights:
                raise OodscopeError(
                    "The model's weights have changed since fitting, so what was fitted on them no longer holds. "
                    "Fit again."
                )
            self._connection = extractor, WeightsWatch(extractor.model)
        return extractor

    def on_cpu(self) -> Self:
        """The same link to a model that is on the CPU and in float32. The user's stays as it is."""
        other = replace(self)
        if (extractor := self.extractor()) is not None:
            adapter = extractor.adapter.on_cpu()
            other._connection = Extractor(adapter, self.anatomy, self.input_shape), WeightsWatch(adapter.model)
        return other

    def reading(self, reading: Reading) -> Reading:
        """With what the model wants of its data, if it is connected."""
        if self._connection is None:
            return reading
        extractor, _ = self._connection
        return self.probe.reading(replace(reading, model_device=extractor.device.type, kind=extractor.adapter.kind))

    def export(self) -> Json:
        return {
            "anatomy": asdict(self.anatomy),
            "input_shape": self.input_shape,
            "preprocess": self.preprocess,
            "hub_name": self.hub_name,
            "weights": self.weights,
            "probe": asdict(self.probe),
        }

    @classmethod
    def restore(cls, content: Json, response: Tensors) -> Self:
        anatomy: dict[str, Any] = {
            name: Tap(**value) if isinstance(value, dict) else value for name, value in content["anatomy"].items()
        }
        anatomy["layers"] = tuple(Tap(**tap) for tap in anatomy.get("layers", ()))
        probe = Probe(**content["probe"] | {"shape": tuple(content["probe"]["shape"])})
        require(math.prod(probe.shape) <= MOST_INPUT_VALUES and min(probe.shape, default=0) >= 0, "shape of input")
        if isinstance(content["preprocess"], dict):
            Normalize(**content["preprocess"])
        shape = tuple(content["input_shape"])
        return cls(
            Anatomy(**anatomy), shape, content["preprocess"], content["hub_name"], content["weights"], probe, response
        )
