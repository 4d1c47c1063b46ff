"""Training towards a distribution over the classes, which label smoothing, distillation and exposure all do."""

import torch
from torch import Tensor, nn

from oodscope import options
from oodscope.recipes.base import Recipe
from oodscope.training.objective import Outputs, Step


def divergence(logits: Tensor, targets: Tensor | None = None) -> Tensor:
    """The mean over rows of KL(softmax(targets) ‖ softmax(logits)). Without targets, it is from the uniform
    distribution. It differs from the cross-entropy by a constant, so the two have the same gradients."""
    wanted = (torch.zeros_like(logits) if targets is None else targets).softmax(dim=1)
    return nn.functional.kl_div(logits.log_softmax(dim=1), wanted, reduction="batchmean")


class SoftTargets(Recipe):
    """Moves a share `alpha` of each target from its label to a distribution (Lee & Cheon, arXiv:2007.03212)."""

    alpha: float

    def __post_init__(self) -> None:
        self.alpha = options.number(self.alpha, "alpha", 0, 1)

    @property
    def label_weight(self) -> float:
        return 1 - self.alpha

    def soft_loss(self, step: Step, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        return self.alpha * self.soft_loss(step, outputs.logits)
