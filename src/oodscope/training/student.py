"""The model and its objectives as one module, whose output is the loss."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from oodscope.arrays import full_precision
from oodscope.data.batches import Inputs
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.training.objective import Objective, Outputs, Step, Training
from oodscope.training.rows import join


class Student(nn.Module):
    """Everything that the optimiser changes is used inside `forward`, as running in several processes requires."""

    def __init__(self, training: Training, objectives: Sequence[Objective]) -> None:
        super().__init__()
        self.model, self.extras = training.extractor.model, training.modules
        self._extractor = replace(training.extractor, keep_mode=True)
        self._objectives = objectives
        self._label_weight = math.prod(objective.label_weight for objective in objectives)
        roles = {Needs.EMBEDDING: "embedding", Needs.LAYERS: "style"}
        read = (role for need, role in roles.items() if any(need in objective.reads for objective in objectives))
        self._taps = {role: getattr(training.extractor.anatomy, role) for role in read}
        for role, tap in self._taps.items():
            if tap is None:
                raise OodscopeError(f"The recipe reads a {role} layer, but none was found. Name it with {role}_layer=.")

    def forward(self, step: Step, extra_inputs: Sequence[Inputs | None]) -> Tensor:
        joined = join([step.inputs, *(each for each in extra_inputs if each is not None)])
        with full_precision():
            for objective in self._objectives:
                joined = objective.changed(joined)
        outputs = self._outputs(joined)
        start = len(step.labels)
        own = outputs.rows(slice(start)) if len(outputs.logits) > start else outputs
        with full_precision():
            loss = self._label_weight * nn.functional.cross_entropy(own.logits, step.labels)
            for objective, inputs in zip(self._objectives, extra_inputs, strict=True):
                end = start + (0 if inputs is None else len(inputs))
                loss, start = loss + objective.loss(step, own, outputs.rows(slice(start, end))), end
        return loss

    def _outputs(self, inputs: Inputs) -> Outputs:
        feeds = list(self._extractor.adapter.feeds(inputs))
        parts = [self._extractor.outputs(feed, self._taps) for feed in feeds]
        if feeds[0].rows is None:
            return Outputs(parts[0])
        order = torch.tensor([row for feed in feeds for row in feed.rows or ()]).argsort()
        return Outputs({name: torch.cat([part[name] for part in parts])[order] for name in parts[0]})
