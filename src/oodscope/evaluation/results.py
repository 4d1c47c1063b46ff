"""The measurements of one evaluation, apart from how they are shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from oodscope.arrays import Array
from oodscope.evaluation.protocols import Protocol
from oodscope.evaluation.sets import CheckedSet, Role
from oodscope.metrics.mistakes import Mistakes, evaluate_confidence
from oodscope.metrics.risk import risk_curve
from oodscope.report.tables import Table


@dataclass(eq=False, repr=False)
class Results:
    sets: dict[str, CheckedSet]
    """By name: `known`, then the shifted sets, then the novel ones."""
    guard: Table
    thresholds: tuple[float | None, float | None]
    """Of the novelty score and of the style score, where there is a single one."""
    correct_only: bool
    trapezoid: bool

    def with_role(self, *roles: Role) -> list[CheckedSet]:
        return [each for each in self.sets.values() if each.role in roles]

    def _protocol(self, pool: Sequence[CheckedSet]) -> Protocol:
        novel = {each.name: each.scores() for each in self.with_role("novel")}
        return Protocol.of((each.scores(self.correct_only) for each in pool), novel, self.trapezoid)

    @cached_property
    def classic(self) -> Protocol:
        """The known set against each novel set."""
        return self._protocol(self.with_role("known"))

    @cached_property
    def full_spectrum(self) -> Protocol:
        """The known and shifted sets, pooled, against each novel set."""
        return self._protocol(self.with_role("known", "shifted")) if self.with_role("shifted") else self.classic

    @cached_property
    def by_shifted_set(self) -> dict[str, Protocol]:
        """Each shifted set alone against each novel set."""
        return {each.name: self._protocol([each]) for each in self.with_role("shifted")}

    @cached_property
    def mistakes(self) -> dict[str, Mistakes]:
        """Succ/Err metrics of the guard's confidence, for each labelled known or shifted set."""
        return {
            name: evaluate_confidence(
                each.found.confidence[each.valid], each.correct[each.valid], trapezoid=self.trapezoid
            )
            for name, each in self.sets.items()
            if each.correct is not None
        }

    @cached_property
    def open_risk(self) -> Array | None:
        """The risk curve of the novelty score over all sets, with every novel input an error."""
        if not self.with_role("novel") or any(each.correct is None for each in self.with_role("known", "shifted")):
            return None
        sets = self.sets.values()
        wrong = [(np.ones(len(s.found), bool) if s.correct is None else ~s.correct)[s.valid] for s in sets]
        return risk_curve(-np.concatenate([each.scores() for each in sets]), np.concatenate(wrong))
