"""The errors that oodscope raises. Each message names the cause and the remedy."""

from collections.abc import Iterable


class OodscopeError(ValueError):
    """Something about the data, model, options or file is wrong, and the user can mend it."""


class ModelError(OodscopeError, RuntimeError):
    """The user's model or preprocessing failed on the inputs."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
