"""Passing data through a model batch by batch, keeping track of the rows that are invalid."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oodscope import progress
from oodscope.arrays import Array, finite_rows
from oodscope.data.batches import Batch, Reading, Source
from oodscope.data.opening import open_data
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.models.anatomy import CONVOLUTIONS
from oodscope.models.borrowing import placement, unwrap
from oodscope.models.extractor import Extractor, Preprocess
from oodscope.models.normalize import Normalize


@dataclass
class Observation:
    """A batch with its features. Invalid rows hold harmless stand-ins, so they cannot affect the others."""

    features: Features
    inputs: Tensor | None
    """None where the data was features already."""
    labels: Array | None
    names: Array
    invalid: dict[int, str]
    """The reason for each invalid row."""

    def __len__(self) -> int:
        return len(self.names)

    def require_valid(self, what: str) -> None:
        if self.invalid:
            row = min(self.invalid)
            raise OodscopeError(
                f"In the {what}, input {self.names[row]} {self.invalid[row]}. Mend or remove such inputs."
            )


def observe(extractor: Extractor | None, source: Source, title: str) -> Iterator[Observation]:
    """With no extractor, the data must be `Features`, or bare rows that are taken as embeddings."""
    start = 0
    for batch in progress.track(source.batches, title, source.rows):
        names = np.arange(start, start + len(batch)) if batch.names is None else batch.names
        start += len(batch)
        invalid = dict(batch.unreadable)
        if isinstance(batch.inputs, Features) or extractor is None:
            inputs, features = None, _stored(batch.inputs)
            reason = "holds NaN or infinity"
        else:
            inputs = batch.inputs
            if _note_invalid(invalid, finite_rows(inputs), "holds NaN or infinity"):
                inputs = inputs.nan_to_num(0, 0, 0)
            features = extractor(inputs)
            reason = "makes the model give NaN or infinity"
        if _note_invalid(invalid, features.finite(), reason):
            features = features.map(lambda values: values.nan_to_num(0, 0, 0))
        yield Observation(features, inputs, batch.labels, names, invalid)


def _note_invalid(invalid: dict[int, str], finite: Tensor, reason: str) -> bool:
    rows = np.flatnonzero(~finite.numpy()).tolist()
    for row in rows:
        invalid.setdefault(row, reason)
    return bool(rows)


def _stored(inputs: Tensor | Features) -> Features:
    if isinstance(inputs, Features):
        return inputs
    if inputs.ndim != 2:
        raise OodscopeError(
            f"Inputs of shape {tuple(inputs.shape[1:])} need a model (--model on the command line). "
            "With no model, data must be Features, or one embedding a row."
        )
    return Features(inputs)


def first_reading(
    model: nn.Module | None,
    preprocess: Preprocess | None,
    image_size: int | tuple[int, int] | None,
    batch_size: int | None,
) -> Reading:
    """How to read data for a model, before any input has been seen."""
    size = (image_size, image_size) if isinstance(image_size, int) else image_size
    if size is not None and (len(size) != 2 or min(size) < 1):
        raise OodscopeError(f"The image size must be positive, one number or (height, width), not {size}.")
    if model is None:
        return Reading(batch_size, size=size)
    first = next((module for module in model.modules() if isinstance(module, CONVOLUTIONS)), None)
    # Other preprocessing may change the channels, and then the first layer says nothing of the files.
    direct = preprocess is None or isinstance(preprocess, Normalize)
    channels = first.in_channels if direct and first is not None and first.in_channels in (1, 3) else None
    return Reading(batch_size, placement(model)[0].type, channels, size)


def first_batch(source: Source, what: str) -> Batch:
    batch = source.peek()
    if batch is None:
        raise OodscopeError(f"The {what} is empty. Give at least one input (a generator can be read only once).")
    return batch


def extract(
    model: nn.Module,
    data: Any,
    *,
    preprocess: Preprocess | None = None,
    embedding_layer: str | None = None,
    style_layer: str | None = None,
    image_size: int | tuple[int, int] | None = None,
    batch_size: int | None = None,
) -> Features:
    """The embedding, logits, head and style statistics of `data`, from one forward pass.

    The options are those of `fit`. An invalid input keeps its row, filled with NaN. The result is on the CPU.
    """
    model = unwrap(model)
    source = open_data(data, first_reading(model, preprocess, image_size, batch_size))
    first = first_batch(source, "data")
    extractor = Extractor.examining(model, preprocess, first, embedding_layer, style_layer, needs_embedding=True)
    batches, labels = [], []
    for seen in observe(extractor, source, "Extracting"):
        batches.append(seen.features.to("cpu"))
        for values in batches[-1].matrices().values():
            values[list(seen.invalid)] = torch.nan
        if seen.labels is not None:
            labels.append(seen.labels)
    features = Features.concatenate(batches)
    return features.with_labels(np.concatenate(labels), source.classes) if labels else features
