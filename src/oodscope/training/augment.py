"""Random changes to a whole batch of images at once, on the batch's device."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from oodscope import options
from oodscope.errors import OodscopeError


@dataclass(frozen=True)
class Augment:
    """Moves each image by up to `shift` pixels each way, filling with zeros, and with `flip` mirrors half of them."""

    shift: int = 0
    flip: bool = False

    def __post_init__(self) -> None:
        options.whole_number(self.shift, "shift", 0, 1024)
        options.choice(self.flip, "flip", (True, False))

    def __call__(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or self.shift >= min(images.shape[2:]):
            raise OodscopeError(
                f"{self} needs C×H×W images larger than the shift, not inputs of shape {tuple(images.shape[1:])}."
            )
        count, _, height, width = images.shape
        if self.shift:
            windows = nn.functional.pad(images, [self.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
            down, across = torch.randint(2 * self.shift + 1, (2, count), device=images.device)
            images = windows[torch.arange(count, device=images.device), :, down, across]
        if self.flip:
            images = torch.where(torch.rand(count, 1, 1, 1, device=images.device) < 0.5, images.flip(3), images)
        return images
