"""A page for going through flagged inputs: each beside its nearest training examples, and likely new classes."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodscope import storage
from oodscope.arrays import as_array, unit_rows
from oodscope.evaluation.page import picture
from oodscope.evaluation.previews import Preview, preview
from oodscope.guard.findings import Findings
from oodscope.guard.guard import Guard
from oodscope.guard.scorer import scaled
from oodscope.models.observing import Observation
from oodscope.report.page import Gallery, Picture, Section, write_page
from oodscope.report.tables import Table, percent

KEPT = {"novel": 1000, "shifted": 30, "invalid": 30}
SHOWN, NEIGHBOURS, GROUPS_SHOWN, GROUP_EXAMPLES = 30, 3, 20, 8


@dataclass(eq=False)
class _Flagged:
    priority: float
    preview: Preview
    found: Findings
    embedding: Tensor
    neighbours: list[tuple[float, Picture]] = field(default_factory=list)


class Review:
    """Keeps the most strongly flagged inputs of a stream, in bounded memory."""

    def __init__(self, guard: Guard, examples: Any = None) -> None:
        """`examples` is the training data, which a guard itself does not hold. It is opened now and read last."""
        self._guard = guard
        self._counts: Counter[str] = Counter()
        self._flagged: dict[str, list[_Flagged]] = {verdict: [] for verdict in KEPT}
        self._compared = examples is not None
        labelled = bool(guard.classes)
        self._examples = iter(()) if examples is None else guard.stream(examples, labels=labelled, what="examples")

    def add(self, seen: Observation, found: Findings) -> None:
        self._counts.update(found.counts())
        embedding = self._embedding(seen)
        priorities = {
            "novel": found.score,
            "shifted": found.shift_score,
            "invalid": -seen.start - np.arange(len(found)),
        }
        for verdict, kept in self._flagged.items():
            bar = kept[-1].priority if len(kept) == KEPT[verdict] else -np.inf
            for row in np.flatnonzero((found.verdict == verdict) & (priorities[verdict] > bar)).tolist():
                one = found[np.array([row])]
                kept.append(_Flagged(priorities[verdict][row], preview(seen, row), one, embedding[row].clone()))
            kept.sort(key=lambda each: -each.priority)
            del kept[KEPT[verdict] :]

    def _find_neighbours(self) -> None:
        shown = [*self._flagged["novel"][:SHOWN], *self._flagged["shifted"]]
        if not shown:
            return
        queries = torch.stack([each.embedding for each in shown])
        for seen, _ in self._examples:
            similarities = queries @ self._embedding(seen).T
            similarities[:, list(seen.invalid)] = -torch.inf
            best = similarities.topk(min(NEIGHBOURS, len(seen)), dim=1)
            for each, values, rows in zip(shown, best.values.tolist(), best.indices.tolist(), strict=True):
                for value, row in zip(values, rows, strict=True):
                    if value > (each.neighbours[-1][0] if len(each.neighbours) == NEIGHBOURS else -np.inf):
                        label = "" if seen.labels is None else f"is {seen.labels[row]}"
                        each.neighbours.append((value, picture(preview(seen, row), label, f"similarity {value:.2f}")))
                        each.neighbours = sorted(each.neighbours, key=lambda pair: -pair[0])[:NEIGHBOURS]

    def groups(self) -> list[list[Preview]]:
        """The kept novel inputs that lie densely together, largest group first and its most typical first."""
        from sklearn.cluster import HDBSCAN

        novel = self._flagged["novel"]
        smallest = max(3, len(novel) // 100)
        if len(novel) < smallest:
            return []
        embeddings = torch.stack([each.embedding for each in novel])
        rows = as_array(unit_rows(embeddings - embeddings.mean(dim=0)))  # what all share tells none apart
        numbers = HDBSCAN(min_cluster_size=smallest, min_samples=3, copy=True).fit_predict(rows)
        groups = sorted(
            (np.flatnonzero(numbers == number) for number in range(numbers.max() + 1)), key=len, reverse=True
        )
        typical = (group[np.argsort(-rows[group] @ rows[group].mean(axis=0))] for group in groups)
        return [[novel[index].preview for index in group] for group in typical]

    def write_html(self, path: storage.PathLike) -> None:
        """Write one self-contained page. It shows inputs, so share it as you would them."""
        self._find_neighbours()
        total, groups = self._counts.total(), self.groups()
        rows = [(verdict, f"{count:,}", percent(count / total)) for verdict, count in self._counts.items()]
        galleries = [
            Gallery(f"Group {number}: {len(group)} inputs", [picture(each) for each in group[:GROUP_EXAMPLES]])
            for number, group in enumerate(groups[:GROUPS_SHOWN], start=1)
        ]
        grouped = (
            f"Of the {len(self._flagged['novel']):,} most novel inputs, {sum(map(len, groups)):,} fall into "
            f"{len(groups)} groups of similar ones. Each may be a class that the classifier lacks."
        )
        sections = [
            Section("Verdicts", [Table("Inputs by verdict", ("Verdict", "Inputs", "Percent"), rows)]),
            Section("Likely new classes", galleries=galleries, note=grouped),
            *(self._section(verdict) for verdict in KEPT if self._flagged[verdict]),
            Section("The guard", [self._guard.describe()]),
        ]
        flagged = total - self._counts["known"]
        write_page(path, "oodscope review", f"{flagged:,} of {total:,} inputs are flagged.", sections)

    def _section(self, verdict: str) -> Section:
        shown, title = self._flagged[verdict][:SHOWN], f"{verdict.capitalize()} inputs"
        if verdict == "invalid":
            rows = [(each.preview.name, str(each.found.reason[0])) for each in shown]
            return Section(title, [Table(f"The first {len(shown)}", ("Input", "Reason"), rows, text_columns=2)])
        pictures = [picture(e.preview, e.found.label[0] and f"called {e.found.label[0]}") for e in shown]
        note = f"The {len(shown)} most strongly flagged"
        if not self._compared:
            note += ". Give the training data as examples (--examples) to see the nearest beside each."
            return Section(title, galleries=[Gallery("", pictures)], note=note)
        galleries = [
            Gallery("", [own, *(neighbour for _, neighbour in each.neighbours)], led=True)
            for own, each in zip(pictures, shown, strict=True)
        ]
        return Section(title, galleries=galleries, note=f"{note}, each outlined beside its nearest training examples.")

    def _embedding(self, seen: Observation) -> Tensor:
        features = scaled(seen.features, self._guard.scorer.scaling)
        return unit_rows(features.main.float().cpu()).nan_to_num_(0, 0, 0)


def review(guard: Guard, inputs: Any, examples: Any = None) -> Review:
    """Check `inputs` and gather the flagged ones, to be compared with the training data `examples`."""
    gathered = Review(guard, examples)
    for seen, found in guard.stream(inputs):
        gathered.add(seen, found)
    return gathered
