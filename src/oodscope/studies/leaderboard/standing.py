"""One setting's figures, on the reported half of its test rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from oodscope.arrays import Array
from oodscope.metrics.intervals import Interval, Z, around_auroc
from oodscope.storage import Json
from oodscope.studies.benchmarks.scoring import Run, Scores


class Placements(NamedTuple):
    """DeLong's terms for a mean of AUROCs that share their in-distribution rows.

    A row's placement is the share of the other kind that it is rightly ordered against.
    """

    pool: Array
    """Averaged over the novel sets."""
    novel: Sequence[Array]

    @classmethod
    def of(cls, pool: Array, novel: Sequence[Array]) -> Self:
        return cls(1 - np.mean([_below(pool, each) for each in novel], axis=0), [_below(each, pool) for each in novel])

    def minus(self, other: "Placements") -> "Placements":
        """Those of the difference between two detectors on the same rows."""
        return Placements(self.pool - other.pool, [a - b for a, b in zip(self.novel, other.novel, strict=True)])

    @property
    def mean(self) -> float:
        return float(self.pool.mean())

    @property
    def variance(self) -> float:
        pool, *novel = (float(each.var()) / max(1, len(each) - 1) for each in (self.pool, *self.novel))
        return pool + sum(novel) / len(novel) ** 2


def _below(scores: Array, others: Array) -> Array:
    """The share of the `others` below each score, with ties as half."""
    ordered = np.sort(others)
    return np.asarray(
        (ordered.searchsorted(scores, "left") + ordered.searchsorted(scores, "right")) / (2 * len(others))
    )


@dataclass
class Standing:
    run: Run
    peers: Sequence[str]
    """Which of the run's detectors are the peer's."""
    left_out: dict[str, str]

    def __post_init__(self) -> None:
        self._placements = {name: self._by_group(scores) for name, scores in self.run.scores.items()}
        self.auroc = {name: each[""].mean for name, each in self._placements.items()}
        """The mean over the novel sets."""

    def _by_group(self, scores: Scores) -> dict[str, Placements]:
        """Of all novel sets, under no name, and of each group such as `near`."""
        pool = np.concatenate([scores[name] for name in self.run.pool])
        novel = {name: values for name, values in scores.items() if name not in self.run.pool}
        groups = dict.fromkeys(["", *(name.partition("/")[0] for name in novel if "/" in name)])
        return {
            group: Placements.of(pool, [values for name, values in novel.items() if name.startswith(group)])
            for group in groups
        }

    def best(self, names: Sequence[str]) -> str | None:
        return max(names, key=self.auroc.__getitem__, default=None)

    def interval(self, name: str, group: str = "") -> Interval:
        """Of the mean over all novel sets, or over a group such as `near`."""
        own = self._placements[name][group]
        return around_auroc(own.mean, own.variance, min(map(len, (own.pool, *own.novel))))

    def lead(self, name: str, other: str) -> tuple[float, Interval]:
        """How far one detector's AUROC is above another's."""
        difference = self._placements[name][""].minus(self._placements[other][""])
        reach = Z * math.sqrt(difference.variance)
        return difference.mean, Interval(difference.mean - reach, difference.mean + reach)

    def figures(self, name: str) -> Json:
        found: Json = {"auroc": self.auroc[name], "interval": self.interval(name), "peer": name in self.peers}
        found["group_intervals"] = {group: self.interval(name, group) for group in self._placements[name] if group}
        for protocol, ranked in self.run.protocols(name).items():
            sets = {novel: each.auroc for novel, each in ranked.sets.items()}
            found[protocol] = {"means": ranked.means, "auroc_by_set": sets}
        return found
