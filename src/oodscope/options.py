"""Named things with options, such as detectors, recipes and networks: finding them, and checking the options."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

from oodscope.errors import OodscopeError

Thing = TypeVar("Thing")
LARGEST: dict[type, float] = {Real: sys.float_info.max, Integral: 2**64}


def named(registry: Mapping[str, Thing], name: object, what: str) -> Thing:
    found = registry.get(str(name).lower().replace("_", "-"))
    if found is None:
        raise OodscopeError(f"There is no {what} `{name}`. Choose from: {', '.join(sorted(registry))}.")
    return found


def require_options(build: Callable[..., object], options: Iterable[str], owner: str) -> None:
    """The options of `build` are its keyword-only parameters."""
    known = [name for name, each in inspect.signature(build).parameters.items() if each.kind == each.KEYWORD_ONLY]
    if unknown := [option for option in options if option not in known]:
        raise OodscopeError(f"The {owner} has no option `{unknown[0]}`. Its options: {', '.join(known) or 'none'}.")


def number(value: Any, what: str, least: float, most: float = math.inf) -> float:
    return float(_within(value, Real, "number", what, least, most))


def whole_number(value: Any, what: str, least: float, most: float = math.inf) -> int:
    return int(_within(value, Integral, "whole number", what, least, most))


def share(value: Any, what: str, example: float) -> float:
    """A rate or chance, which cannot be 0 or 1."""
    if not (isinstance(value, Real) and 1e-9 < value < 1):  # type: ignore[operator]
        raise OodscopeError(f"{what} must lie between 0 and 1, such as {example} for {example:.0%}, not {value!r}.")
    return float(value)


def choice(value: Thing, what: str, choices: Iterable[object]) -> Thing:
    if value not in (allowed := list(choices)):
        raise OodscopeError(f"{what} must be one of {', '.join(map(str, allowed))}, not {value!r}.")
    return value


def parse(text: str) -> tuple[str, dict[str, Any]]:
    """`knn,k=10` as a name and its options, which may be numbers, true, false, none or words."""
    name, *settings = (part.strip() for part in text.split(","))
    options = {}
    for setting in settings:
        key, _, value = (part.strip() for part in setting.partition("="))
        if key in ("", "name") or not value:
            raise OodscopeError(f"Cannot read `{setting}` in `{text}`. Write NAME,OPTION=VALUE,OPTION=VALUE.")
        options[key.replace("-", "_")] = _value(value)
    return name, options


def _value(text: str) -> object:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def _within(value: Any, kind: type, noun: str, what: str, least: float, most: float) -> Any:
    if not (isinstance(value, kind) and least <= value <= most and abs(value) < LARGEST[kind]):  # type: ignore[operator, arg-type]
        bounds = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise OodscopeError(f"{what} must be a {noun} {bounds}, not {value!r}.")
    return value
