"""PixMix (Hendrycks et al., arXiv:2112.05135)."""

from typing import ClassVar

import torch
from torch import Tensor

from oodscope import options
from oodscope.data.batches import Inputs
from oodscope.perturb.fractals import fractals
from oodscope.perturb.mixing import pixmix
from oodscope.recipes._images import image_sample
from oodscope.recipes.base import Recipe
from oodscope.training.objective import Training

FRACTAL_VALUES, FEWEST_FRACTALS, MOST_FRACTALS = 2**22, 64, 1024


class PixMix(Recipe, name="pixmix"):
    """Mixes each image with changed copies of itself and with a picture: a generated fractal, or an outlier."""

    may_take: ClassVar[tuple[str, ...]] = ("outliers",)

    rounds: int = 4
    """The most mixings of one image."""
    beta: float = 3.0
    """The larger, the more of the image each mixing keeps."""
    severity: float = 3.0
    """Of the changes to the copies, up to 10."""

    def __post_init__(self) -> None:
        self.rounds = options.whole_number(self.rounds, "`rounds` of `pixmix`", 0, 20)
        self.beta = options.number(self.beta, "`beta` of `pixmix`", 0.1)
        self.severity = options.number(self.severity, "`severity` of `pixmix`", 0.1, 10)

    def begin(self, training: Training) -> None:
        sample, self._outliers = image_sample(training, self.name), training.outliers
        self._low = sample.amin(dim=(0, 2, 3), keepdim=True)
        self._span = (sample.amax(dim=(0, 2, 3), keepdim=True) - self._low).clamp_min(1e-6)
        if self._outliers is None:
            count = min(MOST_FRACTALS, max(FEWEST_FRACTALS, FRACTAL_VALUES // sample[0].numel()))
            self._fractals = fractals(count, sample[0])

    def changed(self, inputs: Inputs) -> Tensor:
        assert isinstance(inputs, Tensor)
        pictures = self._pictures(len(inputs))
        if pictures.shape != inputs.shape:
            pictures = torch.nn.functional.interpolate(pictures, inputs.shape[2:], mode="bilinear")
        return self._low + self._span * pixmix(self._unit(inputs), pictures, self.rounds, self.beta, self.severity)

    def _pictures(self, count: int) -> Tensor:
        if self._outliers is None:
            return self._fractals[torch.randint(len(self._fractals), (count,))]
        drawn = self._outliers.sample(count)
        assert isinstance(drawn, Tensor)
        return self._unit(drawn.to(self._low))

    def _unit(self, images: Tensor) -> Tensor:
        return ((images - self._low) / self._span).clamp(0, 1)
