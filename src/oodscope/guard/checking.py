"""A whole data set's findings as rows to write: by one process or several, counted and watched on the way."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from oodscope import options, storage
from oodscope.arrays import Array
from oodscope.guard.findings import Findings
from oodscope.guard.guard import Guard
from oodscope.guard.monitor import Alarm, Monitor
from oodscope.guard.sharding import own_part
from oodscope.guard.writing import columns_of
from oodscope.models.observing import Observation
from oodscope.processes import Team


@dataclass
class Checking:
    guard: Guard
    team: Team
    monitor: Monitor | None = None
    false_discovery: float | None = None
    """Adds the column `flagged`, which can be known only after the last input."""
    review: Callable[[Observation, Findings], None] | None = None
    on_alarm: Callable[[Alarm], None] = lambda alarm: None
    """Called at once, as a pipe may go on for long after it."""
    counts: Counter[str] = field(default_factory=Counter)

    def rows(self, data: Any, batch_size: int | None) -> Iterator[dict[str, Array]]:
        """Batches of columns in the order of the data. Only the leader gets any."""
        if self.false_discovery is not None:
            options.share(self.false_discovery, "--false-discovery", 0.1)  # now, not after the last input
        stream = self.guard.stream(own_part(data, self.team), batch_size=batch_size)
        batches = self._noted(self.team.in_turn((seen if self.review else None, found) for seen, found in stream))
        if self.false_discovery is None:
            return (columns_of(found, self.guard.cut) for found in batches)
        return self._flagged(batches, self.false_discovery)

    def drifted(self, state: storage.PathLike | None) -> bool:
        """After the last row. The state is saved first, so that a later run may still weigh the kind of a change."""
        if self.monitor is None:
            return False
        if state is not None:
            self.monitor.save(state)
        if self.monitor.alarm is None and (alarm := self.monitor.finish()):
            self.on_alarm(alarm)
        return self.monitor.alarm is not None

    def _noted(self, batches: Iterator[tuple[Observation | None, Findings]]) -> Iterator[Findings]:
        for seen, found in batches:
            self.counts.update(found.counts())
            if self.guard.cut is not None:
                self.counts["accepted"] += int(self.guard.cut.accepts(found).sum())
            if self.review is not None and seen is not None:
                self.review(seen, found)
            if self.monitor is not None:
                before = self.monitor.alarm
                if (alarm := self.monitor.update(found)) and not before:
                    self.on_alarm(alarm)
            yield found

    def _flagged(self, batches: Iterator[Findings], rate: float) -> Iterator[dict[str, Array]]:
        if not (every := list(batches)):
            return
        flagged = Findings.concatenate(every).flagged(rate)
        self.counts["flagged"], start = int(flagged.sum()), 0
        for found in every:
            yield columns_of(found, self.guard.cut) | {"flagged": flagged[start : start + len(found)]}
            start += len(found)
