"""The record of one forward pass: which modules ran, and where a tensor can be tapped."""

import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from oodscope.arrays import channel_statistics
from oodscope.errors import OodscopeError
from oodscope.models.adapter import position_weights
from oodscope.models.borrowing import output_parts
from oodscope.models.reductions import REDUCTIONS

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
WEIGHTED = (*CONVOLUTIONS, nn.Linear, nn.Embedding)
HEADS_TRIED = 16

Pooling = Literal["mean", "first", "last", "gram", "rankfeat"]


@dataclass(frozen=True)
class Tap:
    """A place in the forward pass, and how to read the tensor there."""

    module: str
    call: int
    """Which run of the module, counted from 0, as a module may be used more than once."""
    side: Literal["input", "output"]
    channels_first: bool
    pooling: Pooling = "mean"

    @property
    def name(self) -> str:
        """Its key in `Features.layers`, where two names are taken already."""
        numbered = self.call or self.module in ("style", "embedding")
        place = self.module + (f"#{self.call}" if numbered else "") + (":input" if self.side == "input" else "")
        return place + (f":{self.pooling}" if self.pooling in REDUCTIONS else "")

    def maps(self, values: Tensor) -> Tensor:
        """The tensor as N×C×positions."""
        values = values if self.channels_first else values.movedim(-1, 1)
        return values.reshape(*values.shape[:2], -1)

    def vectors(self, values: Tensor, filled: Tensor | None = None) -> Tensor:
        """One vector per input; a copy, since later layers may work in place. See `Feed` for `filled`."""
        maps = self.maps(values)
        if self.pooling in REDUCTIONS:
            return REDUCTIONS[self.pooling](maps if filled is None else maps * (position_weights(filled, maps) > 0))
        wide = torch.promote_types(maps.dtype, torch.float32)
        if self.pooling == "first" or maps.shape[2] == 1:
            return maps[:, :, 0].to(wide, copy=True)
        if self.pooling == "mean" and filled is None:
            return maps.mean(dim=2, dtype=wide)
        weights = position_weights(filled, maps)
        if self.pooling == "last":
            return maps[torch.arange(len(maps)), :, (weights[:, 0] > 0).sum(dim=1) - 1].to(wide)
        return (maps * weights).sum(dim=2, dtype=wide)

    def style(self, values: Tensor, filled: Tensor | None) -> Tensor:
        """Each channel's mean and deviation, over the positions that are not padding."""
        maps = self.maps(values)
        if filled is None or values.ndim != 3:
            return channel_statistics(maps)
        weights = position_weights(filled, maps)
        mean = (maps * weights).sum(dim=2, keepdim=True)
        return torch.cat([mean[:, :, 0], (((maps - mean).square() * weights).sum(dim=2) + 1e-6).sqrt()], dim=1)

    def __str__(self) -> str:
        return f"the {self.side} of `{self.module}`" if self.module else f"the model's {self.side}"


@dataclass(eq=False)
class Run:
    """One run of one module."""

    name: str
    module: nn.Module
    call: int
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    channels_first: bool

    @property
    def width(self) -> int:
        return self.output_shape[1 if self.channels_first else -1]

    def tap(self, side: Literal["input", "output"]) -> Tap:
        return Tap(self.name, self.call, side, self.channels_first)


@dataclass
class Trace:
    model: nn.Module
    rows: int
    runs: list[Run] = field(default_factory=list)
    """In the order in which they ended, so a module follows its children."""
    heads: deque[tuple[Run, Tensor, Tensor]] = field(default_factory=lambda: deque(maxlen=HEADS_TRIED))
    readers: list[Run] = field(default_factory=list)
    """The runs of weighted layers that were the first to read their float input, which a shortcut is not."""
    _read: list[weakref.ref[Tensor]] = field(default_factory=list)
    _last_weighted: Run | None = None

    def record(self, name: str, module: nn.Module, call: int, given: Any, output: Any) -> None:
        output = output_parts(output)[0]
        if not isinstance(output, Tensor) or output.is_nested or output.ndim < 2 or len(output) != self.rows:
            return
        weighted, shape = isinstance(module, WEIGHTED), tuple(output.shape)
        channels_first = isinstance(module, CONVOLUTIONS) if weighted else self._channels_first(shape)
        run = Run(name, module, call, tuple(given.shape) if _is_dense(given) else (), shape, channels_first)
        self.runs.append(run)
        if weighted:
            self._last_weighted = run
        if weighted and _is_dense(given) and given.is_floating_point() and all(t() is not given for t in self._read):
            self._read.append(weakref.ref(given))
            self.readers.append(run)
        if _is_linear(module):
            self.heads.append((run, given.clone(), output.clone()))

    def _channels_first(self, shape: tuple[int, ...]) -> bool:
        """The channel axis is the one as long as the last weighted layer's, if just one is."""
        last = self._last_weighted
        if last is None:
            return False
        same_positions = last.channels_first and shape[2:] == last.output_shape[2:]
        unclear = (shape[1] == last.width) == (shape[-1] == last.width)
        return last.channels_first if same_positions or unclear else shape[1] == last.width

    def chosen(self, name: str) -> Tap:
        runs = [run for run in self.runs if run.name == name]
        if not runs:
            raise OodscopeError(f"The model runs no layer `{name}` that gives a row per input. {self.choices()}")
        return runs[-1].tap("output")

    def choices(self) -> str:
        shapes = {run.name: f"{type(run.module).__name__} {run.output_shape[1:]}" for run in self.runs if run.name}
        if not shapes:
            return "This model shows no layers (TorchScript hides them): pass the original nn.Module."
        return "The layers, in order:\n" + "\n".join(f"  {name}: {shape}" for name, shape in shapes.items())


def _is_dense(values: object) -> bool:
    return isinstance(values, Tensor) and not values.is_nested


def _is_linear(module: nn.Module) -> bool:
    if isinstance(module, CONVOLUTIONS):
        return set(module.kernel_size) == {1} and module.groups == 1
    return isinstance(module, nn.Linear)
