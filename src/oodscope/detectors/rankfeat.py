"""RankFeat (Song, Sebe & Wang 2022, arXiv:2209.08590)."""

import torch
from torch import Tensor

from oodscope.detectors._rerunning import ModelDetector
from oodscope.detectors.base import fitted
from oodscope.errors import OodscopeError
from oodscope.features import Features, Needs
from oodscope.models.layers import Layers
from oodscope.models.reductions import without_rank_one
from oodscope.models.view import View, agree


class RankFeat(ModelDetector, name="rankfeat", needs=Needs.LOGITS | Needs.LAYERS | Needs.GRADIENTS):
    """`energy` after the leading singular component is removed from a late map (Song et al. 2022)."""

    layer: str | None = None
    """The module whose output is edited. By default the last that gives channels × positions."""

    averaged: Tensor = fitted()
    """Whether the map is only averaged on its way to the head, as in a ResNet. The model then runs once."""

    def _check_options(self) -> None:
        if self.layer is not None and "+" in (name := str(self.layer)):
            raise OodscopeError(f"`layer` of `rankfeat` must name one module, not `{name}`.")

    def layers_wanted(self) -> Layers:
        return f"{'last-map' if self.layer is None else self.layer}:rankfeat"

    def inputs_wanted(self, example: Tensor) -> int:
        return 1

    @torch.no_grad()
    def fit_inputs(self, inputs: Tensor, model: View) -> None:
        logits, shortcut = _rerun(inputs, model), _shortcut(model.features(inputs), model)
        self.averaged = torch.tensor(shortcut is not None and agree(shortcut, logits))

    @torch.no_grad()
    def score_inputs(self, inputs: Tensor, features: Features, model: View) -> Tensor:
        shortcut = _shortcut(features, model) if self.averaged else None
        return -(_rerun(inputs, model) if shortcut is None else shortcut).logsumexp(dim=1)


def _shortcut(features: Features, model: View) -> Tensor | None:
    head, mean = model.last_layer, features.levels[model.level_names[0]]
    return head.logits(mean.to(model.device)) if head is not None and head.weight.shape[1] == mean.shape[1] else None


def _rerun(inputs: Tensor, model: View) -> Tensor:
    tap = model.extractor.anatomy.layers[0]

    def edit(maps: Tensor) -> Tensor:
        if 1 in maps.shape[1:]:
            raise OodscopeError(f"`rankfeat` needs channels × positions, but {tap} is a vector. Name an earlier layer.")
        return without_rank_one(maps)

    return model.logits_after(inputs, tap, edit)
