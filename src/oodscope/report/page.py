"""One self-contained HTML page of tables, charts and pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from oodscope import storage
from oodscope.report.plots import Chart
from oodscope.report.tables import Table


@dataclass(frozen=True)
class Picture:
    url: str | None
    text: str | None
    name: str
    lines: Sequence[str]


@dataclass(frozen=True)
class Gallery:
    title: str
    pictures: Sequence[Picture]
    led: bool = False
    """Whether the first picture is the subject, and the others are for comparison."""


@dataclass(frozen=True)
class Section:
    title: str
    tables: Sequence[Table] = ()
    charts: Sequence[Chart] = ()
    galleries: Sequence[Gallery] = ()
    note: str = ""


def write_page(path: storage.PathLike, title: str, summary: str, sections: Sequence[Section]) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("oodscope.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.get_template("page.html").render(title=title, summary=summary, sections=sections)
    storage.write_text(path, page)
