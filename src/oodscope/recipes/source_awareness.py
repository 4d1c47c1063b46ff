"""Source-awareness fine-tuning (Yang, Zhou & Liu, arXiv:2204.05306).

The style mixture is fitted once, to the model as it arrives, and frozen. Training then raises its kernel on
ordinary inputs and lowers it on Mixup copies, which stand for other sources.
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from oodscope import options
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.recipes.base import Recipe
from oodscope.stats.density import Density, affordable
from oodscope.training.objective import Outputs, Step, Training

FITTING_ROWS = 10_000
TERMS = ("clean", "mixed", "tighten", "repel")


class SourceAwareness(Recipe, name="source-awareness"):
    """Fine-tunes with Mixup, tightening ordinary inputs' style and pushing the mixtures' away (arXiv:2204.05306)."""

    reads: ClassVar[Needs] = Needs.LOGITS | Needs.LAYERS
    fine_tunes: ClassVar[bool] = True

    clean: float = 0.5
    mixed: float = 0.5
    """The weights of the cross-entropy on ordinary inputs and on their mixtures. A weight of 0 switches a term off."""
    tighten: float = 0.1
    repel: float = 0.1
    """The weights of 1 − kernel on ordinary inputs, and of the kernel on their mixtures."""
    kernel: str = "released"
    """`released` is exp(−d²/2), which vanishes in many dimensions. `wide` departs from the paper, dividing d² by
    the dimensions so that it keeps a gradient."""
    alpha: float = 0.5
    """Each batch mixes by a share drawn from Beta(alpha, alpha)."""
    components: int = 3
    dimensions: int = 50

    def __post_init__(self) -> None:
        if not sum(options.number(getattr(self, term), f"`{term}` of `{self.name}`", 0) for term in TERMS):
            raise OodscopeError(
                f"Every term of `{self.name}` is switched off. Give one of {', '.join(TERMS)} a weight."
            )
        options.choice(self.kernel, f"`kernel` of `{self.name}`", ("released", "wide"))
        options.number(self.alpha, f"`alpha` of `{self.name}`", 1e-3)
        for name in ("components", "dimensions"):
            options.whole_number(getattr(self, name), f"`{name}` of `{self.name}`", 1)

    @property
    def label_weight(self) -> float:
        return self.clean

    def begin(self, training: Training) -> None:
        data = training.data
        if not isinstance(data.example, Tensor) or not data.example.is_floating_point():
            raise OodscopeError(f"`{self.name}` blends inputs, so it needs float tensors. Choose another recipe.")
        if training.extractor.anatomy.style is None:
            return  # refused, with the remedy, when the loop starts
        rows = min(data.count, FITTING_ROWS, max(500, 2**26 // data.example[0].numel()))
        sample, step = data.sample(rows), len(data.example)
        style = torch.cat([training.extractor(sample[start : start + step]).style for start in range(0, rows, step)])
        density = Density.fit(style, affordable(self.components, rows), self.dimensions)
        self._frozen = nn.Module()
        for name, values in density._asdict().items():
            self._frozen.register_buffer(name, values.to(style.dtype).contiguous())
        training.modules.append(self._frozen)

    def extra_inputs(self, step: Step) -> Tensor | None:
        if not (self.mixed or self.repel):
            return None
        assert isinstance(step.inputs, Tensor)
        self._share = float(torch.distributions.Beta(float(self.alpha), float(self.alpha)).sample())
        self._partners = torch.randperm(len(step.labels), device=step.labels.device)
        return step.inputs[self._partners].lerp(step.inputs, self._share)

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        loss = self.tighten * (1 - self._kernel(outputs.style))
        if len(extra.logits):
            own, other = (
                nn.functional.cross_entropy(extra.logits, y) for y in (step.labels, step.labels[self._partners])
            )
            loss = loss + self.mixed * other.lerp(own, self._share) + self.repel * self._kernel(extra.style)
        return loss

    def _kernel(self, style: Tensor) -> Tensor:
        density = Density(**dict(self._frozen.named_buffers()))
        return density.log_kernel(style, density.means.shape[1] if self.kernel == "wide" else 1).exp().mean()
