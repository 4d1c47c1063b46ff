"""The link between a guard and its model: what is saved of the model, and the checks that it is the same."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from torch import nn

from oodscope.data.batches import Reading
from oodscope.errors import OodscopeError
from oodscope.models.anatomy import Anatomy, Tap
from oodscope.models.extractor import Extractor, Preprocess, Shape
from oodscope.models.fingerprint import Probe, WeightsWatch, weights_hash
from oodscope.models.normalize import Normalize
from oodscope.storage import Json, Tensors

ANOTHER_MODEL = "Pass the model and weights that it was fitted on, or fit a new guard."


@dataclass
class Attachment:
    anatomy: Anatomy
    input_shape: Shape
    preprocess: Json | str | None
    """`Normalize`'s numbers, or "custom" for code, which a file never holds."""
    weights: str
    probe: Probe
    response: Tensors

    def __post_init__(self) -> None:
        self._connection: tuple[Extractor, WeightsWatch] | None = None

    @classmethod
    def of(cls, extractor: Extractor, probe: Probe) -> Self:
        input_shape = extractor.settle_shape()
        step = extractor.preprocess
        preprocess = vars(step) if isinstance(step, Normalize) else None if step is None else "custom"
        weights, response = weights_hash(extractor.model), probe.response(extractor)
        attachment = cls(extractor.anatomy, input_shape, preprocess, weights, probe, response)
        attachment._connection = extractor, WeightsWatch(extractor.model)
        return attachment

    def connect(self, model: nn.Module, preprocess: Preprocess | None) -> None:
        if weights_hash(model) != self.weights:
            raise OodscopeError(
                f"This guard was fitted on another model: the fingerprint of the weights differs. {ANOTHER_MODEL}"
            )
        if preprocess is None and isinstance(self.preprocess, dict):
            preprocess = Normalize(**self.preprocess)
        elif preprocess is None and self.preprocess is not None:
            raise OodscopeError(
                "This guard was fitted with a preprocessing function, and a guard file holds no code. "
                "Pass the same function again, with preprocess= or --preprocess."
            )
        modules = dict(model.named_modules())
        for tap in filter(None, (self.anatomy.head, self.anatomy.embedding, self.anatomy.style)):
            if tap.module not in modules:
                raise OodscopeError(
                    f"This guard was fitted on another model, which had a layer `{tap.module}`. {ANOTHER_MODEL}"
                )
        extractor = Extractor(model, preprocess, self.anatomy, self.input_shape)
        self.probe.verify(extractor, self.response)
        self._connection = extractor, WeightsWatch(model)

    def extractor(self) -> Extractor | None:
        """None if the guard was opened without its model. Refuses a model that has been trained since."""
        if self._connection is None:
            return None
        extractor, watch = self._connection
        if watch.touched():
            if weights_hash(extractor.model) != self.weights:
                raise OodscopeError(
                    "The model's weights have changed since the guard was fitted, so its thresholds no "
                    "longer hold. Fit a new guard."
                )
            self._connection = extractor, WeightsWatch(extractor.model)
        return extractor

    def export(self) -> Json:
        return {
            "anatomy": asdict(self.anatomy),
            "input_shape": self.input_shape,
            "preprocess": self.preprocess,
            "weights": self.weights,
            "probe": asdict(self.probe),
        }

    @classmethod
    def restore(cls, content: Json, response: Tensors) -> Self:
        anatomy: dict[str, Any] = {
            name: Tap(**value) if isinstance(value, dict) else value for name, value in content["anatomy"].items()
        }
        probe = Probe(**content["probe"] | {"shape": tuple(content["probe"]["shape"])})
        shape = tuple(content["input_shape"])
        return cls(Anatomy(**anatomy), shape, content["preprocess"], content["weights"], probe, response)


def reading_like(shape: tuple[int, ...], model_device: str | None, batch_size: int | None) -> Reading:
    """Image files take the channels and size of the inputs that the guard was fitted on."""
    if len(shape) == 3 and shape[0] in (1, 3):
        return Reading(batch_size, model_device, shape[0], (shape[1], shape[2]))
    return Reading(batch_size, model_device)
