"""Comparing a pool of in-distribution scores with each novel set (Yang et al., arXiv:2204.05306).

Classic: the pool is the known set. Full-spectrum: the shifted sets join it, unweighted.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from oodscope.arrays import Array
from oodscope.metrics.ranking import Ranking, evaluate_scores


@dataclass(frozen=True)
class Protocol:
    sets: dict[str, Ranking]
    """The metrics against each novel set."""

    @classmethod
    def of(cls, pool: Iterable[Array], novel: Mapping[str, Array], trapezoid: bool = False) -> Self:
        id_scores = np.concatenate(list(pool))
        return cls({name: evaluate_scores(id_scores, ood, trapezoid=trapezoid) for name, ood in novel.items()})

    def __getitem__(self, name: str) -> Ranking:
        return self.sets[name]

    @property
    def means(self) -> dict[str, dict[str, float]]:
        """Plain means of the sets' metrics, never pooled: over `all`, and over each group, such as the `near`
        of `near/letters`."""
        groups: dict[str, list[dict[str, float]]] = {}
        for name, ranking in self.sets.items():
            if "/" in name:
                groups.setdefault(name.partition("/")[0], []).append(ranking.figures)
        if self.sets:
            groups["all"] = [ranking.figures for ranking in self.sets.values()]
        return {
            group: {metric: float(np.mean([each[metric] for each in figures])) for metric in figures[0]}
            for group, figures in groups.items()
        }
