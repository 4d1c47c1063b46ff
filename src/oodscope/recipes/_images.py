"""What the recipes that change images ask of the data."""

from torch import Tensor

from oodscope.errors import OodscopeError
from oodscope.perturb.distortions import channels_first
from oodscope.training.objective import Training


def image_sample(training: Training, recipe: str) -> Tensor:
    """Enough training images to measure each channel, on the model's device."""
    example = training.data.example
    floats = isinstance(example, Tensor) and example.is_floating_point()
    if not (isinstance(example, Tensor) and floats and example.ndim == 4 and channels_first(example) is example):
        raise OodscopeError(
            f"`{recipe}` changes C×H×W float images, not rows, texts or files that the model prepares itself. "
            "Give such tensors, or image files with image_size= (--image-size), or choose another recipe."
        )
    return training.data.scaling_sample().to(training.extractor.device)
