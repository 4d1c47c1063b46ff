"""Named columns over a stream of rows, and finding the header in a sheet that people have edited."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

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
    return " ".join(str(name).replace("_", " ").split()).casefold()


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip()) or (isinstance(cell, float) and cell != cell)


def from_sheet(path: Path, cells: Iterable[Sequence[Any]], known_names: Collection[str]) -> Grid:
    """Skip blank rows and any title, and take the header. `known_names` are keys that mark one for certain."""
    rows = (row for row in cells if not all(map(is_blank, row)))
    first = list(islice(rows, SAMPLE_ROWS))
    if not first:
        raise OodscopeError(f"{path} is empty. Give a header and at least one row.")
    filled = [sum(not is_blank(cell) for cell in row) for row in first]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    top = first[:MOST_TITLE_ROWS]
    # A header may leave one cell blank, above the index that pandas writes.
    wide = [i for i, row in enumerate(top) if filled[i] + (usual > 2 and is_blank(row[0])) >= usual] or [0]
    named = [i for i in wide[: 1 if usual > 1 else None] if any(key(cell) in known_names for cell in top[i])]
    named += [i for i in range(wide[0]) if is_blank(top[i][0]) and any(key(cell) in known_names for cell in top[i])]
    start = min(named or wide)
    header = list(first[start])
    width = max(i for row in first[start:] if len(row) <= len(header) for i, c in enumerate(row) if not is_blank(c)) + 1
    if not named and _is_data(header[:width]):
        if not any(looks_numeric(cell) for cell in header) or any(map(_is_sentence, header)):
            raise OodscopeError(
                f"{path} seems to have no header: its first row is {header[:4]}. Add a row that names the "
                "columns, such as text,label; or use a .txt file, with one text a line."
            )
        header, start = [f"column {number + 1}" for number in range(width)], start - 1
    names = ["" if is_blank(cell) else str(cell).strip() for cell in header[:width]]
    body = (_fitted(row, width) for row in chain(first[start + 1 :], rows) if list(row) != header)
    return Grid(str(path), names, body, folder=path.parent)


def _is_sentence(cell: object) -> bool:
    return len(str(cell).split()) > 4


def _is_data(row: Sequence[Any]) -> bool:
    numbers = [str(cell).strip() for cell in row if looks_numeric(cell)]
    if len(numbers) > 1 and numbers == [str(position) for position in range(len(numbers))]:
        return False  # pandas names unnamed columns 0, 1, 2, ...
    return 2 * len(numbers) >= len(row) or (len(row) <= 2 and any(map(_is_sentence, row)))


def _fitted(row: Sequence[Any], width: int) -> Row:
    if len(row) == width:
        return row
    if not all(map(is_blank, row[width:])):
        return Broken(f"has {len(row)} cells under a header of {width}; put quotes round cells that hold the separator")
    return [*row[:width], *[None] * (width - len(row))]
