"""The confidence loss on outliers that a GAN, trained alongside, makes up (Lee et al., arXiv:1711.09325)."""

from dataclasses import field
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from oodscope import options, storage
from oodscope.arrays import as_array
from oodscope.errors import OodscopeError
from oodscope.models.adversaries import Discriminator, Generator
from oodscope.recipes.base import Recipe
from oodscope.recipes.soft_targets import divergence
from oodscope.training.objective import Outputs, Step, Training

MOMENTS = (0.5, 0.999)
SLOWER_AFTER = 0.6  # of the training, the GAN's rate drops to a tenth
PICTURE_FORMATS = (".png", ".svg")
PICTURED_IMAGES, PICTURED_ROWS = 64, 500


class JointGan(Recipe, name="joint-gan"):
    """The confidence loss on generated inputs, which resemble the data yet leave the model undecided."""

    weight: float = 0.1
    """β, in the losses of both the model and the generator."""
    width: int = 32
    """The channels of the GAN's largest maps. Its perceptrons are eight times as wide."""
    rate: float = 2e-4
    """The GAN's learning rate."""
    picture: storage.PathLike | None = field(default=None, repr=False)  # no part of what defines a run
    """A `.png` or `.svg` file in which to draw the generated inputs beside real ones, at the end."""

    def __post_init__(self) -> None:
        self.weight = options.number(self.weight, "weight", 0)
        self.width = options.whole_number(self.width, "width", 1, 1024)
        self.rate = options.number(self.rate, "rate", 1e-12, 1)
        if self.picture is not None:
            path = Path(str(self.picture))
            if path.suffix.lower() not in PICTURE_FORMATS or path.is_dir() or not path.resolve().parent.is_dir():
                raise OodscopeError(f"Cannot draw into {path}. Name a .png or .svg file in a folder that exists.")

    def begin(self, training: Training) -> None:
        data, self._model = training.data, training.extractor
        if not isinstance(data.example, Tensor) or not data.example.is_floating_point():
            raise OodscopeError(
                "`joint-gan` generates images or rows of floats, as tensors. For texts, tokens or a model that "
                "brings its own preprocessing, use `confidence-loss` with outliers."
            )
        sample = data.scaling_sample()
        self._generator = Generator(sample, self.width).to(self._model.device)
        self._discriminator = Discriminator(sample, self.width).to(self._model.device)
        self._optimisers: dict[nn.Module, torch.optim.Optimizer] = {
            part: torch.optim.Adam(part.parameters(), self.rate, MOMENTS, fused=True)
            for part in (self._generator, self._discriminator)
        }
        training.side_learners.extend(self._optimisers.items())

    def extra_inputs(self, step: Step) -> Tensor:
        """One step each for the discriminator and the generator; then fresh samples for the model's."""
        count, judge = len(step.labels), self._discriminator
        made = self._generator(count)
        self._descend(judge, softplus(-judge(step.inputs)).mean() + softplus(judge(made.detach())).mean(), step)
        decided = divergence(self._model.logits(made))  # in evaluation mode, which spares the batch statistics
        self._descend(self._generator, softplus(-judge(made)).mean() + self.weight * decided, step)
        with torch.no_grad():
            fresh: Tensor = self._generator(count)
        return fresh

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        return self.weight * divergence(extra.logits)

    @torch.no_grad()
    def end(self, training: Training) -> None:
        if self.picture is None:
            return
        from oodscope.report.samples import draw_samples  # matplotlib is slow to import

        count = PICTURED_IMAGES if self._generator.convolutional else PICTURED_ROWS
        real = training.data.sample(min(count, training.data.count))
        draw_samples(self.picture, as_array(real), as_array(self._generator(count)))

    def _descend(self, part: nn.Module, loss: Tensor, step: Step) -> None:
        """Gradients pass through the other networks, but reach only the weights of `part`."""
        optimiser = self._optimisers[part]
        optimiser.param_groups[0]["lr"] = self.rate / (10 if step.progress >= SLOWER_AFTER else 1)
        optimiser.zero_grad()
        torch.autograd.backward(loss, inputs=list(part.parameters()))
        optimiser.step()
