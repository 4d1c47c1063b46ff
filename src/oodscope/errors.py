"""The errors that oodscope raises. Each message names the cause and the remedy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class OodscopeError(ValueError):
    """Something about the data, model, options or file is wrong, and the user can mend it."""


class ModelError(OodscopeError, RuntimeError):
    """The user's model or preprocessing failed on the inputs."""


@contextmanager
def decoding(problem: str, remedy: str) -> Iterator[None]:
    """For a block that interprets a file. Given a damaged one, a library may raise any kind of error at all."""
    try:
        yield
    except (OodscopeError, PermissionError):
        raise
    except Exception as error:
        raise OodscopeError(f"{problem} ({error}). {remedy}") from error


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
