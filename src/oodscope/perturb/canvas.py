"""Between the form that a user's images have, and the N×C×H×W floats in [0, 1] that perturbations work on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from oodscope.data.batches import Inputs, Reading
from oodscope.data.images import as_rgb, from_pixels, pictures, pixels_of
from oodscope.data.items import Items
from oodscope.errors import OodscopeError
from oodscope.perturb.distortions import channels_first

SMALLEST_SIDE = 4
LARGEST_SIDE = 384  # of pictures, which a model's own preprocessing is about to shrink anyway


@dataclass(frozen=True)
class TensorCanvas:
    """Each channel's observed range stands for 0 to 1, which undoes any normalisation."""

    low: Tensor
    width: Tensor

    def pixels(self, inputs: Inputs) -> Tensor:
        images = _planes(inputs).float()
        return ((images - self.low.to(images)) / self.width.where(self.width > 0, 1).to(images)).clamp_(0, 1)

    def restored(self, pixels: Tensor, like: Inputs) -> Inputs:
        assert isinstance(like, Tensor)
        values = self.low.to(pixels).addcmul(pixels, self.width.to(pixels))
        inputs = like.new_empty((len(pixels), *like.shape[1:]))
        _planes(inputs).copy_(values if like.is_floating_point() else values.round())
        return inputs


@dataclass(frozen=True)
class PictureCanvas:
    """Pictures of any sizes are scaled and cropped to one."""

    reading: Reading

    def pixels(self, inputs: Inputs) -> Tensor:
        assert isinstance(inputs, Items)
        return torch.cat([from_pixels(pixels_of(as_rgb(each))[None], self.reading) for each in inputs.values])

    def restored(self, pixels: Tensor, like: Inputs) -> Inputs:
        return Items("image", pictures(pixels.clamp(0, 1).permute(0, 2, 3, 1).numpy()))


def canvas_for(sample: Inputs, user: str) -> TensorCanvas | PictureCanvas:
    """For inputs like these. `user` names what needs them to be images."""
    if isinstance(sample, Items) and sample.kind == "image":
        sides = np.median([(each.height, each.width) for each in sample.values], axis=0)
        height, width = np.ceil(sides * min(1, LARGEST_SIDE / sides.max())).astype(int).tolist()
        return PictureCanvas(Reading(channels=3, size=(height, width)))
    if isinstance(sample, Items) or sample.ndim not in (3, 4) or min(_planes(sample).shape[2:]) < SMALLEST_SIDE:
        form = f"{sample.kind} inputs" if isinstance(sample, Items) else f"inputs of shape {tuple(sample.shape[1:])}"
        raise OodscopeError(
            f"{user} needs images of at least {SMALLEST_SIDE}×{SMALLEST_SIDE} pixels, not {form}. Give image files, "
            "or tensors of C×H×W, H×W×C or H×W each."
        )
    images = _planes(sample).float()
    low, high = images.amin(dim=(0, 2, 3), keepdim=True), images.amax(dim=(0, 2, 3), keepdim=True)
    return TensorCanvas(low, high - low)


def _planes(inputs: Inputs) -> Tensor:
    assert isinstance(inputs, Tensor)
    return channels_first(inputs) if inputs.ndim == 4 else inputs[:, None]
