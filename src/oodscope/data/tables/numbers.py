"""Numbers as spreadsheets write them: with a decimal point or comma, and perhaps with thousands marked."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from oodscope.arrays import Array
from oodscope.errors import OodscopeError

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "inf", "-inf"}
TRUTHS = {"true": 1.0, "false": 0.0}
PATTERNS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}' \xa0\u202f]\d{{3}})+)([{mark}]\d*)?(?<=[\d.])(e[+-]?\d+)?", re.I
    )
    for mark, other in ((".", ","), (",", "."))
}


def parse(cell: Any, decimal: str) -> float:
    """NaN for anything that is not a number."""
    if isinstance(cell, int):
        return float(Decimal(cell))  # infinite, where float() would raise
    if not isinstance(cell, str):
        return float(cell) if isinstance(cell, float | np.number | np.bool_ | Decimal) else math.nan
    text = cell.strip().replace("\u2212", "-")
    if not PATTERNS[decimal].fullmatch(text) or not any(map(str.isdigit, text)):
        return TRUTHS.get(text.lower(), math.nan)
    return float(re.sub(rf"[^\deE+{decimal}-]", "", text).replace(",", "."))


def looks_numeric(cell: Any) -> bool:
    return any(not math.isnan(parse(cell, decimal)) for decimal in PATTERNS)


def decimal_mark(cells: Iterable[Any], origin: str, usual: str | None) -> str:
    """The mark under which the cells make sense, else the `usual` one. It never guesses what 1,234 means."""
    evidence: dict[str, str] = {}
    doubtful = None
    for cell in cells:
        if isinstance(cell, str) and ("," in cell or ("." in cell and "." not in evidence)):
            fitting = [decimal for decimal in PATTERNS if not math.isnan(parse(cell, decimal))]
            if len(fitting) == 1:
                evidence.setdefault(fitting[0], cell)
            elif fitting and "," in cell:
                doubtful = cell
    if len(evidence) > 1 or (doubtful and not evidence and not usual):
        shown = doubtful if not evidence else " and ".join(evidence.values())
        raise OodscopeError(
            f"In {origin} it is unclear what the marks in {shown} mean. Give --decimal . or --decimal ,"
        )
    return next(iter(evidence), usual or ".")


def matrix(rows: Sequence[Sequence[Any]], decimal: str) -> Array:
    if decimal == ".":
        try:
            return np.array(rows, dtype=np.float64)  # many times faster, where every cell is plain
        except (ValueError, TypeError, OverflowError):
            pass
    return np.array([[parse(cell, decimal) for cell in row] for row in rows], dtype=np.float64)
