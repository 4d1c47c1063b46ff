"""Telling whether every input will pass the layers that a few examples did."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from oodscope.models.adapter import Adapter, Feed
from oodscope.models.borrowing import borrowed
from oodscope.models.tracing import WEIGHTED, Tap, Trace

READS = {"__bool__", "__float__", "__index__", "__int__", "argwhere", "item", "nonzero", "numpy", "tolist"}


def always_reached(taps: Iterable[Tap], adapter: Adapter, feed: Feed, trace: Trace) -> bool:
    """Not if the model loops over a layer, or looks at its numbers to choose a route, as early exits and experts do.

    It is watched in a pass of its own, since watching turns PyTorch's fast paths off. That pass has another number
    of rows, which also shows up an axis that was as long as the batch by chance.
    """
    if any(run.call and isinstance(run.module, (*WEIGHTED, nn.RNNCellBase)) for run in trace.runs):
        return False
    rows, given = torch.arange(2 if feed.count == 3 else 3) % feed.count, feed.tensors
    other = Feed(given[rows] if isinstance(given, Tensor) else {name: part[rows] for name, part in given.items()})
    again, wanted = Trace(adapter.model, len(rows)), {(tap.module, tap.call) for tap in taps}
    modules = {name: adapter.model.get_submodule(name) for name, _ in wanted}
    listeners = [(module, partial(again.record, name, module)) for name, module in modules.items()]
    with borrowed(adapter.model, listeners), torch.no_grad(), _Watch() as watch:
        adapter.run(other)
    return not watch.looked and wanted <= {(run.name, run.call) for run in again.runs}


class _Watch(TorchFunctionMode):
    looked = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.looked |= name in READS or (name == "where" and len(args) == 1 and not kwargs)
        self.looked |= name == "__getitem__" and _holds_a_mask(args[1])
        return func(*args, **kwargs or {})


def _holds_a_mask(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, Tensor) and part.dtype == torch.bool for part in parts)
