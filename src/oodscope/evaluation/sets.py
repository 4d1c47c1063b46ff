"""One test set after the guard has checked it."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from oodscope.arrays import Array, joined_labels
from oodscope.errors import OodscopeError
from oodscope.evaluation.previews import Preview, preview
from oodscope.guard.findings import VERDICTS, Findings
from oodscope.guard.guard import Guard

Role = Literal["known", "shifted", "novel"]
EXAMPLES = 12


@dataclass(frozen=True)
class Example:
    score: float
    row: int
    preview: Preview


@dataclass(frozen=True)
class Outcome:
    """The verdicts of a set, or of one class in it."""

    rows: int
    counts: dict[str, int]
    accuracy: dict[str, float]
    """Over `all` valid rows and under each verdict; NaN without rows or labels, and in novel sets."""


@dataclass(frozen=True, eq=False)
class CheckedSet:
    name: str
    role: Role
    found: Findings
    labels: Array | None
    """Each row's true class, by name. A novel set's classes are its own."""
    correct: Array | None
    most_novel: list[Example]

    @classmethod
    def of(cls, guard: Guard, name: str, role: Role, data: Any, batch_size: int | None) -> Self:
        what = f"set {name}"
        batches, labelled = [], []
        examples: list[Example] = []
        for seen, found in guard.stream(data, batch_size=batch_size, labels=True, what=what):
            batches.append(found)
            labelled.append(seen.labels)
            bar = examples[-1].score if len(examples) == EXAMPLES else -np.inf
            for row in np.argsort(-found.score, kind="stable")[:EXAMPLES].tolist():
                if found.score[row] > bar:  # false for an invalid row's NaN
                    examples.append(Example(found.score[row], seen.start + row, preview(seen, row)))
            examples = sorted(examples, key=lambda example: -example.score)[:EXAMPLES]
        found = Findings.concatenate(batches)
        if (found.verdict == "invalid").all():
            raise OodscopeError(f"Every input of the {what} is invalid; the first {found.reason[0]}. Mend them.")
        if (labels := joined_labels(labelled)) is None:
            return cls(name, role, found, None, None, examples)
        if role == "novel" or not guard.class_order.names:
            return cls(name, role, found, labels.astype(str), None, examples)
        truth = guard.all_classes.labels_of(guard.all_classes.encode(labels, what))
        return cls(name, role, found, truth, truth == found.label, examples)

    @property
    def valid(self) -> Array:
        return np.asarray(self.found.verdict != "invalid")

    def scores(self, correct_only: bool = False) -> Array:
        if not correct_only:
            return self.found.score[self.valid]
        if self.correct is None:
            raise OodscopeError(f"correct_only needs labels for the set {self.name}. Add them, or leave it off.")
        return self.found.score[self.correct]

    @property
    def outcome(self) -> Outcome:
        return self._outcome(slice(None))

    @property
    def by_class(self) -> dict[str, Outcome]:
        if self.labels is None:
            return {}
        names, inverse, sizes = np.unique(self.labels, return_inverse=True, return_counts=True)
        rows = dict(zip(names.tolist(), np.split(np.argsort(inverse), sizes.cumsum()[:-1]), strict=True))
        in_order = sorted(rows, key=lambda name: (0, len(name), name) if name.isdigit() else (1, 0, name))
        return {name: self._outcome(rows[name]) for name in in_order}

    def _outcome(self, rows: slice | Array) -> Outcome:
        verdicts = self.found.verdict[rows]
        masks = {verdict: verdicts == verdict for verdict in VERDICTS}
        counts = {verdict: int(mask.sum()) for verdict, mask in masks.items()}
        masks["all"] = ~masks.pop("invalid")
        accuracy = {
            verdict: float(self.correct[rows][mask].mean()) if self.correct is not None and mask.any() else np.nan
            for verdict, mask in masks.items()
        }
        return Outcome(len(verdicts), counts, accuracy)
