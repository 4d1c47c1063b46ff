"""PixMix (Hendrycks et al., arXiv:2112.05135)."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from oodscope import options
from oodscope.data.batches import Inputs
from oodscope.perturb.fractals import fractals
from oodscope.perturb.mixing import pixmix
from oodscope.recipes._images import canvas_and_sample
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
        self._canvas, sample = canvas_and_sample(training, self.name)
        self._outliers = training.outliers
        if self._outliers is None:
            count = min(MOST_FRACTALS, max(FEWEST_FRACTALS, FRACTAL_VALUES // sample[0].numel()))
            self._fractals = fractals(count, sample[0])

    def changed(self, inputs: Inputs) -> Inputs:
        images = self._canvas.pixels(inputs)
        pictures = self._pictures(len(images)).to(images)
        if pictures.shape != images.shape:  # the user's augmentation may crop
            pictures = nn.functional.interpolate(pictures, images.shape[2:], mode="bilinear")
        return self._canvas.restored(pixmix(images, pictures, self.rounds, self.beta, self.severity), inputs)

    def _pictures(self, count: int) -> Tensor:
        if self._outliers is None:
            return self._fractals[torch.randint(len(self._fractals), (count,))]
        return self._canvas.pixels(self._outliers.sample(count))
