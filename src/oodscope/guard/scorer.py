"""The fitted half of a guard: from a batch to its logits, novelty score and style score."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from oodscope import progress, storage
from oodscope.arrays import Array
from oodscope.detectors import Detector, ModelDetector
from oodscope.features import Features, Head
from oodscope.guard.holdout import Holdout
from oodscope.models.extractor import Extractor
from oodscope.stats.moments import Gaussians

HIGHEST_SCORE = float(np.finfo(np.float32).max)


@dataclass
class Scorer:
    detector: Detector
    style: Detector | None
    widths: dict[str, int]
    """Of the parts of `Features` that the guard reads."""
    stand_in: Head | None
    """The classifier for embeddings that come with labels but no logits."""
    _device: torch.device | None = None

    @property
    def reruns_model(self) -> bool:
        return isinstance(self.detector, ModelDetector)

    def logits(self, features: Features) -> Tensor | None:
        features = features.matching(self.widths, "guard")
        if self.stand_in is None or features.embedding is None:
            return features.logits
        return self.stand_in.logits(features.embedding)

    def novelty(self, features: Features, inputs: Tensor | None, extractor: Extractor | None) -> Array:
        if isinstance(self.detector, ModelDetector) and inputs is not None and extractor is not None:
            return _bounded(self.detector.score_inputs(inputs.to(extractor.device), extractor.logits))
        return _bounded(self.detector.score(features))

    def holdout_novelty(self, holdout: Holdout, extractor: Extractor | None) -> Array:
        if not holdout.inputs:
            return self.novelty(holdout.features, None, None)
        batches = progress.track(holdout.inputs, "Calibrating", len(holdout))
        return np.concatenate([self.novelty(holdout.features, inputs, extractor) for inputs in batches])

    def shift(self, features: Features) -> Array | None:
        return None if self.style is None else _bounded(self.style.score(features))

    def to(self, device: torch.device) -> None:
        if device != self._device:
            for detector in filter(None, (self.detector, self.style)):
                detector.to(device)
            self._device = device

    def export(self) -> tuple[storage.Json, storage.Tensors]:
        content: storage.Json = {"widths": self.widths, "style": None}
        tensors = {} if self.stand_in is None else storage.nest("stand_in", self.stand_in._asdict())
        for role, detector in (("detector", self.detector), ("style", self.style)):
            if detector is not None:
                content[role], own = detector.export()
                tensors |= storage.nest(role, own)
        return content, tensors

    @classmethod
    def restore(cls, content: storage.Json, tensors: storage.Tensors) -> Self:
        def part(role: str) -> Detector:
            return Detector.restore(content[role], storage.unnest(role, tensors))

        stand_in = storage.unnest("stand_in", tensors)
        style = None if content["style"] is None else part("style")
        return cls(part("detector"), style, content["widths"], Head(**stand_in) if stand_in else None)


def gaussian_classifier(gaussians: Gaussians, classes: int) -> Head:
    """Linear discriminant analysis with equal priors. A class with no rows is never predicted."""
    whitening = gaussians.whitening()
    means = (gaussians.means - gaussians.centre) @ whitening
    weight = means @ whitening.T
    bias = -means.square().sum(dim=1) / 2 - weight @ gaussians.centre
    # The whitened means average to zero, so the best class never scores below the lowest class's offset.
    absent = float(-means.square().sum(dim=1).max() / 2) - 50
    return Head(
        weight.new_zeros(classes, weight.shape[1]).index_copy_(0, gaussians.labels, weight),
        bias.new_full((classes,), absent).index_copy_(0, gaussians.labels, bias),
    )


def _bounded(scores: Tensor) -> Array:
    """A finite input so extreme that its score overflows is as novel as can be."""
    values = scores.detach().cpu().numpy().astype(np.float64)
    return np.fmin(values, HIGHEST_SCORE).clip(min=-HIGHEST_SCORE)
