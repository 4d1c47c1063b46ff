"""Stand-ins for everyday code that the ONNX exporter cannot trace, or would trace for one batch size only."""

import builtins
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from oodscope.features import Features

_plain_len = len


@contextmanager
def with_stand_ins() -> Iterator[None]:
    """For the whole process, as the exporter itself replaces `max` and `min`."""
    replacements: list[tuple[Any, str, Any]] = [(builtins, "len", _symbolic_len)]
    if kernels := sys.modules.get("torchvision.transforms._functional_tensor"):
        from torchvision.transforms.v2.functional import normalize_image

        replacements.append((kernels, "normalize", normalize_image))  # the older one branches on `std == 0`
    with ExitStack() as undo:
        for owner, name, stand_in in replacements:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, stand_in)
        yield


def _symbolic_len(sized: Any) -> Any:
    """Python's `len` insists on an int, so one `len(x)` in a model or a detector would fix the batch size."""
    return sized.__len__() if isinstance(sized, Tensor | Features) else _plain_len(sized)


def _squeeze(values: Any) -> Any:
    """`squeeze()` of the axes that are always 1. ONNX's own would also take the batch axis of a lone input."""
    from onnxscript import opset18

    axes = [axis for axis, length in enumerate(values.shape) if length == 1]
    return opset18.Squeeze(values, axes) if axes else opset18.Identity(values)


TRANSLATIONS: dict[Any, Any] = {torch.ops.aten.squeeze.default: _squeeze}
