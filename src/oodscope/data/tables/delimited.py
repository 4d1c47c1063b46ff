"""CSV and TSV files, with any usual separator."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from oodscope.data.tables.grid import MOST_TITLE_ROWS, SAMPLE_ROWS, key
from oodscope.data.text import LONGEST_LINE
from oodscope.errors import OodscopeError

SEPARATORS = "\t;,|"  # on equal evidence the rarer in text wins: "1,5;2,5;3" has two of each


def cells_of(path: Path, lines: Iterator[str], known_names: set[str]) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    first = list(islice(lines, SAMPLE_ROWS))
    if first and (stated := first[0].strip("\r\n")).lower().startswith("sep=") and len(stated) == 5:
        separator, first = stated[-1], first[1:]  # Excel's hint
    else:
        separator = max(SEPARATORS, key=lambda each: _evidence(first, each, known_names))
        if not _evidence(first, separator, known_names)[1]:
            return _single_column(path, first, lines)
    return _parsed(path, chain(first, lines), separator, quoted=separator != "\t" or _quotes_pair_up(first, "\t"))


def is_header(line: str, known_names: set[str]) -> bool:
    """Whether the first line of plain text shows it to be a table."""
    split = (next(csv.reader([line], delimiter=separator)) for separator in SEPARATORS)
    return any(
        len(cells) > 1
        and any(key(c) in known_names for c in cells)
        and not any(c.startswith(" ") or len(c) > 30 for c in cells)
        for cells in split
    )


def _evidence(lines: list[str], separator: str, known_names: set[str]) -> tuple[bool, float]:
    """Whether the separator reveals a known column name, and the share of rows it cuts to the usual width."""
    rows = [row for row in csv.reader(lines, delimiter=separator, skipinitialspace=True) if any(row)]
    named = [len(row) for row in rows[:MOST_TITLE_ROWS] if any(key(cell) in known_names for cell in row)]
    widths = Counter(len(row) for row in reversed(rows))
    width = named[0] if named else widths.most_common(1)[0][0] if rows else 1
    return (bool(named), widths[width] / len(rows)) if width > 1 else (False, 0)


def _single_column(path: Path, first: list[str], rest: Iterable[str]) -> Iterator[list[str]]:
    """With no separator to protect, commas in the text may or may not have been quoted."""
    return _parsed(path, chain(first, rest), "\x1f", quoted=_quotes_pair_up(first, "\x1f"))


def _quotes_pair_up(lines: list[str], separator: str) -> bool:
    """Tab-separated files often treat quotation marks as plain text."""
    reader = csv.reader(lines, delimiter=separator, strict=True)
    tabs = {line.count("\t") for line in lines if line.strip()}
    try:
        if sum(1 for _ in reader) < len(lines) and separator == "\t" and len(tabs) == 1:
            return False  # quotes would join lines that are whole rows already
    except csv.Error:
        return reader.line_num == SAMPLE_ROWS  # the sample may end inside a quoted cell
    return True


def _parsed(path: Path, lines: Iterable[str], separator: str, quoted: bool) -> Iterator[list[str]]:
    reader = csv.reader(
        lines, delimiter=separator, quotechar='"' if quoted else None, strict=True, skipinitialspace=True
    )
    last_whole = 0
    try:
        for row in reader:
            last_whole = reader.line_num
            yield row
    except csv.Error as error:
        raise OodscopeError(
            f"{path} has a stray quotation mark in the row from line {last_whole + 1} ({error}). "
            'Put quotes round that cell, and write a quote inside it as "".'
        ) from error
