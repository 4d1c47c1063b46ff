"""Finding, by running a model once, where its embedding, style statistics and inner layers are."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from oodscope.arrays import full_precision, widen
from oodscope.errors import OodscopeError
from oodscope.features import Head
from oodscope.models.adapter import Adapter, Feed
from oodscope.models.borrowing import as_rows, borrowed, output_parts
from oodscope.models.branching import always_reached
from oodscope.models.layers import USUAL_LAYERS, Layers, find_layers
from oodscope.models.tracing import CONVOLUTIONS, WEIGHTED, Pooling, Run, Tap, Trace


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
    layers: tuple[Tap, ...] = ()
    """The inner layers that were asked for, lowest first."""

    @property
    def taps(self) -> list[Tap]:
        return [tap for tap in (self.head, self.embedding, self.style, *self.layers) if tap is not None]


def examine(
    adapter: Adapter, feed: Feed, embedding_layer: str | None, style_layer: str | None, needed: bool, layers: Layers
) -> Anatomy:
    """Trace one pass over a few inputs. If an embedding is `needed` and none is found, list the layers."""
    adapter = adapter.evaluated()
    trace, model = Trace(adapter.model, feed.count), adapter.model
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
        anatomy = replace(anatomy, embedding=trace.chosen(embedding_layer))
    if anatomy.embedding is None and needed and not adapter.is_encoder:
        raise OodscopeError(
            "No linear layer reproduces the model's output, so its embedding is unknown. Name the layer "
            f"whose output is the embedding, with embedding_layer= or --embedding-layer. {trace.choices()}"
        )
    style = trace.chosen(style_layer) if style_layer is not None else _low_layer(trace, anatomy.head)
    inner = find_layers(trace, layers, anatomy.embedding)
    # Layers that nobody named must not make a model unusable. Pretrained kinds look only at their masks.
    if inner and layers == USUAL_LAYERS and type(adapter) is Adapter:
        inner = inner if always_reached(inner, adapter, feed, trace) else ()
    # The first of `Features.layers` is always the style signal, so inner layers cannot come without one.
    return replace(anatomy, style=style or next(iter(inner), None), layers=inner)


@full_precision()
def _with_head(heads: Iterable[tuple[Run, Tensor, Tensor]], output: Tensor) -> Anatomy | None:
    matches = [match for head in reversed(list(heads)) for match in _explanations(*head, output)]
    return min(matches, key=lambda match: match[0])[1] if matches else None


def _after_embedding(trace: Trace, parts: list[Any]) -> Anatomy | None:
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


def _explanations(run: Run, given: Tensor, made: Tensor, output: Tensor) -> Iterator[tuple[float, Anatomy]]:
    """Each way in which this layer accounts for the model's output, with its error."""
    rounding = max(1e-4, 4 * torch.finfo(made.dtype).eps, 4 * torch.finfo(output.dtype).eps)
    output = output.double()
    poolings: tuple[Pooling, ...] = ("mean", "first", "last") if made.ndim > 2 else ("mean",)
    for pooling in poolings:
        tap = replace(run.tap("input"), pooling=pooling)
        logits = tap.vectors(made).double()
        head, embedding = head_of(run.module, 1), tap.vectors(given)
        if logits.shape != output.shape or embedding.shape[1] != head.weight.shape[1]:
            return
        # A subclass may compute something else; 1e-2 allows for a GPU's TF32 products.
        if _gap(head.logits(embedding), logits) > max(rounding, 1e-2):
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


def _low_layer(trace: Trace, head: Tap | None) -> Tap | None:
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
