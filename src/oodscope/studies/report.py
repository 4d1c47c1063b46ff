"""What a study found: claims, tables and charts, as text, JSON, Markdown and HTML."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from oodscope import storage
from oodscope.arrays import Array
from oodscope.report.page import Section, write_page
from oodscope.report.tables import Table, markdown_text, percent

HOLDS, FAILS, INCONCLUSIVE = "holds", "does not hold here", "inconclusive"
LEAST_ACCURACY = 0.8
"""No claim is judged on a network below this."""


@dataclass(frozen=True)
class Claim:
    text: str
    ours: str
    verdict: str
    published: str = ""
    """Only a figure that was read in the paper or in its authors' logs."""


def judge(gains: Sequence[float] | Array, margin: float = 0.0) -> str:
    """Of a claim that a gain is positive, given the gain in each run. It counts only if every run agrees, and its
    mean is beyond both twice its standard error and the `margin`, which is the test sets' own uncertainty."""
    values = np.asarray(gains, dtype=float)
    noise = max(margin, 2 * values.std(ddof=1) / math.sqrt(len(values)) if len(values) > 1 else 0)
    if values.mean() > noise and values.min() > 0:
        return HOLDS
    return FAILS if values.mean() < -noise and values.max() < 0 else INCONCLUSIVE


def spread(fractions: Sequence[float] | Array, digits: int = 1) -> str:
    """In percent: the mean over runs, and with several their standard deviation."""
    deviation = f"\xa0±\xa0{percent(float(np.std(fractions, ddof=1)), digits)}" if len(fractions) > 1 else ""
    return percent(float(np.mean(fractions)), digits) + deviation


@dataclass
class Report:
    title: str
    summary: str
    sections: list[Section]
    claims: list[Claim] = field(default_factory=list)
    figures: storage.Json = field(default_factory=dict)
    """The numbers behind the tables, for the JSON file."""
    settings: storage.Json = field(default_factory=dict)
    """The study's own, such as its seeds. `Lab.record` is added to them."""

    def all_sections(self) -> list[Section]:
        rows = [(claim.text, claim.ours, claim.published, claim.verdict) for claim in self.claims]
        claims = Table("The paper's claims", ("Claim", "Here", "Published", "Verdict"), rows, text_columns=4)
        return [*([Section("Claims", [claims])] if rows else []), *self.sections, self._method()]

    def tables(self) -> list[Table]:
        return [table for section in self.all_sections() for table in section.tables]

    def _method(self) -> Section:
        rows = [
            (name.replace("_", " "), line)
            for name, value in self.settings.items()
            if name != "sets"
            for line in _lines(value)
        ]
        tables = [Table("Settings", (), rows, self.summary, text_columns=2)] if rows else []
        sets = [
            (name, each["source"], each["substitute"] or "no", f"{each['rows']:,}")
            for name, each in self.settings.get("sets", {}).items()
        ]
        note = "With substitutes or capped sets, figures are not comparable with published tables."
        tables += (
            [Table("Data", ("Set", "Source", "Substitute", "Most rows read"), sets, note, text_columns=3)]
            if sets
            else []
        )
        return Section("Method", tables)

    def write(self, folder: Path) -> None:
        """`results.json`, `report.html`, and `results.md` with its charts."""
        folder.mkdir(parents=True, exist_ok=True)
        content: storage.Json = {"title": self.title, "summary": self.summary, "settings": self.settings}
        content |= {"claims": [asdict(claim) for claim in self.claims]} if self.claims else {}
        storage.write_json(folder / "results.json", content | self.figures)
        write_page(folder / "report.html", self.title, self.summary, self.all_sections())
        parts, charts = [f"# {markdown_text(self.title)}", markdown_text(self.summary)], 0
        for section in self.all_sections():
            parts += [f"## {markdown_text(section.title)}", markdown_text(section.note)]
            parts += [table.markdown() for table in section.tables]
            for chart in section.charts:
                charts += 1
                storage.write_text(folder / f"chart-{charts}.svg", chart.svg)
                parts += [f"![{markdown_text(chart.title)}](chart-{charts}.svg)", markdown_text(chart.caption)]
        storage.write_text(folder / "results.md", "\n\n".join(filter(None, parts)) + "\n")


def _lines(value: object) -> list[str]:
    if isinstance(value, dict):
        return [", ".join(f"{name} {each}" for name, each in value.items())]
    if not isinstance(value, list):
        return [str(value)]
    return value if all(isinstance(each, str) for each in value) else [", ".join(map(str, value))]
