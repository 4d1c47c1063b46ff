"""`evaluate`: measure a guard on known, shifted and novel test sets."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from oodscope import storage
from oodscope.errors import OodscopeError
from oodscope.evaluation import tables
from oodscope.evaluation.protocols import Protocol
from oodscope.evaluation.results import Results
from oodscope.evaluation.sets import CheckedSet, Role
from oodscope.guard.guard import Guard
from oodscope.report.tables import Table


class Evaluation(Results):
    """Metrics and verdicts, to read as attributes, print, or write as HTML or JSON."""

    def tables(self) -> list[Table]:
        return [
            tables.verdicts(self),
            *tables.verdicts_per_class(self),
            *tables.protocols(self),
            *tables.mistakes(self),
            *tables.certainty(self),
        ]

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.tables()))

    def __repr__(self) -> str:
        return f"Evaluation(sets={list(self.sets)})"

    def write_html(self, path: storage.PathLike) -> None:
        """Write one self-contained page. It shows each set's most novel inputs, so share it as you would them."""
        from oodscope.evaluation.page import write_report  # Matplotlib is slow to import

        write_report(self, path)

    def to_dict(self) -> storage.Json:
        """Every figure, as plain values with None for NaN."""
        sets = {
            name: {
                "role": each.role,
                **asdict(each.outcome),
                "classes": {c: asdict(o) for c, o in each.by_class.items()},
            }
            for name, each in self.sets.items()
        }
        mistakes = {
            name: {key: value for key, value in vars(found).items() if isinstance(value, int | float)}
            | {"chance": found.chance, "intervals": found.intervals}
            for name, found in self.mistakes.items()
        }
        protocols = {name: _protocol_dict(getattr(self, name)) for name in ("classic", "full_spectrum")}
        settings = {"correct_only": self.correct_only, "trapezoid": self.trapezoid}
        everything = {"guard": {row[0]: row[1] for row in self.guard.rows}, **settings, "sets": sets, **protocols}
        plain: storage.Json = storage.plain(everything | {"mistakes": mistakes})
        return plain

    def write_json(self, path: storage.PathLike) -> None:
        storage.write_json(path, self.to_dict())


def evaluate(
    guard: Guard,
    known: Any,
    shifted: Any = None,
    novel: Any = None,
    *,
    correct_only: bool = False,
    trapezoid: bool = False,
    batch_size: int | None = None,
) -> Evaluation:
    """Check test sets with a guard, and measure the result. Invalid inputs are counted but not ranked.

    Args:
        guard: the guard to measure.
        known: ordinary data that neither the model nor the guard has seen; with labels, for accuracy.
        shifted: sets of the known classes in other styles, by name, or one set.
        novel: sets of other classes, by name, or one set. Names like `near/letters` are averaged by group.
        correct_only: leave misclassified inputs out of the In/Out metrics, as the softmax baseline paper does.
        trapezoid: estimate AUPR by trapezoids, as OpenOOD does, not as average precision.
        batch_size: rows for each forward pass, where the data is not in batches already.
    """
    wanted: dict[str, tuple[Role, Any]] = {"known": ("known", known)}
    others: dict[Role, Any] = {"shifted": shifted, "novel": novel}
    for role, given in others.items():
        for name, data in ({} if given is None else given if isinstance(given, Mapping) else {role: given}).items():
            if str(name) in wanted:
                raise OodscopeError(f"Two sets are named `{name}`. Give each a name of its own.")
            wanted[str(name)] = role, data
    sets = {name: CheckedSet.of(guard, name, role, data, batch_size) for name, (role, data) in wanted.items()}
    return Evaluation(sets, guard.describe(), guard.calibration.thresholds, correct_only, trapezoid)


def _protocol_dict(protocol: Protocol) -> storage.Json:
    sets = {
        name: found.figures
        | {"n_id": found.n_id, "n_ood": found.n_ood, "chance": found.chance, "intervals": found.intervals}
        for name, found in protocol.sets.items()
    }
    return {"sets": sets, "means": protocol.means}
