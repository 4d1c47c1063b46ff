"""Logit normalisation (Wei et al., arXiv:2205.09310)."""

from torch import Tensor, nn

from oodscope import options
from oodscope.recipes.base import Recipe
from oodscope.training.objective import Outputs, Step


class LogitNorm(Recipe, name="logit-norm"):
    """The cross-entropy of logits of a fixed length, so that nothing is gained by making them large."""

    temperature: float = 0.04

    def __post_init__(self) -> None:
        self.temperature = options.number(self.temperature, "`temperature` of `logit-norm`", 1e-4, 100)

    @property
    def label_weight(self) -> float:
        return 0.0

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        lengths = outputs.logits.norm(dim=1, keepdim=True) + 1e-7
        return nn.functional.cross_entropy(outputs.logits / (self.temperature * lengths), step.labels)
