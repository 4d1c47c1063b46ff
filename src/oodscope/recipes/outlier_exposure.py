"""Outlier exposure (Hendrycks et al., arXiv:1812.04606), and the confidence loss (Lee et al., arXiv:1711.09325)."""

import math
from typing import ClassVar

from torch import Tensor

from oodscope import options
from oodscope.data.batches import Inputs
from oodscope.recipes.base import Recipe
from oodscope.recipes.soft_targets import divergence
from oodscope.training.objective import Outputs, Step, Training


class WithOutliers(Recipe):
    """Adds random outliers to each batch, augmented like the rest of it."""

    takes: ClassVar[tuple[str, ...]] = ("outliers",)
    fine_tunes: ClassVar[bool] = True

    weight: float
    ratio: float = 2.0
    """Outliers for each labelled row."""

    def __post_init__(self) -> None:
        self.weight = options.number(self.weight, "weight", 0)
        self.ratio = options.number(self.ratio, "ratio", 0.01, 100)

    def begin(self, training: Training) -> None:
        assert training.outliers is not None
        self._outliers, self._augmented = training.outliers, training.augmented

    def extra_inputs(self, step: Step) -> Inputs:
        return self._augmented(self._outliers.sample(math.ceil(self.ratio * len(step.labels))))


class OutlierExposure(WithOutliers, name="outlier-exposure"):
    """Pulls the answers to outliers towards the uniform distribution."""

    weight: float = 0.5

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        return self.weight * divergence(extra.logits)


class ConfidenceLoss(OutlierExposure, name="confidence-loss"):
    """The loss of outlier-exposure, with the weight (β) and the batches of Lee et al."""

    fine_tunes: ClassVar[bool] = False

    weight: float = 1.0
    ratio: float = 1.0
