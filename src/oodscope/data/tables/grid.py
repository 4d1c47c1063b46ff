"""Named columns over a stream of rows, and finding the header in a sheet that people have edited."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from oodscope.data.media import medium_of
from oodscope.data.tables.numbers import looks_numeric
from oodscope.errors import OodscopeError

SAMPLE_ROWS = 1000
MOST_TITLE_ROWS = 20


@dataclass(frozen=True)
class Broken:
    """A row that cannot be split into its cells."""

    reason: str


Row = Sequence[Any] | Broken


@dataclass
class Grid:
    origin: str
    names: list[str]
    rows: Iterator[Row]
    count: int | None = None
    folder: Path = field(default_factory=Path)
    """What the paths in its cells are relative to."""
    classes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For a column of class numbers that comes with names."""

    def sample(self) -> list[Sequence[Any]]:
        """The first whole rows, which stay in the stream."""
        first = list(islice(self.rows, SAMPLE_ROWS))
        self.rows = chain(first, self.rows)
        whole = [row for row in first if not isinstance(row, Broken)]
        if not whole:
            detail = f": the first {first[0].reason}" if first and isinstance(first[0], Broken) else ""
            raise OodscopeError(f"{self.origin} is empty of usable rows{detail}. Give a header and at least one row.")
        return whole


def key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("_", " ").split()).casefold()


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and cell != cell)


def from_sheet(path: Path, cells: Iterable[Sequence[Any]], known_names: Collection[str]) -> Grid:
    """Skip blank rows and any title, and take the header. `known_names` are keys that mark one for certain."""
    rows = (row for row in cells if not all(map(is_blank, row)))
    first = list(islice(rows, SAMPLE_ROWS))
    if not first:
        raise OodscopeError(f"{path} is empty. Give a header and at least one row.")
    start, certain = _header_row(first, known_names)
    header, body = list(first[start]), first[start + 1 :]
    if body and all(len(row) == len(header) + 1 and str(row[0]).isdigit() for row in body):
        header.insert(0, "")  # R writes row numbers with no name above them
    width = 1 + max(i for row in (header, *body) for i, cell in enumerate(row[: len(header)]) if not is_blank(cell))
    header = header[:width]
    if not certain and _is_data(header, body):
        if not all(
            looks_numeric(cell) or _is_self_evident(cell) or _recurs(header, i, body) for i, cell in enumerate(header)
        ):
            raise OodscopeError(
                f"{path} seems to have no header: its first row is {header[:4]}. Add a row that names the "
                "columns, such as text,label, or use a .txt file with one text a line. If that row is the header, "
                "name the input with --input-column."
            )
        header, body = [f"column {number + 1}" for number in range(width)], first[start:]
    names = ["" if is_blank(cell) else str(cell).strip() for cell in header]
    fitted = (_fitted(row, width) for row in chain(body, rows) if width == 1 or list(row) != header)
    return Grid(str(path), names, fitted, folder=path.parent)


def _header_row(rows: list[Sequence[Any]], known_names: Collection[str]) -> tuple[int, bool]:
    """The row with known column names, and True; failing that the first row of the usual width, and False."""
    filled = [sum(not is_blank(cell) for cell in row) for row in rows]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    top = rows[:MOST_TITLE_ROWS]
    # A header may leave one cell blank, above the index that pandas writes.
    wide = next((i for i, row in enumerate(top) if filled[i] + (usual > 2 and is_blank(row[0])) >= usual), 0)

    def known(index: int) -> int:
        """A label such as `review` recurs down its column; a name does not."""
        row, later = top[index], [other for other in rows[index + 1 :] if other != top[index]]
        count = sum(key(cell) in known_names and not _recurs(row, i, later) for i, cell in enumerate(row))
        is_title = filled[index] == 1 < usual and index + 1 < len(top) and not _is_data(top[index + 1], later[1:])
        return count if not is_title and (count > 1 or (index <= wide + 2 and not any(map(_is_sentence, row)))) else 0

    best = max(range(len(top)), key=known)
    return (best, True) if known(best) else (wide, False)


def _is_sentence(cell: object) -> bool:
    return len(str(cell).split()) > 4


def _is_self_evident(cell: object) -> bool:
    """A file's path or a vector is never a column's name."""
    return isinstance(cell, str) and (medium_of(cell.strip()) is not None or cell.startswith("["))


def _recurs(row: Sequence[Any], index: int, others: list[Sequence[Any]]) -> bool:
    return not is_blank(row[index]) and any(index < len(other) and other[index] == row[index] for other in others)


def _is_data(row: Sequence[Any], body: list[Sequence[Any]]) -> bool:
    numbers = [str(cell).strip() for cell in row if looks_numeric(cell)]
    if len(numbers) > 1 and numbers == [str(position) for position in range(len(numbers))]:
        return False  # pandas names unnamed columns 0, 1, 2, ...
    words = [index for index, cell in enumerate(row) if not looks_numeric(cell) and not is_blank(cell)]
    others = [other for other in body if list(other) != list(row)]
    if len(row) == 1 or not words or any(_is_self_evident(row[i]) or _recurs(row, i, others) for i in words):
        return True
    return len(row) == 2 and (bool(numbers) or any(map(_is_sentence, row)))


def _fitted(row: Sequence[Any], width: int) -> Row:
    if len(row) == width:
        return row
    if not all(map(is_blank, row[width:])):
        return Broken(f"has {len(row)} cells under a header of {width}; put quotes round cells that hold the separator")
    return [*row[:width], *[None] * (width - len(row))]
