"""Gram matrices (Sastry & Oore 2020, arXiv:1912.12510).

The forward pass reduces each layer to its `gram_sums`. The embedding stands for the last block, as a 1×1 map.
"""

from typing import cast

import torch
from torch import Tensor

from oodscope.detectors.base import Supplied, fitted
from oodscope.detectors.weighted import Layered
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.models.layers import Layers, as_text
from oodscope.models.reductions import gram_sums
from oodscope.stats.summary import Request, SampleOf, Summary

FLOOR = 1e-6
HELD_OUT = 0.1


class Gram(Layered, name="gram", needs=Needs.LOGITS | Needs.EMBEDDING | Needs.LAYERS):
    """How far each layer's Gram sums leave the range seen for the predicted class (Sastry & Oore 2020)."""

    rows: int = 10_000
    """The most training rows that set the ranges. With hundreds of classes, give more."""

    lowest: Tensor = fitted()
    highest: Tensor = fitted()
    """Classes × the entries of all layers."""
    usual: Tensor = fitted()
    """Each layer's mean deviation on rows that did not set the ranges."""

    def _check_options(self) -> None:
        super()._check_options()
        self._require_number("rows", 10, whole=True)

    def layers_wanted(self) -> Layers:
        return f"{as_text(self.layers)}:gram"

    def requests(self, available: Needs) -> list[Request]:
        return [SampleOf(self.rows)]

    def _fit(self, summary: Summary) -> None:
        sample = summary.samples[SampleOf(self.rows)]
        order = torch.randperm(len(sample), generator=torch.Generator().manual_seed(0)).to(sample.main.device)
        held_out, setting = (cast(Supplied, sample[rows]) for rows in order.tensor_split([int(HELD_OUT * len(order))]))
        sums, classes = torch.cat(_sums(setting), dim=1), setting.logits.argmax(dim=1)
        shape, places = (setting.logits.shape[1], -1), classes[:, None].expand_as(sums)
        # A class that is never predicted keeps the range of all.
        self.lowest = sums.amin(dim=0).expand(shape).scatter_reduce(0, places, sums, "amin", include_self=False)
        self.highest = sums.amax(dim=0).expand(shape).scatter_reduce(0, places, sums, "amax", include_self=False)
        usual = self._deviations(held_out).mean(dim=0)
        self.usual = usual.where(usual > FLOOR, 1)

    def _score(self, features: Supplied) -> Tensor:
        return (self._deviations(features) / self.usual).sum(dim=1)

    def _deviations(self, features: Supplied) -> Tensor:
        """Rows × layers."""
        layers, classes = _sums(features), features.logits.argmax(dim=1)
        sums = torch.cat(layers, dim=1)
        nearest = sums.clamp(self.lowest[classes], self.highest[classes])
        shares = (sums - nearest).abs_() / nearest.abs().clamp_min_(FLOOR)
        return torch.stack([part.sum(dim=1) for part in shares.split([each.shape[1] for each in layers], 1)], dim=1)


def _sums(features: Supplied) -> list[Tensor]:
    inner = [name for name in features.levels if name != "embedding"]
    reduced = [features.levels[name] for name in inner if name.endswith(":gram")]
    if inner and not reduced:
        raise OodscopeError('`gram` reads Gram sums, not the means of layers. Extract with layers="stages:gram".')
    return [*reduced, gram_sums(features.embedding[:, :, None])]
