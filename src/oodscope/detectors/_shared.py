"""What several detectors have in common: the head, the labels, and what they presume of a model."""

import warnings

import torch
from torch import Tensor

from oodscope.detectors.base import Detector, fitted
from oodscope.errors import OodscopeError, listing
from oodscope.features import Features, Head, Needs
from oodscope.metrics.ranking import evaluate_scores
from oodscope.stats.ordering import top_places
from oodscope.stats.products import product
from oodscope.stats.summary import SampleOf, Summary

LARGE_SAMPLE = SampleOf(50_000, Needs.LOGITS | Needs.EMBEDDING)
SHORTEST = 1e-12  # the floor of a length that divides


class WithHead(Detector, needs=Needs.EMBEDDING | Needs.HEAD):
    """A detector that applies the final layer itself, to an edited embedding or with edited weights."""

    weight: Tensor = fitted()
    bias: Tensor = fitted()

    def _fit(self, summary: Summary) -> None:
        self.weight, self.bias = (part.clone() for part in head_of(summary))

    def _logits(self, embedding: Tensor) -> Tensor:
        return product(embedding, self.weight.T).add_(self.bias)


def head_of(summary: Summary) -> Head:
    """In float64, on the features' device."""
    assert summary.example.head is not None
    return Head(*(part.to(summary.example.main.device, torch.float64) for part in summary.example.head))


def lengths(rows: Tensor) -> Tensor:
    found: Tensor = torch.linalg.vector_norm(rows, dim=-1)
    return found


def is_signed(summary: Summary) -> bool:
    """Whether the embedding takes both signs, as after a LayerNorm, and unlike after a ReLU."""
    assert summary.example.embedding is not None
    return bool(summary.example.embedding.min() < 0)


def warn_if_signed(name: str, summary: Summary) -> None:
    if is_signed(summary):
        warnings.warn(
            f"`{name}` presumes an embedding without negative numbers, as after a ReLU. This one has some, so its "
            "scores may be no better than chance. Prefer another detector.",
            stacklevel=2,
        )


def warn_of_empty_classes(name: str, counts: Tensor) -> None:
    if empty := (counts == 0).nonzero()[:, 0].tolist():
        warnings.warn(
            f"`{name}` has no correctly classified training row for the outputs {listing(empty)}, so inputs "
            "predicted as those will score high. Give rows of every class.",
            stacklevel=2,
        )


def positive_mean(name: str, what: str, values: Tensor) -> Tensor:
    if (mean := values.mean()) <= 0:
        raise OodscopeError(
            f"`{name}` scales by the {what}, whose mean must be positive but is {mean:.3g}. Choose another detector."
        )
    return mean


def true_outputs(features: Features) -> Tensor:
    """The output that each row should have. Without labels, it is the prediction.

    Labels that do not number the outputs are matched to the output that their rows are most often given.
    """
    assert features.logits is not None
    predictions, classes = top_places(features.logits), features.logits.shape[1]
    labels = predictions if features.labels is None else features.labels.to(predictions.device)
    if labels.min() >= 0 and labels.max() < classes and (labels == predictions).sum() * classes > len(labels):
        return labels
    names, places = labels.unique(return_inverse=True)
    confusion = (places * classes + predictions).bincount(minlength=len(names) * classes)
    outputs: Tensor = confusion.view(-1, classes).argmax(dim=1)[places]
    return outputs


def separation(ordinary: Tensor, negatives: Tensor) -> float:
    """The AUROC of two sets of scores, by which tuning compares its candidates."""
    return evaluate_scores(*(part.nan_to_num(torch.finfo(part.dtype).max) for part in (ordinary, negatives))).auroc
