"""Rotation prediction (Hendrycks et al. 2019, arXiv:1906.12340).

The head that names the turn is linear, so it is fitted here, on the frozen embedding, and kept in the guard. A model
from the `rotation` recipe therefore needs no extra weights, however it was saved.
"""

import math

import torch
from torch import Tensor, nn

from oodscope import progress
from oodscope.arrays import full_precision
from oodscope.detectors._rerunning import ModelDetector
from oodscope.detectors.base import fitted
from oodscope.errors import OodscopeError
from oodscope.features import Features, Head, Needs
from oodscope.models.view import View
from oodscope.stats.classifiers import fit_head
from oodscope.stats.moments import Gaussians

TURNS = 4
SAMPLE_VALUES = 2**26


class Rotation(ModelDetector, name="rotation", needs=Needs.LOGITS | Needs.EMBEDDING | Needs.GRADIENTS):
    """The loss in naming the image's quarter turns, less KL(uniform ‖ softmax) (Hendrycks et al. 2019)."""

    rows: int = 2500
    """The most training images that the head learns from."""

    weight: Tensor = fitted()
    bias: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("rows", 10, whole=True)

    def inputs_wanted(self, example: Tensor) -> int:
        require_square(example[None])
        return min(self.rows, max(128, SAMPLE_VALUES // example.numel()))

    @torch.no_grad()
    def fit_inputs(self, inputs: Tensor, model: View) -> None:
        batches = progress.track(model.batches(inputs), "Turning images", len(inputs))
        rows = torch.cat([_embeddings(batch, model, range(TURNS)) for batch in batches]).flatten(0, 1)
        turns = torch.arange(TURNS, device=rows.device).repeat(len(inputs))
        with full_precision():
            head = fit_head(Gaussians.of(rows, turns), Features(rows, labels=turns), TURNS)
        self.weight, self.bias = (part.to(rows) for part in head)

    @torch.no_grad()
    def score_inputs(self, inputs: Tensor, features: Features, model: View) -> Tensor:
        assert features.embedding is not None and features.logits is not None
        require_square(inputs)
        upright, logits = features.embedding.to(model.device), features.logits.to(model.device)
        embeddings = torch.cat([upright[:, None], _embeddings(inputs, model, range(1, TURNS))], dim=1)
        sureness = logits.logsumexp(dim=1) - logits.mean(dim=1) - math.log(logits.shape[1])
        return turn_losses(Head(self.weight, self.bias).logits(embeddings)) - sureness


def turn_losses(logits: Tensor) -> Tensor:
    """Each image's mean cross-entropy, from images × turns × the turn's logits."""
    return -nn.functional.log_softmax(logits, dim=2).diagonal(dim1=1, dim2=2).mean(dim=1)


def require_square(images: object) -> Tensor:
    if not isinstance(images, Tensor) or images.ndim < 3 or images.shape[-1] != images.shape[-2]:
        given = f"the shape {tuple(images.shape[1:])}" if isinstance(images, Tensor) else "texts or files as they are"
        raise OodscopeError(f"`rotation` turns square C×H×W images, not {given}. Resize them, with image_size=.")
    return images


def _embeddings(images: Tensor, model: View, turns: range) -> Tensor:
    """Images × turns × dimensions."""
    return torch.stack([model.outputs(images.rot90(turn, (-2, -1)))["embedding"] for turn in turns], dim=1)
