"""The fitted half of a guard: from a batch to its logits, novelty score and style score."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from oodscope import progress, storage
from oodscope.arrays import Array, as_array
from oodscope.data.batches import Inputs
from oodscope.detectors import Detector, ModelDetector
from oodscope.features import Features, Head
from oodscope.models.extractor import Extractor
from oodscope.models.fingerprint import Probe
from oodscope.models.view import View

HIGHEST_SCORE = float(np.finfo(np.float32).max)


@dataclass(eq=False)
class Scorer:
    detector: Detector
    style: Detector | None
    widths: dict[str, int]
    """Of the parts of `Features` that the guard reads."""
    head: Head | None
    """Gives the logits of embeddings that come without: the guard's own, or that of the stored features."""
    own_head: bool
    scaling: Tensor | None
    """The means and deviations that bring a table's columns to one scale."""
    tuning: str = ""
    """What the detector was tuned on, if that included negatives."""
    _device: torch.device | None = None

    @property
    def reruns_model(self) -> bool:
        return isinstance(self.detector, ModelDetector)

    def view(self, extractor: Extractor | None, probe: Probe) -> View | None:
        """The model as the detector sees it."""
        if extractor is None:
            return None
        self.to(extractor.device)
        return View.over(extractor, probe.low, probe.high, self.head if self.own_head else None)

    def complete(self, features: Features) -> Features:
        """The features as the detectors were fitted on them: scaled, and with logits."""
        if self.head is not None and (self.own_head or features.logits is None):
            features = features.matching({n: width for n, width in self.widths.items() if n != "logits"}, "guard")
            return with_head(scaled(features, self.scaling), self.head)
        return scaled(features.matching(self.widths, "guard"), self.scaling)

    def raw_novelty(self, features: Features, inputs: Inputs | None, model: View | None) -> Tensor:
        if isinstance(self.detector, ModelDetector) and isinstance(inputs, Tensor) and model is not None:
            return self.detector.score_inputs(inputs.to(model.device), features, model)
        return self.detector.score(features)

    def novelty(self, features: Features, inputs: Inputs | None, model: View | None) -> Array:
        return bounded(self.raw_novelty(features, inputs, model))

    def holdout_novelty(self, features: Features, inputs: list[Tensor], model: View | None) -> Array:
        if not self.reruns_model:
            return self.novelty(features, None, None)
        scores, start = [], 0
        for batch in progress.track(inputs, "Calibrating", len(features)):
            scores.append(self.novelty(features[start : start + len(batch)], batch, model))
            start += len(batch)
        return np.concatenate(scores)

    def shift(self, features: Features) -> Array | None:
        return None if self.style is None else bounded(self.style.score(features))

    def to(self, device: torch.device) -> None:
        if device != self._device:
            for detector in filter(None, (self.detector, self.style)):
                detector.to(device)
            self.head = self.head and Head(*(part.to(device) for part in self.head))
            self.scaling = None if self.scaling is None else self.scaling.to(device)
            self._device = device

    def export(self) -> tuple[storage.Json, storage.Tensors]:
        content: storage.Json = {"widths": self.widths, "own_head": self.own_head, "style": None}
        content["tuning"] = self.tuning
        tensors = {} if self.head is None else storage.nest("head", self.head._asdict())
        tensors |= {} if self.scaling is None else {"scaling": self.scaling}
        for role, detector in (("detector", self.detector), ("style", self.style)):
            if detector is not None:
                content[role], own = detector.export()
                tensors |= storage.nest(role, own)
        return content, tensors

    @classmethod
    def restore(cls, content: storage.Json, tensors: storage.Tensors) -> Self:
        def part(role: str) -> Detector:
            return Detector.restore(content[role], storage.unnest(role, tensors))

        head = Head(**parts) if (parts := storage.unnest("head", tensors)) else None
        style = None if content["style"] is None else part("style")
        scaling, tuning = tensors.get("scaling"), content.get("tuning", "")
        return cls(part("detector"), style, content["widths"], head, content["own_head"], scaling, tuning)


def scaling_of(columns: Tensor) -> Tensor:
    """The means and deviations of a table's columns. A constant one is scaled by its size."""
    deviation, mean = torch.std_mean(columns.double(), dim=0, correction=0)
    return torch.stack([mean, deviation.where(deviation > 1e-12 * mean.abs(), mean.abs().clamp_min(1))])


def scaled(features: Features, scaling: Tensor | None) -> Features:
    if scaling is None or features.embedding is None:
        return features
    mean, deviation = scaling.to(features.embedding.device)
    return Features(((features.embedding - mean) / deviation).float(), labels=features.labels)


def with_head(features: Features, head: Head) -> Features:
    assert features.embedding is not None
    logits = head.logits(features.embedding).to(features.embedding.dtype)
    return Features(features.embedding, logits, features.labels, head=head, layers=features.layers)


def bounded(scores: Tensor | Array) -> Array:
    """A finite input so extreme that its score overflows is as novel as can be."""
    return np.fmax(np.fmin(as_array(scores).astype(np.float64), HIGHEST_SCORE), -HIGHEST_SCORE)
