"""Teaches a model that style does not change the class, and that content can be of no class at all.

Synthetic outliers join each batch, and then every image is restyled at random. As the outliers get the same
styles as the rest, only their content tells them apart.
"""

import math
import re
from collections.abc import Collection, Iterable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from oodscope import options
from oodscope.data.batches import Inputs
from oodscope.perturb.outliers import OUTLIERS, synthetic_outliers
from oodscope.perturb.pictures import are_figures
from oodscope.perturb.styles import STYLES, restyle
from oodscope.recipes._images import canvas_and_sample
from oodscope.recipes.base import Recipe
from oodscope.recipes.soft_targets import divergence
from oodscope.training.objective import Outputs, Step, Training

ENOUGH_IMAGES = 100_000  # shown in all; a shorter run could not learn the full task, and would lose accuracy


class ShiftRobust(Recipe, name="shift-robust"):
    """Restyles images at random, and pulls the answers to synthetic outliers, restyled alike, towards uniform."""

    exclude: str | Collection[str] = ()
    """Styles that would change a label, and kinds of outlier that are not outliers: a list, or `colour/turn`."""
    strength: float | None = None
    """Of the styles: 1, or less in a short run."""
    weight: float | None = None
    """Of the outliers' loss: 0.5, or less in a short run."""
    ratio: float = 0.5
    """Outliers for each labelled row."""

    def __post_init__(self) -> None:
        listed = isinstance(self.exclude, Iterable) and not isinstance(self.exclude, str)
        names = self.exclude if listed else re.findall(r"[^\s,+/]+", str(self.exclude or ""))
        known = [*STYLES, *OUTLIERS]
        self.exclude = tuple(sorted({options.choice(name, f"`exclude` of `{self.name}`", known) for name in names}))
        self.ratio = options.number(self.ratio, f"`ratio` of `{self.name}`", 0, 10)
        if self.strength is not None:
            self.strength = options.number(self.strength, f"`strength` of `{self.name}`", 0, 2)
        if self.weight is not None:
            self.weight = options.number(self.weight, f"`weight` of `{self.name}`", 0)

    def begin(self, training: Training) -> None:
        self._canvas, sample = canvas_and_sample(training, self.name)
        self._figures = are_figures(sample)
        boldness = min(1, training.settings.epochs * training.data.count / ENOUGH_IMAGES) ** 0.5
        self._strength = boldness if self.strength is None else self.strength
        self._weight = 0.5 * boldness if self.weight is None else self.weight

    def extra_inputs(self, step: Step) -> Inputs | None:
        if not (self.ratio and self._weight):
            return None
        count = len(step.labels)
        rows = torch.randperm(count)[torch.arange(math.ceil(self.ratio * count)) % count]
        images, labels = self._canvas.pixels(step.inputs)[rows], step.labels[rows]
        excluded = OUTLIERS.keys() & self.exclude
        outliers = synthetic_outliers(images, labels, torch.default_generator, excluded, self._figures)
        return self._canvas.restored(outliers, step.inputs)

    def changed(self, inputs: Inputs) -> Inputs:
        images, excluded = self._canvas.pixels(inputs), STYLES.keys() & self.exclude
        restyled = restyle(images, torch.default_generator, excluded, self._strength, self._figures)
        return self._canvas.restored(restyled, inputs)

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor | float:
        if not len(extra.logits):
            return 0.0
        loss = self._weight * divergence(extra.logits)
        if not self._figures:  # on scenes, the further term costs the embedding more than it gives the logits
            return loss
        # Outliers are one more class, whose logit is fixed at 0, so that the logits' size finds them.
        known, outliers = outputs.logits.logsumexp(dim=1), extra.logits.logsumexp(dim=1)
        return loss + softplus(-known).mean() + self._weight * softplus(outliers).mean()
