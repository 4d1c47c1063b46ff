"""Finding, by running a model once, where its embedding and its style statistics are."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from oodscope.arrays import channel_statistics, full_precision, widen
from oodscope.errors import OodscopeError
from oodscope.features import Head
from oodscope.models.adapter import Adapter, Feed, position_weights
from oodscope.models.borrowing import as_rows, borrowed, output_parts

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
WEIGHTED = (*CONVOLUTIONS, nn.Linear, nn.Embedding)
HEADS_TRIED = 16

Pooling = Literal["mean", "first", "last"]


@dataclass(frozen=True)
class Tap:
    """A place in the forward pass, and how to read the tensor there."""

    module: str
    call: int
    """Which run of the module, counted from 0, as a module may be used more than once."""
    side: Literal["input", "output"]
    channels_first: bool
    pooling: Pooling = "mean"

    def maps(self, values: Tensor) -> Tensor:
        """The tensor as N×C×positions."""
        values = values if self.channels_first else values.movedim(-1, 1)
        return values.reshape(*values.shape[:2], -1)

    def vectors(self, values: Tensor, filled: Tensor | None = None) -> Tensor:
        """One vector per input; a copy, since later layers may work in place. See `Feed` for `filled`."""
        maps = self.maps(values)
        wide = torch.promote_types(maps.dtype, torch.float32)
        if self.pooling == "first" or maps.shape[2] == 1:
            return maps[:, :, 0].to(wide, copy=True)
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


@dataclass(frozen=True)
class Anatomy:
    output: Literal["logits", "probabilities", "activated", "embedding"]
    """What the model returns. An activated output is a softmax or sigmoid of the head's logits."""
    head: Tap | None
    scale: float
    """What the model multiplies the head's output by, as in temperature scaling."""
    embedding: Tap | None
    style: Tap | None
    part: int = 0
    """Which element of a returned tuple is the output."""


@dataclass
class _Run:
    """One run of one module."""

    name: str
    module: nn.Module
    call: int
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    channels_first: bool

    def tap(self, side: Literal["input", "output"]) -> Tap:
        return Tap(self.name, self.call, side, self.channels_first)


@dataclass
class _Trace:
    rows: int
    runs: list[_Run] = field(default_factory=list)
    heads: deque[tuple[_Run, Tensor, Tensor]] = field(default_factory=lambda: deque(maxlen=HEADS_TRIED))
    channels: int | None = None
    """How many channels the last weighted layer gave, if it was a convolution."""

    def record(self, name: str, module: nn.Module, call: int, given: Any, output: Any) -> None:
        if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != self.rows:
            return
        if isinstance(module, WEIGHTED):
            self.channels = output.shape[1] if isinstance(module, CONVOLUTIONS) else None
        shapes = tuple(getattr(given, "shape", ())), tuple(output.shape)
        run = _Run(name, module, call, *shapes, channels_first=output.shape[1] == self.channels)
        self.runs.append(run)
        if _is_linear(module):
            self.heads.append((run, given.clone(), output.clone()))


def examine(
    adapter: Adapter, feed: Feed, *, embedding_layer: str | None, style_layer: str | None, needed: bool
) -> Anatomy:
    """Trace one pass over a few inputs. If an embedding is `needed` and none is found, list the layers."""
    trace, model = _Trace(feed.count), adapter.model
    listeners = [
        (module, partial(trace.record, name, module))
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)  # TorchScript takes no hooks
    ]
    with borrowed(model, listeners), torch.no_grad():
        parts = output_parts(adapter.run(feed))
    output = as_rows(parts[0], feed.count)
    if not output.isfinite().all():
        raise OodscopeError("The model's output holds NaN or infinity. Check its weights and inputs' scale.")
    if adapter.is_encoder:
        anatomy = Anatomy("embedding", None, 1.0, None, None)
    else:
        anatomy = _after_embedding(trace, parts) or _with_head(trace.heads, output) or _headless(output)
    if embedding_layer is not None:
        anatomy = replace(anatomy, embedding=_chosen(trace, embedding_layer))
    if anatomy.embedding is None and needed and not adapter.is_encoder:
        raise OodscopeError(
            "No linear layer reproduces the model's output, so its embedding is unknown. Name the layer "
            f"whose output is the embedding, with embedding_layer= or --embedding-layer. {_choices(trace)}"
        )
    style = _chosen(trace, style_layer) if style_layer is not None else _low_layer(trace, anatomy.head)
    return replace(anatomy, style=style)


@full_precision()
def _with_head(heads: Iterable[tuple[_Run, Tensor, Tensor]], output: Tensor) -> Anatomy | None:
    matches = [match for head in reversed(list(heads)) for match in _explanations(*head, output)]
    return min(matches, key=lambda match: match[0])[1] if matches else None


