"""Knowledge distillation (Hinton et al., arXiv:1503.02531)."""

from typing import ClassVar

from torch import Tensor

from oodscope import options
from oodscope.recipes.soft_targets import SoftTargets, divergence
from oodscope.training.objective import Step, Training


class Distillation(SoftTargets, name="distillation"):
    """Takes a share alpha of each target from a teacher's answer to the same input."""

    takes: ClassVar[tuple[str, ...]] = ("teacher",)

    alpha: float = 0.9
    temperature: float = 1.0
    """Divides both networks' logits. Its square multiplies the loss, which keeps the gradients' size."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.temperature = options.number(self.temperature, "temperature", 0.01, 100)

    def begin(self, training: Training) -> None:
        assert training.teacher is not None
        self._teacher = training.teacher

    def soft_loss(self, step: Step, logits: Tensor) -> Tensor:
        targets = self._teacher(step.inputs).to(logits)
        return self.temperature**2 * divergence(logits / self.temperature, targets / self.temperature)
