"""What the recipes that change images need to know of the data."""

from torch import Tensor

from oodscope.perturb.canvas import PictureCanvas, TensorCanvas, canvas_for
from oodscope.training.objective import Training

PICTURES_SAMPLED = 128


def canvas_and_sample(training: Training, recipe: str) -> tuple[TensorCanvas | PictureCanvas, Tensor]:
    """The way between the training images and pixels, and enough of those pixels to measure each channel."""
    data = training.data
    sample = data.scaling_sample() if isinstance(data.example, Tensor) else data.sample(PICTURES_SAMPLED)
    canvas = canvas_for(sample, f"`{recipe}`")
    return canvas, canvas.pixels(sample)
