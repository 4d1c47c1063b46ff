"""A trained model that another learns from. It is only ever run in evaluation mode, without gradients."""

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import as_array
from oodscope.data.batches import Inputs
from oodscope.data.classes import Classes, require_agreement
from oodscope.errors import OodscopeError, listing
from oodscope.models.adapter import Adapter
from oodscope.models.extractor import Extractor
from oodscope.models.opening import adapter_for, is_model_file
from oodscope.models.pretrained.base import Pretrained
from oodscope.models.saved import TrainedModel
from oodscope.training.rows import Rows

CHECKED_BATCHES = 4
CHECKED_BATCH_SIZE = 64
REMEDY = "Give a teacher that was trained on the same classes"


@dataclass(frozen=True)
class Teacher:
    extractor: Extractor
    columns: Tensor
    """For each of the student's classes, the teacher's output."""

    @classmethod
    def of(cls, given: Any, student: Extractor, preprocess: Any, data: Rows, classes: Classes) -> Self:
        """Open what the user gave, and refuse it unless it knows the student's classes."""
        try:
            adapter = _adapter(given, preprocess, data.example, str(student.device))
            extractor = Extractor.examining(adapter, data.example, None, None, needed=False)
        except OodscopeError as error:
            raise OodscopeError(f"The teacher cannot be run on the training inputs. {error}") from error
        if not set(adapter.model.modules()).isdisjoint(student.model.modules()):
            extractor = copy.deepcopy(extractor)  # or it would change as the student learns
        extractor.anatomy = replace(extractor.anatomy, embedding=None, style=None)
        logits = extractor(data.example[:2]).logits if not adapter.is_encoder else None
        if logits is None:
            raise OodscopeError(f"The teacher gives embeddings, not class scores. {REMEDY}.")
        teacher = cls(extractor, _columns(adapter.classes, logits.shape[1], classes))
        teacher._require_skill(data, classes)
        return teacher

    @torch.no_grad()
    def __call__(self, inputs: Inputs) -> Tensor:
        """The logits for raw inputs, in the order of the student's classes."""
        logits = self.extractor(inputs).logits
        assert logits is not None
        return logits[:, self.columns]

    def _require_skill(self, data: Rows, classes: Classes) -> None:
        """A bare module does not name its classes, so only its answers can show that they are others."""
        portions = list(islice(data.epoch(CHECKED_BATCH_SIZE, 0, 0, 1), CHECKED_BATCHES))
        truth = classes.encode(np.concatenate([portion.labels for portion in portions]), "training data")
        answers = as_array(torch.cat([self(portion.inputs).argmax(dim=1) for portion in portions]))
        try:
            require_agreement(classes, truth, answers)
        except OodscopeError:
            raise OodscopeError(
                f"The teacher's answers do not match the labels: it is right on {(truth == answers).mean():.0%} of "
                f"{len(truth)} training rows. {REMEDY}, in this order: {listing(classes.names)}. Check that its "
                "weights are loaded, and that it takes the same inputs and preprocessing as the student."
            ) from None


def _adapter(given: Any, preprocess: Any, example: Inputs, device: str) -> Adapter:
    """With the teacher's own preprocessing if it brings any, and otherwise with the student's."""
    with suppress(OodscopeError):
        own = adapter_for(given, None, device)
        if isinstance(own, Pretrained) and not isinstance(example, Tensor):
            next(own.feeds(example))  # fails if no tokenizer or processor was saved with it
            return own
        if isinstance(given, TrainedModel) or is_model_file(given):
            return own
    return adapter_for(given, preprocess, device)


def _columns(names: tuple[str, ...] | None, outputs: int, classes: Classes) -> Tensor:
    count = len(classes.names)
    if outputs != count:
        raise OodscopeError(
            f"The teacher has {outputs} classes, but the student has {count} ({listing(classes.names)}). {REMEDY}."
        )
    known = [each for each in (classes.names, classes.aliases) if _are_names(each)]
    if names is None or not _are_names(names) or not known:
        return torch.arange(count)
    for own in known:
        columns = Classes(names, numbers_are_names=True).find(np.array(own))
        if sorted(columns) == list(range(count)):
            return torch.from_numpy(columns)
    raise OodscopeError(
        f"The teacher's classes are {listing(names)}, but the student's are {listing(known[-1])}. {REMEDY}. If "
        "only the names differ, give the student the teacher's, with classes= or --classes."
    )


def _are_names(names: tuple[str, ...]) -> bool:
    """Rather than the outputs' numbers, as in `3` or transformers' `LABEL_3`."""
    return any(name.removeprefix("LABEL_") != str(position) for position, name in enumerate(names))
