"""`Adapter`: how a model is given its inputs. This one serves any module; pretrained kinds extend it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import torch
from torch import Tensor, nn

from oodscope.data.batches import Columns, Inputs
from oodscope.data.items import MASK, Items, Kind, stacked
from oodscope.errors import OodscopeError
from oodscope.models.borrowing import borrowed, call, on_cpu, placement
from oodscope.models.twin import evaluated

Preprocess: TypeAlias = Callable[[Tensor], Tensor]
Row: TypeAlias = dict[str, Tensor]

POSITIONS = {"cpu": 1024}  # tokens in one forward pass: a CPU is fastest while they fit its cache
OTHER_POSITIONS = 16_384
PADDING_SHARE = 0.1


@dataclass(frozen=True)
class Feed:
    """What goes into one forward pass."""

    tensors: Tensor | Row
    rows: list[int] | None = None
    """Which of the batch's rows these are; None for all, in order."""
    filled: Tensor | None = None
    """The share of each sequence, from its start, that is not padding; None for inputs of a fixed size."""

    @classmethod
    def of(cls, tensors: Row, rows: list[int] | None = None) -> Self:
        """From a dictionary batch that is padded on the right, if at all."""
        mask = tensors.get(MASK)
        return cls(tensors, rows, mask.cpu().double().mean(dim=1) if mask is not None and mask.ndim == 2 else None)

    @property
    def main(self) -> Tensor:
        return self.tensors if isinstance(self.tensors, Tensor) else next(iter(self.tensors.values()))

    @property
    def count(self) -> int:
        return len(self.main)


def position_weights(filled: Tensor | None, maps: Tensor) -> Tensor:
    """N×1×positions weights that average N×C×positions maps over what is not padding."""
    positions = maps.shape[2]
    kept = torch.full((len(maps),), positions) if filled is None else (filled * positions).round().clamp_min(1)
    weights = (torch.arange(positions) < kept[:, None]) / kept[:, None]
    return weights[:, None].to(maps.device, torch.promote_types(maps.dtype, torch.float32), non_blocking=True)


class Adapter:
    kind: Kind | Literal["tensor"] = "tensor"
    is_encoder = False
    """Whether `run` gives an embedding, and no class scores."""
    classes: tuple[str, ...] | None = None
    hub_name: str | None = None
    image_shape: tuple[int, ...] | None = None
    """Channels, height and width, where the model says what it was trained on."""
    columns: Columns | None = None
    """Likewise, of a table."""
    padding_token: int | None = 0

    def __init__(self, model: nn.Module, preprocess: Preprocess | None = None) -> None:
        self.model, self.preprocess = model, preprocess

    def evaluated(self) -> Self:
        """For a pass in evaluation mode, which other threads that use the model must not notice."""
        return self._around(evaluated(self.model))

    def on_cpu(self) -> Self:
        other = copy(self._around(on_cpu(self.model)))
        other.preprocess = on_cpu(self.preprocess) if isinstance(self.preprocess, nn.Module) else self.preprocess
        return other

    def _around(self, model: nn.Module) -> Self:
        if model is self.model:
            return self
        other = copy(self)
        other.model = model
        return other

    def encode(self, items: Items) -> list[Row]:
        """The model's own preprocessing, of each input alone."""
        raise OodscopeError(
            f"The data holds {items.kind} inputs, but this model takes tensors. Use a transformers, timm or "
            "sentence-transformers model, which brings its own preprocessing, or pass tensors."
        )

    def run(self, feed: Feed) -> Any:
        return call(self._forward, feed.tensors, "model")

    def _forward(self, tensors: Tensor | Row) -> Any:
        if isinstance(tensors, Tensor):
            return self.model(tensors)
        parameters = inspect.signature(self.model.forward).parameters
        if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            return self.model(**tensors)
        named = {name: values for name, values in tensors.items() if name in parameters}
        return self.model(**named) if named else self.model(tensors)

    def feeds(self, inputs: Inputs) -> Iterator[Feed]:
        if isinstance(inputs, Tensor):
            yield Feed(self._prepared(inputs))
            return
        rows, (device, dtype) = self.rows_of(inputs), placement(self.model)
        for group in self._groups(rows, device):
            feed = Feed.of(tensors := self.stack([rows[index] for index in group]), group)
            placed = {name: t.to(device, dtype if t.is_floating_point() else None) for name, t in tensors.items()}
            yield replace(feed, tensors=placed)

    def rows_of(self, items: Items) -> list[Row]:
        if items.kind not in ("encoded", self.kind) and self.kind != "tensor":
            raise OodscopeError(f"The data holds {items.kind} inputs, but this model takes {self.kind}. Check both.")
        return items.values if items.kind == "encoded" else self.encode(items)

    def stack(self, rows: list[Row]) -> Row:
        return stacked(rows, {"input_ids": self.padding_token or 0})

    def may_pad(self, row: Row) -> bool:
        return self.padding_token is not None and MASK in row and "input_ids" in row

    def _groups(self, rows: list[Row], device: torch.device) -> Iterator[list[int]]:
        """Rows of one shape; or masked tokens of similar length, so that little of a pass is padding."""
        mains = [next(iter(row.values())) for row in rows]
        pads = self.may_pad(rows[0])
        positions = POSITIONS.get(device.type, OTHER_POSITIONS)
        budget = positions if "input_ids" in rows[0] else positions * 1024
        group: list[int] = []
        for index in sorted(range(len(rows)), key=lambda index: mains[index].shape, reverse=True):
            longest = mains[group[0] if group else index]
            near = pads and mains[index].numel() >= (1 - PADDING_SHARE) * longest.numel()
            if group and (
                (len(group) + 1) * longest.numel() > budget or not (near or mains[index].shape == longest.shape)
            ):
                yield group
                group = []
            group.append(index)
            if self.padding_token is None:  # such models refuse any batch
                yield group
                group = []
        if group:
            yield group

    def _prepared(self, inputs: Tensor) -> Tensor:
        """Copied, in case the preprocessing or the model works in place."""
        device, dtype = placement(self.model)
        wide = torch.promote_types(dtype, torch.float32) if inputs.is_floating_point() else None
        prepared = inputs.to(device, wide, copy=True)
        if (step := self.preprocess) is not None:
            step = evaluated(step) if isinstance(step, nn.Module) else step
            with borrowed(step) if isinstance(step, nn.Module) else nullcontext():
                prepared = call(step, prepared, "preprocessing")
            if not isinstance(prepared, Tensor) or prepared.shape[:1] != inputs.shape[:1]:
                raise OodscopeError(
                    f"For inputs of shape {tuple(inputs.shape)}, preprocess must return a tensor with as many rows, "
                    f"not {getattr(prepared, 'shape', type(prepared).__name__)}. Check the inputs' shape."
                )
        return prepared.to(device, dtype if prepared.is_floating_point() else None)

    def style(self, statistics: Tensor, feed: Feed) -> Tensor:
        """The style signal, from the first layer's channel statistics."""
        return statistics
