"""Rotation prediction (Hendrycks et al., arXiv:1906.12340). The head is not kept: the detector fits its own."""

import torch
from torch import Tensor, nn

from oodscope import options
from oodscope.detectors.rotation import TURNS, require_square, turn_losses
from oodscope.features import Needs
from oodscope.recipes.base import Recipe
from oodscope.training.objective import Outputs, Step, Training


class RotationPrediction(Recipe, name="rotation"):
    """A second head names the quarter turn of each image, for the `rotation` detector."""

    reads = Needs.EMBEDDING
    weight: float = 1.0

    def __post_init__(self) -> None:
        self.weight = options.number(self.weight, "`weight` of `rotation`", 0)

    def begin(self, training: Training) -> None:
        self._head = nn.Linear(training.extractor(require_square(training.data.example)[:2]).main.shape[1], TURNS)
        training.modules.append(self._head)

    def extra_inputs(self, step: Step) -> Tensor:
        images = require_square(step.inputs)
        return torch.cat([images.rot90(turn, (-2, -1)) for turn in range(1, TURNS)])

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        logits = self._head(torch.cat([outputs.embedding, extra.embedding]).float())
        return self.weight * turn_losses(logits.unflatten(0, (TURNS, -1)).transpose(0, 1)).mean()
