"""`Audit`: what an audit says about each row, as arrays, tables, CSV and a page."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from oodscope import storage
from oodscope.arrays import Array
from oodscope.data.batches import Source
from oodscope.data.classes import Classes
from oodscope.errors import listing
from oodscope.guard.writing import write_columns
from oodscope.label_noise.classifier import RobustClassifier
from oodscope.options import whole_number
from oodscope.report.tables import Table, percent

FEW_ROWS, ROWS_LISTED = 5, 10


@dataclass(eq=False, repr=False)
class Audit:
    """NumPy arrays with one entry per row, in the data's order. Labels are as the data had them: numbers or names."""

    input: Array
    """The file's path, the text, or the row's identifier or position."""
    label: Array
    suspicion: Array
    """The estimated chance that the label is wrong; NaN for a row that cannot be judged."""
    alternative: Array
    """The likeliest class other than the label."""
    reason: Array
    """Why a row cannot be judged; otherwise empty."""
    agreement: float
    """The share of labels that the features predict. Near chance, the audit can tell nothing."""
    _classes: Classes
    _fit_classifier: Callable[[], RobustClassifier]
    _reopen: Callable[[], Source] | None
    """None for a stream."""

    def __len__(self) -> int:
        return len(self.label)

    @property
    def flagged(self) -> Array:
        """Which labels are more likely wrong than right."""
        return self.suspicion > 0.5

    @property
    def suggested_label(self) -> Array:
        """The `alternative` for a flagged row, and otherwise its own label."""
        return np.where(self.flagged, self.alternative, self.label)

    @property
    def ranking(self) -> Array:
        """The rows' positions, the most suspicious first and those that cannot be judged last."""
        return np.argsort(-self.suspicion, kind="stable")

    @property
    def classifier(self) -> RobustClassifier:
        """Class Gaussians on the model's features, fitted to the suggested labels on first use."""
        return self._fit_classifier()

    def tables(self) -> list[Table]:
        """A summary, the classes with the most doubtful labels, and the commonest changes."""
        judged, flagged = self.reason == "", self.flagged
        given, other = self._named(self.label), self._named(self.alternative)
        sizes, losses = Counter(given[judged].tolist()), Counter(given[flagged].tolist())
        changes = Counter(zip(given[flagged].tolist(), other[flagged].tolist(), strict=True))
        worst = sorted(losses, key=lambda name: -losses[name] / sizes[name])[:ROWS_LISTED]
        by_class = [(n, f"{sizes[n]:,}", f"{losses[n]:,}", percent(losses[n] / sizes[n])) for n in worst]
        by_change = [(*change, f"{count:,}") for change, count in changes.most_common(ROWS_LISTED)]
        tables = [
            Table("Audit", (), self._summary(sizes, losses), text_columns=2),
            Table("Labels most often flagged", ("Label", "Rows", "Flagged", "Percent"), by_class),
            Table("Commonest changes", ("Label", "Suggested", "Rows"), by_change, text_columns=2),
        ]
        return [table for table in tables if table.rows]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.tables()))

    def __repr__(self) -> str:
        return f"Audit({len(self):,} rows, {self.flagged.sum():,} flagged)"

    def write_csv(self, target: storage.PathLike | BinaryIO) -> None:
        """Every row, the most suspicious first."""
        columns = {
            "row": np.arange(len(self)),
            "input": self.input,
            "label": self._named(self.label),
            "suggested_label": self._named(self.suggested_label),
            "suspicion": self.suspicion,
            "alternative": np.where(self.reason == "", self._named(self.alternative), ""),
            "reason": self.reason,
        }
        ranking = self.ranking
        write_columns([{name: values[ranking] for name, values in columns.items()}], target)

    def write_html(self, path: storage.PathLike, shown: int = 100) -> None:
        """One self-contained page with the `shown` most suspicious inputs, for which the data is read again."""
        from oodscope.label_noise.page import write_audit_page  # Matplotlib is slow to import

        rows = self.ranking[: min(whole_number(shown, "shown", 1), int((self.reason == "").sum()))]
        given, other = self._named(self.label), self._named(self.alternative)
        captions = {row: (given[row], f"→ {other[row]}", f"{self.suspicion[row]:.1%}") for row in rows.tolist()}
        headline = f"Probably wrong: {self.flagged.sum():,} of {len(self):,} labels."
        write_audit_page(path, headline, self.tables(), captions, self.input, self._reopen and self._reopen())

    def _named(self, labels: Array) -> Array:
        places = self._classes.find(labels)
        return np.where(places < 0, labels.astype(str), self._classes.labels_of(places))

    def _summary(self, sizes: Counter[str], losses: Counter[str]) -> list[tuple[str, str]]:
        skipped = np.flatnonzero(self.reason != "")
        first = "".join(f"; the first, {self.input[row]}, {self.reason[row]}" for row in skipped[:1])
        named = {name: sizes[name] for name in self._classes.names if name in sizes}
        strays = [name for name in sizes if name not in named]
        small = [f"{name} ({size})" for name, size in named.items() if size < FEW_ROWS]
        emptied = [name for name in named if losses[name] == sizes[name]]
        empty = [name for name in self._classes.names if name not in sizes]
        blind = max(sizes.values()) / sizes.total()
        weak = self.agreement < blind + (1 - blind) / 10
        rows = {
            "Rows": f"{sizes.total():,} judged, in {len(named)} classes",
            "Flagged": f"{losses.total():,} ({percent(losses.total() / sizes.total())}%), as probably wrong",
            "Evidence": f"the features predict {self.agreement:.0%} of the labels, and the commonest is {blind:.0%}"
            + (": TOO WEAK to rely on" if weak else ""),
            "Not judged": first and f"{len(skipped):,}{first}",
            "Not classes": strays and f"{listing(strays)}: always flagged",
            "Small classes": small and f"{listing(small)}: too few rows for a sure answer",
            "Wholly flagged": emptied and f"{listing(emptied)}: no different from other classes in these features",
            "Empty classes": empty and f"{listing(empty)}: never suggested or predicted",
        }
        return [(name, str(text)) for name, text in rows.items() if text]
