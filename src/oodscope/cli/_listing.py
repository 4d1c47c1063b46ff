"""What `oodscope detectors` and `oodscope recipes` show of each entry."""

from typing import Any


def options_and_summary(kind: Any) -> tuple[str, str]:
    """The default options, as the command line reads them, and the first line of the description."""
    defaults = " ".join(f"{option}={_shown(value)}" for option, value in kind().options.items())
    return defaults, (kind.__doc__ or "").partition("\n")[0]


def _shown(value: object) -> str:
    return "auto" if value is None else f"{value:g}" if isinstance(value, float) else str(value).lower()
