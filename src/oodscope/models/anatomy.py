"""Finding, by running a model once, where its embedding and its style statistics are."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from oodscope.arrays import full_precision, widen
from oodscope.errors import OodscopeError
from oodscope.features import Head
from oodscope.models.borrowing import borrowed, class_outputs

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

    def vectors(self, values: Tensor) -> Tensor:
        """One vector per input; a copy, since later layers may work in place."""
        maps = self.maps(values)
        if self.pooling != "mean":
            maps = maps[:, :, :1] if self.pooling == "first" else maps[:, :, -1:]
        return maps.mean(dim=2, dtype=torch.promote_types(maps.dtype, torch.float32))

    def __str__(self) -> str:
        return f"the {self.side} of `{self.module}`" if self.module else f"the model's {self.side}"


@dataclass(frozen=True)
class Anatomy:
    output: Literal["logits", "probabilities", "activated"]
    """What the model returns. An activated output is a softmax or sigmoid of the head's logits."""
    head: Tap | None
    scale: float
    """What the model multiplies the head's output by, as in temperature scaling."""
    embedding: Tap | None
    style: Tap | None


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
    model: nn.Module, inputs: Tensor, *, embedding_layer: str | None, style_layer: str | None, needed: bool
) -> Anatomy:
    """Trace one pass over a few inputs. If an embedding is `needed` and none is found, list the layers."""
    trace = _Trace(len(inputs))
    listeners = [
        (module, partial(trace.record, name, module))
        for name, module in model.named_modules()
        if not isinstance(module, torch.jit.ScriptModule)  # TorchScript takes no hooks
    ]
    with borrowed(model, listeners), torch.no_grad():
        output = class_outputs(model, inputs)
    if not output.isfinite().all():
        raise OodscopeError("The model's output holds NaN or infinity. Check its weights and inputs' scale.")
    with full_precision():
        matches = [match for head in reversed(trace.heads) for match in _explanations(*head, output)]
    anatomy = min(matches, key=lambda match: match[0])[1] if matches else _headless(output)
    if embedding_layer is not None:
        anatomy = replace(anatomy, embedding=_chosen(trace, embedding_layer))
    if anatomy.embedding is None and needed:
        raise OodscopeError(
            "No linear layer reproduces the model's output, so its embedding is unknown. Name the layer "
            f"whose output is the embedding, with embedding_layer= or --embedding-layer. {_choices(trace)}"
        )
    style = _chosen(trace, style_layer) if style_layer is not None else _low_layer(trace, anatomy.head)
    return replace(anatomy, style=style)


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
