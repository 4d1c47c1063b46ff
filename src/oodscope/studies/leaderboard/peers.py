"""pytorch-ood's detectors at their defaults, on the same features, head and network as ours.

Each entry makes a fitted detector, as a function from a batch of features or raw inputs to scores.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from oodscope.arrays import Array, as_array
from oodscope.features import Features
from oodscope.models.saved import TrainedModel
from oodscope.training.hardware import own_randomness

Scorer: TypeAlias = Callable[[Any], Tensor]
Maker: TypeAlias = Callable[[], Scorer]

BATCH_ROWS = 256
MOST_RAW_ROWS = 20_000
"""Of the training set, for the detectors that run the network to be fitted."""
DICE_SPARSITY = 0.7  # it has no default; this is the paper's choice for ImageNet


def scores_of(name: str, maker: Maker, sets: Mapping[str, Any]) -> dict[str, Array]:
    """The rows of all sets are shuffled together, so that no batch tells which set it is from.

    OpenMax gets them in one batch, since it ignores each class that no row of a batch is predicted as.
    """
    parts: list[Any] = [each if isinstance(each, Tensor) else each.with_labels(None) for each in sets.values()]
    rows = torch.cat(parts) if isinstance(parts[0], Tensor) else Features.concatenate(parts)
    with own_randomness(0):
        score, order = maker(), torch.randperm(len(rows))
    batches = order.split(len(rows) if name == "OpenMax" else BATCH_ROWS)
    scores = np.concatenate([as_array(score(rows[batch])) for batch in batches])[order.argsort().numpy()]
    return dict(zip(sets, np.split(scores, np.cumsum([len(each) for each in parts])[:-1]), strict=True))


@dataclass
class OnFeatures:
    """The backbone is the identity, since its outputs are cached. The embedding serves as 1×1 feature maps."""

    library: Any
    train: Features
    holdout: Features

    @cached_property
    def _head(self) -> nn.Linear:
        assert self.train.head is not None
        classes, width = self.train.head.weight.shape
        head = nn.Linear(width, classes)
        head.load_state_dict(self.train.head._asdict())
        return head

    def makers(self) -> dict[str, Maker]:
        head, width = self._head, self._head.in_features
        embedding_options: dict[str, dict[str, Any]] = {
            **{name: {} for name in ("GMM", "KNN", "Mahalanobis", "RMD")},
            **{name: {"head": head} for name in ("fDBD", "LTS", "NCI", "NNGuide", "PNML", "SHE")},
            "DICE": {"w": head.weight, "b": head.bias, "p": DICE_SPARSITY},
            "ViM": {"w": head.weight, "b": head.bias, "d": width // 2},
        }
        on_logits = ("EnergyBased", "Entropy", "GEN", "KLMatching", "MaxLogit", "MaxSoftmax", "OpenMax")
        return {
            **{name: partial(self._on_logits, name, self.train) for name in on_logits},
            "TemperatureScaling": partial(self._on_logits, "TemperatureScaling", self.holdout),
            **{name: partial(self._on_embedding, name, **options) for name, options in embedding_options.items()},
            **{name: partial(self._on_maps, name) for name in ("ASH", "ReAct", "SCALE", "VRA")},
            **{name: partial(self._on_head_gradients, name) for name in ("GradNorm", "GradUncertainty")},
            "NACUE": self._coverage,
            **({"MultiMahalanobis": self._on_levels} if len(self.train.levels) > 1 else {}),
        }

    def _on_logits(self, name: str, rows: Features) -> Scorer:
        detector = getattr(self.library, name)(None).fit_logits(rows.logits, rows.labels)
        return lambda batch: detector.predict_logits(batch.logits)

    def _on_embedding(self, name: str, **options: Any) -> Scorer:
        detector = getattr(self.library, name)(None, **options).fit_features(self.train.main, self.train.labels)
        return lambda batch: detector.predict_features(batch.main)

    def _on_maps(self, name: str) -> Scorer:
        detector = getattr(self.library, name)(None, nn.Sequential(nn.Flatten(), self._head))
        detector.fit_feature_maps(self.train.main[..., None, None], self.train.labels)
        return lambda batch: detector.predict_feature_maps(batch.main[..., None, None])

    def _on_head_gradients(self, name: str) -> Scorer:
        detector = getattr(self.library, name)(self._head)
        return lambda batch: detector.predict(batch.main)

    def _coverage(self) -> Scorer:
        model = nn.Sequential(nn.Identity(), self._head)
        batches = [rows.clone().requires_grad_() for rows in self.train.main.split(BATCH_ROWS)]
        detector = self.library.NACUE(model, [model[0]]).fit(batches)
        return lambda batch: detector.predict(batch.main.clone().requires_grad_())

    def _on_levels(self) -> Scorer:
        levels = list(self.train.levels.values())
        detector = self.library.MultiMahalanobis([nn.Identity()] * len(levels))
        detector.fit_structured(levels, self.train.labels)
        return lambda batch: detector.predict_structured(list(batch.levels.values()))


class OnInputs:
    """For a reference network, which is a sequence of blocks that ends in its head."""

    def __init__(self, library: Any, model: TrainedModel, train: tuple[Tensor, Tensor], features: Features) -> None:
        self.library, self._model, self._features = library, model, features
        self.device = next(self._model.parameters()).device
        inputs, labels = (part[:MOST_RAW_ROWS].split(BATCH_ROWS) for part in train)
        self._batches = list(zip(inputs, labels, strict=True))
        first, *others = self._model.network.children()
        self._blocks = [nn.Sequential(_Step(model.preprocess), first), *others]
        self._map_blocks = sum(self._gives_maps(inputs[0][:2]))

    @torch.no_grad()
    def _gives_maps(self, rows: Tensor) -> Iterator[bool]:
        for block in self._blocks:
            rows = block(rows.to(self.device))
            yield rows.ndim == 4

    def makers(self) -> dict[str, Maker]:
        makers: dict[str, Maker] = {
            "ODIN": lambda: self._fitted(self.library.ODIN(self._model)),
            "MahalanobisODIN": self._perturbed_mahalanobis,
            "NACUE on blocks": lambda: self._fitted(self.library.NACUE(self._model, self._inner_blocks())),
        }
        if not self._map_blocks:
            return makers
        on_maps = {f"{name} on maps": partial(self._on_maps, name) for name in ("ASH", "ReAct", "SCALE", "VRA")}
        return makers | on_maps | {"RankFeat": partial(self._on_maps, "RankFeat"), "Gram": self._gram}

    def _inner_blocks(self) -> list[nn.Module]:
        return list(self._model.network.children())[1:-1]

    def _fitted(self, detector: Any) -> Scorer:
        detector.to(self.device).fit(self._batches)
        return lambda batch: detector.predict(batch.to(self.device))

    def _perturbed_mahalanobis(self) -> Scorer:
        encoder = copy.deepcopy(nn.Sequential(*self._blocks[:-1])).requires_grad_(False)  # it calls backward()
        detector = self.library.MahalanobisODIN(encoder)
        detector.fit_features(self._features.main, self._features.labels)
        return lambda batch: detector.predict(batch.to(self.device))

    def _on_maps(self, name: str) -> Scorer:
        backbone = nn.Sequential(*self._blocks[: self._map_blocks], _Step(Tensor.contiguous))  # they call view()
        return self._fitted(getattr(self.library, name)(backbone, nn.Sequential(*self._blocks[self._map_blocks :])))

    def _gram(self) -> Scorer:
        layers, head = self._blocks[: self._map_blocks], nn.Sequential(*self._blocks[self._map_blocks :])
        return self._fitted(self.library.Gram(head, layers, len(self._model.classes)))


class _Step(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs if self.function is None else self.function(inputs)
