"""Label smoothing (Szegedy et al., arXiv:1512.00567)."""

from torch import Tensor

from oodscope import options
from oodscope.recipes.soft_targets import SoftTargets, divergence
from oodscope.training.objective import Step


class LabelSmoothing(SoftTargets, name="label-smoothing"):
    """Spreads a share alpha of each label evenly over the classes."""

    alpha: float = 0.1

    def __post_init__(self) -> None:
        self.alpha = options.number(self.alpha, "alpha", 0, 0.99)  # at 1, nothing of the labels is left

    def soft_loss(self, step: Step, logits: Tensor) -> Tensor:
        return divergence(logits)
