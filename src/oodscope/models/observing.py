"""Passing data through a model batch by batch, keeping track of the rows that are invalid."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

from oodscope.arrays import Array, finite_rows, joined_labels
from oodscope.data.batches import Batch, Inputs, Source
from oodscope.data.items import Items
from oodscope.data.sharing import own_batches
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.models.extractor import Extractor


@dataclass
class Arrival:
    """A batch in its place in the data, before any model has seen it."""

    inputs: Inputs | None
    """None where the data was features already."""
    labels: Array | None
    names: Array
    start: int
    """The position of its first row in the data."""
    invalid: dict[int, str]
    """The reason for each invalid row."""

    @staticmethod
    def of(batch: Batch, start: int) -> "Arrival":
        inputs = None if isinstance(batch.inputs, Features) else batch.inputs
        names = np.arange(start, start + len(batch)) if batch.names is None else batch.names
        return Arrival(inputs, batch.labels, names, start, dict(batch.unreadable))

    def __len__(self) -> int:
        return len(self.names)

    def note_invalid(self, finite: Tensor, reason: str = "holds NaN or infinity") -> bool:
        rows = np.flatnonzero(~finite.numpy()).tolist()
        for row in rows:
            self.invalid.setdefault(row, reason)
        return bool(rows)

    def require_valid(self, what: str) -> Self:
        if self.invalid:
            row = min(self.invalid)
            name = self.names[row] if str(self.names[row]).strip() else self.start + row
            raise OodscopeError(f"In the {what}, input {name} {self.invalid[row]}. Mend or remove such inputs.")
        if self.labels is not None and self.labels.dtype.kind == "U" and (self.labels == "").any():
            raise OodscopeError(
                f"In the {what}, input {self.names[int((self.labels == '').argmax())]} has no label. Fill in the "
                "label column, or move every file into the folder of its class; or give --no-labels."
            )
        return self


@dataclass
class Observation(Arrival):
    """With its features. Invalid rows hold harmless stand-ins, so they cannot affect the others."""

    features: Features
    screened: bool = False

    def screen(self) -> Self:
        """Note the rows whose features are not finite, and put stand-ins there."""
        reason = "holds NaN or infinity" if self.inputs is None else "makes the model give NaN or infinity"
        if self.note_invalid(self.features.finite(), reason):
            self.features = self.features.map(lambda values: values.nan_to_num(0, 0, 0))
        self.screened = True
        return self


def observe(
    extractor: Extractor | None, source: Source, title: str, raw_only: bool = False, screen: bool = True
) -> Iterator[Observation]:
    """With no extractor, the data must be `Features`, or bare rows that are taken as embeddings.

    `raw_only` refuses features in place of a model's inputs, as they could not be matched with its training rows.
    Without `screen`, a model's features are left for the caller to screen, since that waits for a GPU.
    """
    for start, batch in own_batches(source, title):
        come = Arrival.of(batch, start)
        if raw_only and extractor is not None and isinstance(batch.inputs, Features):
            raise OodscopeError("A holdout for a model must be raw inputs, as the training data is, not features.")
        if isinstance(batch.inputs, Features) or extractor is None:
            inputs, features = None, _stored(batch.inputs)
        else:
            inputs = batch.inputs
            if isinstance(inputs, Tensor) and come.note_invalid(finite_rows(inputs)):
                inputs = inputs.nan_to_num(0, 0, 0)
            features = extractor(inputs)
        seen = Observation(inputs, come.labels, come.names, start, come.invalid, features)
        yield seen.screen() if screen or inputs is None else seen


def joined_features(observations: Iterable[Observation], classes: Sequence[str] | None) -> Features:
    """On the CPU, with their labels. An invalid input keeps its row, filled with NaN."""
    batches, labels = [], []
    for seen in observations:
        batches.append(seen.features.map(lambda values: values.to("cpu", copy=True)))
        for values in batches[-1].matrices().values():
            values[list(seen.invalid)] = np.nan
        labels.append(seen.labels)
    features, joined = Features.concatenate(batches), joined_labels(labels)
    return features if joined is None else features.with_labels(joined, classes)


def _stored(inputs: Inputs | Features) -> Features:
    if isinstance(inputs, Features):
        return inputs
    if isinstance(inputs, Items) or inputs.ndim != 2:
        given = f"{inputs.kind} inputs" if isinstance(inputs, Items) else f"inputs of shape {tuple(inputs.shape[1:])}"
        raise OodscopeError(
            f"The data holds {given}, which need a model (--model on the command line). "
            "With no model, data must be Features, or one row of numbers an input."
        )
    return Features(inputs)


def first_batch(source: Source, what: str) -> Batch:
    batch = source.peek()
    if batch is None:
        raise OodscopeError(f"The {what} is empty. Give at least one input (a generator can be read only once).")
    return batch
