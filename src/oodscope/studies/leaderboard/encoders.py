"""Frozen image encoders that take the benchmarks' small tensors."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from oodscope.models.adapter import Adapter, Feed
from oodscope.models.normalize import Normalize
from oodscope.models.pretrained.loading import open_pretrained

IMAGENET_SCALE = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(frozen=True)
class Enlarge:
    side: int

    def __call__(self, images: Tensor) -> Tensor:
        return IMAGENET_SCALE(nn.functional.interpolate(images, self.side, mode="bilinear"))


class ImageEncoder(Adapter):
    """A pretrained model without its classifier, for images in [0, 1], which are enlarged to `side` pixels."""

    is_encoder = True

    def __init__(self, name: str, side: int, device: str) -> None:
        self._pretrained = open_pretrained(name, device)
        model: Any = self._pretrained.model
        if not self._pretrained.is_encoder:
            model.reset_classifier(0)
        super().__init__(model, Enlarge(side))

    def run(self, feed: Feed) -> Any:
        return self._pretrained.run(Feed({self._pretrained.main_input: feed.main}))
