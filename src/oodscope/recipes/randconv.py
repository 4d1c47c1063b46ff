"""Random convolutions (Xu et al., arXiv:2007.13003), with the paper's settings for digits."""

import math

import torch
from torch import Tensor, nn

from oodscope import options
from oodscope.data.batches import Inputs
from oodscope.models.ensemble import disagreement
from oodscope.recipes._images import canvas_and_sample
from oodscope.recipes.base import Recipe
from oodscope.training.objective import Outputs, Step, Training
from oodscope.training.rows import join

SIZES = (1, 3, 5, 7)
VIEWS = 3


class RandConv(Recipe, name="randconv"):
    """Trains on randomly filtered images, and makes three such views agree. Colour and texture stop mattering."""

    blend: bool = False
    """Blend each filtered batch with the original. Otherwise half of the batches are left unfiltered."""
    weight: float | None = None
    """Of the disagreement: 5, or 10 with `blend`."""

    def __post_init__(self) -> None:
        options.choice(self.blend, "`blend` of `randconv`", (True, False))
        if self.weight is not None:
            self.weight = options.number(self.weight, "`weight` of `randconv`", 0)

    def begin(self, training: Training) -> None:
        self._canvas, sample = canvas_and_sample(training, self.name)
        self._mean = sample.mean(dim=(0, 2, 3), keepdim=True)
        self._deviation = sample.std(dim=(0, 2, 3), keepdim=True).clamp_min(1e-6)
        self._weight = (10.0 if self.blend else 5.0) if self.weight is None else self.weight

    def extra_inputs(self, step: Step) -> Inputs | None:
        self._rows = len(step.labels)
        return join([step.inputs] * (VIEWS - 1)) if self._weight else None

    def changed(self, inputs: Inputs) -> Inputs:
        pixels = torch.cat([self._filtered(view) for view in self._canvas.pixels(inputs).split(self._rows)])
        unbounded = isinstance(inputs, Tensor) and inputs.is_floating_point()
        return self._canvas.restored(pixels if unbounded else pixels.clamp(0, 1), inputs)

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        views = torch.cat([outputs.logits, extra.logits]).unflatten(0, (-1, len(step.labels)))
        return self._weight * disagreement(views.transpose(0, 1)).mean()

    def _filtered(self, images: Tensor) -> Tensor:
        share = float(torch.rand(())) if self.blend else float(torch.rand(()) < 0.5)
        if not share:
            return images
        channels, size = images.shape[1], SIZES[int(torch.randint(len(SIZES), ()))]
        kernel = torch.randn(channels, channels, size, size).to(images) / (size * math.sqrt(channels))
        mean, deviation = self._mean.to(images), self._deviation.to(images)
        filtered = nn.functional.conv2d((images - mean) / deviation, kernel, padding=size // 2)
        return images.lerp(filtered * deviation + mean, share)
