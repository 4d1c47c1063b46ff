"""A table of text, which the terminal and the HTML page both show."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import rich.table
from rich import box
from rich.console import Console, Group, RenderableType
from rich.text import Text

CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
MARKDOWN_MARKS = re.compile(r"[\\`*_\[\]<>|&~$]|^[#+-](?=[\s#])")


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    """Empty for a table without a header."""
    rows: Sequence[Sequence[str]]
    note: str = ""
    text_columns: int = 1
    """How many columns, from the left, hold words; the rest are aligned as numbers."""

    def __rich__(self) -> RenderableType:
        table = rich.table.Table(
            box=box.SIMPLE_HEAD, show_header=bool(self.columns), show_edge=False, padding=(0, 1, 0, 0)
        )
        for index, heading in enumerate(self.columns or [""] * len(self.rows[0])):
            table.add_column(plain(heading), justify="left" if index < self.text_columns else "right", overflow="fold")
        for row in self.rows:
            table.add_row(*map(plain, row))
        note = [plain(self.note, "dim")] if self.note else []
        return Group(plain(self.title, "bold"), table, *note, "")

    def markdown(self) -> str:
        columns = self.columns or [""] * len(self.rows[0])
        rule = ["---" if index < self.text_columns else "--:" for index in range(len(columns))]
        lines = [map(markdown_text, columns), rule, *(map(markdown_text, row) for row in self.rows)]
        table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        return "\n\n".join(filter(None, (f"**{markdown_text(self.title)}**", table, markdown_text(self.note))))

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=140, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())


def plain(text: str, style: str = "") -> Text:
    """Users' names stay text: no markup, and no escape sequences for the terminal."""
    return Text(CONTROL_CHARACTERS.sub("\ufffd", text), style)


def markdown_text(text: str) -> str:
    return MARKDOWN_MARKS.sub(r"\\\g<0>", " ".join(CONTROL_CHARACTERS.sub(" ", text).split("\n")))


def percent(fraction: float, digits: int = 1) -> str:
    return "–" if math.isnan(fraction) else f"{100 * fraction:.{digits}f}"


def with_interval(fraction: float, interval: tuple[float, float] | None, digits: int = 1) -> str:
    bounds = "" if interval is None else f" [{percent(interval[0], digits)},\xa0{percent(interval[1], digits)}]"
    return percent(fraction, digits) + bounds
