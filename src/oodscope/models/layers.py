"""Choosing the inner layers of any model, from the trace of one forward pass.

The model is cut into blocks: a residual or transformer block, or a plain layer with the normalisation,
activation and pooling that follow it. The last block gives the embedding, which stands for it.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import TypeAlias, TypeVar, cast

from torch import nn

from oodscope.errors import OodscopeError
from oodscope.models.reductions import REDUCTIONS
from oodscope.models.tracing import WEIGHTED, Pooling, Run, Tap, Trace

Layers: TypeAlias = str | Sequence[str]
"""`stages`, `input-and-stages`, `late`, `all`, `last-map`, `votes`, `none`, or module names: in a list, or joined by +.

An ending such as `:gram` puts one of the `REDUCTIONS` in place of the mean over positions.
"""
Item = TypeVar("Item")

USUAL_LAYERS = "input-and-stages"
FEWEST_STAGES, MOST_STAGES = 4, 6
LATE_BLOCKS = 3
MOST_LAYERS = 24
MOST_COLUMNS = 128  # of a table whose columns count as a layer
MODEL_INPUT = Tap("", 0, "input", False).name


class Votes(nn.Identity):
    """Marks where the logits of an ensemble's members pass, side by side."""


@dataclass
class _Block:
    tap: Tap
    width: int
    rank: int


def as_text(layers: object) -> str:
    names = [layers] if isinstance(layers, str) else () if layers is None else layers
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise OodscopeError(f'layers must be "stages", "late", "all", "none" or a list of names, not {layers!r}.')
    return "+".join(names) or "none"


def find_layers(trace: Trace, layers: Layers, embedding: Tap | None) -> tuple[Tap, ...]:
    layers = as_text(layers)
    places, _, reduction = layers.rpartition(":")
    if reduction in REDUCTIONS and places:
        return tuple(replace(tap, pooling=cast(Pooling, reduction)) for tap in find_layers(trace, places, embedding))
    if layers == "none":
        return ()
    if layers == "last-map":
        return (_last_map(trace, embedding),)
    if layers == "votes":
        return (_votes(trace),)
    if layers == "all":
        return tuple(_spaced(_inputs_of_layers(trace, embedding), MOST_LAYERS))
    if layers == USUAL_LAYERS:
        return (*_columns(trace), *find_layers(trace, "stages", embedding))
    if layers not in ("stages", "late"):
        chosen = {trace.chosen(name) for name in layers.split("+")}
        return tuple(tap for run in trace.runs if (tap := run.tap("output")) in chosen)
    blocks = _blocks(trace, embedding)
    return tuple(block.tap for block in (blocks[-LATE_BLOCKS:] if layers == "late" else _stages(blocks)))


def _columns(trace: Trace) -> list[Tap]:
    """The model's own input, if that is a few numbers which hidden layers follow."""
    if len(trace.readers) < 2 or (whole := trace.runs[-1]).name:
        return []
    shape, looks_up = whole.input_shape, any(isinstance(run.module, nn.Embedding) for run in trace.runs)
    is_table = len(shape) == 2 and shape[1] <= MOST_COLUMNS and trace.readers[0].input_shape == shape
    return [whole.tap("input")] if is_table and not looks_up else []


def _last_map(trace: Trace, embedding: Tap | None) -> Tap:
    """The last output before the embedding that has several channels and several positions."""
    before = takewhile(lambda run: embedding is None or not _is_at(run, embedding), trace.runs)
    maps = [run for run in before if 1 < run.width < math.prod(run.output_shape[1:])]
    if not maps:
        raise OodscopeError("The model has no layer of channels × positions. Choose a detector that needs no map.")
    return maps[-1].tap("output")


def _votes(trace: Trace) -> Tap:
    if not (runs := [run for run in trace.runs if isinstance(run.module, Votes)]):
        raise OodscopeError(
            "The model is one network, not an ensemble. Give oodscope.Ensemble([first, second, ...]), or "
            "--model first.safetensors+second.safetensors."
        )
    return runs[-1].tap("output")


def _stages(blocks: list[_Block]) -> list[_Block]:
    """The stem, and the last block of each width; where the width hardly changes, evenly spaced blocks."""
    ends = blocks[:1] + [block for block, following in pairwise(blocks[1:]) if block.width != following.width]
    return _spaced(ends, MOST_STAGES) if len(ends) >= FEWEST_STAGES else _spaced(blocks, FEWEST_STAGES)


def _spaced(pool: list[Item], count: int) -> list[Item]:
    return pool if len(pool) <= count else [pool[index * len(pool) // count] for index in range(count)]


def _inputs_of_layers(trace: Trace, embedding: Tap | None) -> list[Tap]:
    """What enters each weighted layer between the first and the head, also within blocks."""
    first = next((run for run in trace.runs if isinstance(run.module, WEIGHTED)), None)
    before_head = takewhile(lambda run: embedding is None or not _is_at(run, embedding), trace.readers)
    return [run.tap("input") for run in before_head if run is not first and run.input_shape[0] == trace.rows]


def _blocks(trace: Trace, embedding: Tap | None) -> list[_Block]:
    runs = trace.runs
    opened = _opened(trace.model, runs, embedding)
    end = next((index for index, run in enumerate(runs) if embedding and _is_at(run, embedding)), len(runs) - 1)
    blocks: list[_Block] = []
    bare = False  # whether no module, though perhaps a function, has followed the last block's weights
    for run in runs[: end + 1]:
        if any(parent not in opened for parent in _parents(run.name)):
            continue
        last = blocks[-1] if blocks else None
        if run.name not in opened and _has_weights(run.module):
            if last is not None and bare and _continues(last, run.input_shape):
                last.tap = Tap(run.name, run.call, "input", last.tap.channels_first)
            blocks.append(_Block(run.tap("output"), run.width, len(run.output_shape)))
            bare = isinstance(run.module, WEIGHTED)
        elif last is not None and run.name and _continues(last, run.output_shape):
            last.tap, bare = Tap(run.name, run.call, "output", last.tap.channels_first), False
    if embedding is not None and embedding.side == "input":
        blocks = blocks[:-1]  # the head
        if blocks and runs[end].input_shape[1 if runs[end].channels_first else -1] != blocks[-1].width:
            return blocks  # the head reads a whole map, of which the pooled channels are another view
    return blocks[:-1]


def _opened(model: nn.Module, runs: list[Run], embedding: Tap | None) -> set[str]:
    """The modules that hold blocks, and are not blocks themselves."""
    weighted = [run for run in runs if isinstance(run.module, WEIGHTED)]
    inside = Counter(parent for run in weighted for parent in _parents(run.name))
    opened = {"", *(parent for parent, count in inside.items() if count > max(1, len(weighted) / 2))}
    opened.update(_parents(embedding.module) if embedding else ())
    for name, module in model.named_modules():
        if isinstance(module, nn.Sequential | nn.ModuleList):
            opened.update([name, *(_parents(name) if _repeats_a_block(module) else ())])
    return opened


def _repeats_a_block(module: nn.Sequential | nn.ModuleList) -> bool:
    blocks = [child for child in module if _has_weights(child) and not isinstance(child, (*WEIGHTED, nn.Sequential))]
    return len(set(map(type, blocks))) < len(blocks)


def _has_weights(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters())


def _continues(block: _Block, shape: tuple[int, ...]) -> bool:
    return len(shape) == block.rank and shape[1 if block.tap.channels_first else -1] == block.width


def _is_at(run: Run, tap: Tap) -> bool:
    return (run.name, run.call) == (tap.module, tap.call)


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))] if name else []
