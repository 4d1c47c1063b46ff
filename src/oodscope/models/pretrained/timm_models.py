"""timm image models, with the preprocessing and class names of their pretrained configuration."""

from functools import cached_property
from typing import Any

from torch import Tensor

from oodscope.models.adapter import Row
from oodscope.models.pretrained.base import Pretrained


class Timm(Pretrained):
    kind, main_input = "image", "pixel_values"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.is_encoder = model.num_classes == 0
        self.classes = None if self.is_encoder else _class_names(model)

    @cached_property
    def _transform(self) -> Any:
        from timm import data

        return data.create_transform(**data.resolve_model_data_config(self.model))

    def encode_one(self, item: Any) -> Row:
        return {self.main_input: self._transform(item)}

    def _forward(self, tensors: Tensor | Row) -> Any:
        assert not isinstance(tensors, Tensor)
        return self.model(tensors[self.main_input])


def _class_names(model: Any) -> tuple[str, ...] | None:
    from timm import data

    config = model.pretrained_cfg
    if (names := config.get("label_names")) and len(names) == model.num_classes:
        return tuple(str(name) for name in names)
    subset = data.infer_imagenet_subset(model)
    if subset is None or config.get("num_classes") != model.num_classes:
        return None
    imagenet = data.ImageNetInfo(subset)
    return tuple(imagenet.index_to_description(index) for index in range(model.num_classes))
