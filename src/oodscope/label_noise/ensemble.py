"""RoG (Lee et al. 2019, arXiv:1901.11300): a mixture of Gaussian classifiers, one on each level of a network."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from oodscope import storage
from oodscope.arrays import full_precision
from oodscope.errors import OodscopeError, listing
from oodscope.features import Features, Head
from oodscope.stats.robust import discriminant, own_distances, robust_gaussians

WEIGHTING_STEPS, WEIGHTING_ROWS = 200, 5000
BLOCK_ROWS = 4096
MENDED_FRACTION = 0.9


@dataclass(frozen=True)
class Ensemble:
    classes: Tensor
    """The label that each column stands for."""
    heads: dict[str, Head]
    """By level."""
    weights: Tensor

    @classmethod
    def rog(cls, train: Features, validation: Features, fraction: float = 0.5) -> Self:
        """The paper's method: trimmed Gaussians, weighted on the better half of the `validation` rows.

        The model must not have been trained on those. Their labels may be as noisy as the training labels.
        """
        labels, held_labels = _labels_of(train, "training"), _labels_of(validation, "validation")
        if validation.classes != train.classes or not torch.isin(held_labels, labels).all():
            raise OodscopeError("The validation rows have other classes than the training rows. Give both the same.")
        levels = levels_of(train)
        fits = {name: robust_gaussians(rows, labels, fraction).gaussians for name, rows in levels.items()}
        heads, last = {name: discriminant(gaussians) for name, gaussians in fits.items()}, list(fits)[-1]
        held = _matching(validation, heads)
        distances = own_distances(held[last], held_labels, fits[last])
        return cls._weighted(fits[last].labels, heads, held, held_labels, distances <= distances.median())

    @classmethod
    def relabelled(cls, levels: dict[str, Tensor], labels: Tensor) -> Self:
        """From labels that have been mended, and so need little trimming. A rare class is predicted less readily."""
        classes, sizes = labels.unique(return_counts=True)
        heads = {
            name: discriminant(robust_gaussians(rows, labels, MENDED_FRACTION).gaussians)
            for name, rows in levels.items()
        }
        heads = {name: Head(head.weight, head.bias + sizes.log()) for name, head in heads.items()}
        sample = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[:WEIGHTING_ROWS]
        return cls._weighted(classes, heads, levels, labels, sample)

    @classmethod
    def _weighted(
        cls, classes: Tensor, heads: dict[str, Head], levels: dict[str, Tensor], labels: Tensor, rows: Tensor
    ) -> Self:
        """The mixture's likelihood is concave in its weights, so EM from equal ones finds the best."""
        columns = torch.searchsorted(classes, labels[rows])[:, None]
        each = [head.logits(levels[name][rows]).softmax(dim=1).gather(1, columns) for name, head in heads.items()]
        likelihoods = torch.cat(each, dim=1) + 1e-10
        weights = likelihoods.new_full((len(heads),), 1 / len(heads))
        for _ in range(WEIGHTING_STEPS):
            weights = weights * (likelihoods / (likelihoods @ weights)[:, None]).mean(dim=0)
        return cls(classes, heads, weights)

    @full_precision()
    def probabilities(self, features: Features) -> Tensor:
        """Rows × `classes`. Gaussian posteriors are overconfident."""
        levels, shares = _matching(features, self.heads), zip(self.heads.items(), self.weights.tolist(), strict=True)
        first, *others = (head.logits(levels[name]).softmax(dim=1).mul_(share) for (name, head), share in shares)
        return sum(others, first)

    def predict(self, features: Features) -> Tensor:
        best = [self.probabilities(block).argmax(dim=1) for block in features.split(BLOCK_ROWS)]
        return self.classes[torch.cat(best).to(self.classes.device)]

    def export(self) -> tuple[list[str], storage.Tensors]:
        tensors = {"classes": self.classes, "weights": self.weights}
        for index, head in enumerate(self.heads.values()):
            tensors |= storage.nest(str(index), head._asdict())
        return list(self.heads), tensors

    @classmethod
    def restore(cls, levels: list[str], tensors: storage.Tensors) -> Self:
        heads = {name: Head(**storage.unnest(str(index), tensors)) for index, name in enumerate(levels)}
        return cls(tensors["classes"], heads, tensors["weights"])


def levels_of(features: Features) -> dict[str, Tensor]:
    """Logits count only where there is nothing else, since a model learns to give the labels it was trained on."""
    inner = {name: rows for name, rows in features.layers.items() if name != "style"}
    top = {} if features.embedding is None else {"embedding": features.embedding}
    return inner | top or dict([next(iter(features.matrices().items()))])


def _matching(features: Features, heads: dict[str, Head]) -> dict[str, Tensor]:
    levels = features.matrices() | features.layers
    widths = {name: head.weight.shape[1] for name, head in heads.items()}
    if any(name not in levels or levels[name].shape[1] != width for name, width in widths.items()):
        raise OodscopeError(
            f"The classifier was fitted on features of another shape: it needs the widths {widths}, but these "
            f"have {features.widths}. Take them from the same model, in the same way."
        )
    return levels


def _labels_of(features: Features, what: str) -> Tensor:
    if features.labels is None or not len(features):
        raise OodscopeError(f"The {what} features need rows with labels. Extract them from (inputs, labels).")
    if not (finite := features.finite()).all():
        rows = listing((~finite).nonzero()[:, 0].tolist())
        raise OodscopeError(f"The {what} features hold NaN or infinity, in the rows {rows}. Mend or remove those.")
    return features.labels.to(features.main.device)