def _after_embedding(trace: _Trace, parts: list[Any]) -> Anatomy | None:
    """For a model that returns (embedding, logits): a later part that a layer makes from the wider first."""
    for index, part in enumerate(parts[1:], start=1):
        if isinstance(part, Tensor) and part.ndim == 2 and 1 < part.shape[1] < parts[0].shape[-1]:
            fed_by_first = (head for head in trace.heads if head[1].shape == parts[0].shape)
            if (anatomy := _with_head(fed_by_first, part)) is not None:
                return replace(anatomy, part=index)
    return None


def head_of(module: nn.Module, scale: float) -> Head:
    weight, bias = module.weight, module.bias
    assert isinstance(weight, Tensor)
    weight = widen(weight.detach().flatten(1)) * scale
    return Head(weight, bias.detach().to(weight) * scale if isinstance(bias, Tensor) else weight[:, 0] * 0)


def _is_linear(module: nn.Module) -> bool:
    if isinstance(module, CONVOLUTIONS):
        return set(module.kernel_size) == {1} and module.groups == 1
    return isinstance(module, nn.Linear)


def _explanations(run: _Run, given: Tensor, made: Tensor, output: Tensor) -> Iterator[tuple[float, Anatomy]]:
    """Each way in which this layer accounts for the model's output, with its error."""
    rounding = max(1e-4, 4 * torch.finfo(made.dtype).eps, 4 * torch.finfo(output.dtype).eps)
    output = output.double()
    poolings: tuple[Pooling, ...] = ("mean", "first", "last") if made.ndim > 2 else ("mean",)
    for pooling in poolings:
        tap = replace(run.tap("input"), pooling=pooling)
        logits = tap.vectors(made).double()
        if logits.shape != output.shape:
            return
        # A subclass may compute something else; 1e-2 allows for a GPU's TF32 products.
        if _gap(head_of(run.module, 1).logits(tap.vectors(given)), logits) > max(rounding, 1e-2):
            return
        scale = float((logits * output).sum() / logits.square().sum())
        readings = [
            (logits, Anatomy("logits", tap, 1.0, tap, None)),
            *(
                (activated, Anatomy("activated", tap, 1.0, tap, None))
                for activated in (logits.softmax(dim=1), logits.log_softmax(dim=1), logits.sigmoid())
            ),
        ]
        for expected, anatomy in readings:
            if (gap := _gap(expected, output)) <= rounding:
                yield gap, anatomy
        if scale > 0 and (gap := _gap(scale * logits, output)) <= rounding:
            yield 1 + gap, Anatomy("logits", tap, scale, tap, None)  # only if nothing matches as it is


def _gap(values: Tensor, reference: Tensor) -> float:
    return float((values - reference).abs().max() / reference.abs().max().clamp_min(1e-30))


def _headless(output: Tensor) -> Anatomy:
    if output.shape[1] == 1:
        raise OodscopeError(
            "The model has one output that no linear layer reproduces, so it may be a logit or a "
            "probability. Wrap the model so that it returns two logits."
        )
    probabilities = (output >= 0).all() and ((output.float().sum(dim=1) - 1).abs() < 1e-2).all()
    return Anatomy("probabilities" if probabilities else "logits", None, 1.0, None, None)


def _low_layer(trace: _Trace, head: Tap | None) -> Tap | None:
    """The first block's output: after its normalisation and pooling, where a convolution follows."""
    weighted = [run for run in trace.runs if isinstance(run.module, WEIGHTED)]
    # A lookup of one category an input, unlike one of tokens, says nothing of the other columns.
    weighted = [run for run in weighted if not isinstance(run.module, nn.Embedding) or len(run.output_shape) > 2]
    if not weighted or (head is not None and (weighted[0].name, weighted[0].call) == (head.module, head.call)):
        return None
    first, second = weighted[0], weighted[min(1, len(weighted) - 1)]
    follows = second is not first and second.input_shape[1:2] == first.output_shape[1:2]
    if follows and isinstance(first.module, CONVOLUTIONS) and isinstance(second.module, CONVOLUTIONS):
        return second.tap("input")
    return first.tap("output")


def _chosen(trace: _Trace, name: str) -> Tap:
    runs = [run for run in trace.runs if run.name == name]
    if not runs:
        raise OodscopeError(f"The model runs no layer `{name}` that gives a row per input. {_choices(trace)}")
    return runs[-1].tap("output")


def _choices(trace: _Trace) -> str:
    shapes = {run.name: f"{type(run.module).__name__} {run.output_shape[1:]}" for run in trace.runs if run.name}
    if not shapes:
        return "This model shows no layers (TorchScript hides them): pass the original nn.Module."
    return "The layers, in order:\n" + "\n".join(f"  {name}: {shape}" for name, shape in shapes.items())
