"""What the loop minimises: the cross-entropy of the labels, and any objectives that add to it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from oodscope.data.batches import Inputs
from oodscope.data.classes import Classes
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.models.borrowing import call
from oodscope.models.extractor import Extractor
from oodscope.training.rows import Rows
from oodscope.training.settings import Settings
from oodscope.training.teacher import Teacher


class Step(NamedTuple):
    inputs: Inputs
    """Raw and augmented. Tensors are on the model's device."""
    labels: Tensor
    """Class indices."""
    progress: float
    """The share of the training that is done."""


class Outputs(dict[str, Tensor]):
    """The differentiable results of one forward pass: the logits, and what else the objectives read."""

    @property
    def logits(self) -> Tensor:
        return self["logits"]

    @property
    def embedding(self) -> Tensor:
        return self["embedding"]

    @property
    def style(self) -> Tensor:
        return self["style"]

    def rows(self, rows: slice | Tensor) -> "Outputs":
        return Outputs({name: values[rows] for name, values in self.items()})


@dataclass
class Training:
    """One run, as its objectives see it."""

    extractor: Extractor
    """The model. Called directly, it runs in evaluation mode."""
    data: Rows
    classes: Classes
    settings: Settings
    augment: Callable[[Tensor], Tensor] | None = None
    outliers: Rows | None = None
    teacher: Teacher | None = None
    modules: nn.ModuleList = field(default_factory=nn.ModuleList)
    """An objective appends its own layers and buffers, to be trained and checkpointed with the model."""
    side_learners: list[tuple[nn.Module, torch.optim.Optimizer]] = field(default_factory=list)
    """An objective appends networks that it steps itself, in `extra_inputs`. They are checkpointed, and their
    gradients are averaged over the processes."""

    def augmented(self, inputs: Inputs) -> Inputs:
        """On the model's device, and randomly changed."""
        if not isinstance(inputs, Tensor):
            if self.augment is not None:
                raise OodscopeError("Augmenting needs tensors, but this model takes raw inputs. Leave it out.")
            return inputs
        placed = inputs.to(self.extractor.device)
        changed: Tensor = placed if self.augment is None else call(self.augment, placed, "augmentation")
        return changed


class Objective:
    """A term of the loss. The loop minimises the sum of the terms, and of the labels' cross-entropy times the
    product of their `label_weight`s."""

    reads: ClassVar[Needs] = Needs.LOGITS
    """`EMBEDDING` and `LAYERS` add the embedding and the style statistics to the `Outputs`."""

    @property
    def label_weight(self) -> float:
        return 1.0

    def begin(self, training: Training) -> None:
        """Check, fit or build what is needed. It is seeded, and also runs before a checkpoint is restored."""

    def extra_inputs(self, step: Step) -> Inputs | None:
        """Raw inputs to join the step's own in one forward pass, so that all share their batch statistics."""
        return None

    def changed(self, inputs: Inputs) -> Inputs:
        """What the model is given in place of these raw inputs: the step's own, then every objective's extra ones."""
        return inputs

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor | float:
        """From the outputs for the step's inputs, and for this objective's extra ones."""
        return 0.0

    def end(self, training: Training) -> None:
        """After the last step, in the first process alone."""
