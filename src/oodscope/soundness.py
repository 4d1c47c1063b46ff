"""Checks on what a file is turned into.

A checksum shows that a file is as it was written, but not that its writer was right. These checks run inside
`storage.reading_tensors`, which reports their `ValueError` as damage.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import torch

from oodscope import progress, storage
from oodscope.errors import OodscopeError
from oodscope.features import Features

MOST_WIDTH = 2**24


def require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"its {what} cannot be right")


def require_types(record: Any) -> None:
    """The fields of a dataclass that JSON gave, and of those inside it, must be what their annotations say."""
    hints = get_type_hints(type(record))
    for field in dataclasses.fields(record):
        if field.init:
            require(is_of(getattr(record, field.name), hints[field.name]), f"`{field.name}`")


def is_of(value: object, kind: Any) -> bool:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(is_of(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin in (tuple, list, Sequence):
        return isinstance(value, tuple | list) and all(is_of(each, parts[0]) for each in value)
    if origin is dict:
        return isinstance(value, dict) and all(is_of(each, parts[1]) for each in value.values())
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    if kind in (int, bool, str, NoneType):
        return type(value) is kind
    if dataclasses.is_dataclass(kind) and dataclasses.is_dataclass(value):
        require_types(value)
        return True
    return not dataclasses.is_dataclass(kind)  # what JSON cannot hold, such as a tensor, is checked by using it


def rehearse(score: Callable[[Features], Any], widths: Mapping[str, int]) -> None:
    """Score made-up rows, so that tensors that do not fit each other show on opening and not in service."""
    require(widths and all(0 < width <= MOST_WIDTH for width in widths.values()), "widths")
    parts = {name: torch.linspace(1, 2, 3 * width).view(3, width) for name, width in widths.items()}
    try:
        with progress.shown(False):
            scores = score(
                Features(parts.get("embedding"), parts.get("logits"), layers=storage.unnest("layers", parts))
            )
    except OodscopeError as error:  # whose remedy is for other data
        raise ValueError("its parts do not fit each other") from error
    require(tuple(scores.shape) == (3,), "scores")
