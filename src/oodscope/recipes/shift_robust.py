"""Teaches a model that style does not change the class, and that content can be of no class at all.

Synthetic outliers join each batch, and then every image is restyled at random. As the outliers get the same
styles as the rest, only their content tells them apart.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from oodscope import options
from oodscope.data.batches import Inputs
from oodscope.errors import OodscopeError
from oodscope.perturb.outliers import OUTLIERS, synthetic_outliers
from oodscope.perturb.pictures import are_figures
from oodscope.perturb.styles import STYLES, restyle
from oodscope.recipes.base import Recipe
from oodscope.recipes.soft_targets import divergence
from oodscope.training.objective import Outputs, Step, Training


class ShiftRobust(Recipe, name="shift-robust"):
    """Restyles images at random, and pulls the answers to synthetic outliers, restyled alike, towards uniform."""

    strength: float = 1.0
    weight: float = 0.5
    ratio: float = 0.5

    def begin(self, training: Training) -> None:
        self._figures = are_figures(training.data.scaling_sample())

    def extra_inputs(self, step: Step) -> Inputs | None:
        n = math.ceil(self.ratio * len(step.labels))
        return synthetic_outliers(step.inputs[:n], step.labels[:n], torch.default_generator, (), self._figures)

    def changed(self, inputs: Inputs) -> Inputs:
        return restyle(inputs, torch.default_generator, (), self.strength, self._figures)

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        return self.weight * divergence(extra.logits)
