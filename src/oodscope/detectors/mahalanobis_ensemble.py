"""The Mahalanobis distance at several layers, and with input pre-processing (Lee et al. 2018, arXiv:1807.03888)."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import ClassVar, cast

import torch
from torch import Tensor

from oodscope.arrays import full_precision
from oodscope.detectors._rerunning import ModelDetector
from oodscope.detectors.base import Negatives, Supplied
from oodscope.detectors.mahalanobis import Mahalanobis, MahalanobisPlusPlus
from oodscope.detectors.weighted import Layered, Signed, Weighted
from oodscope.features import Features, Needs
from oodscope.models.view import View, input_gradient, tracking
from oodscope.options import choice
from oodscope.stats.summary import LevelMoments, MomentsOf, Request, SampleOf, Summary
from oodscope.stats.weighing import Weighing

STEPS = (0, 0.0005, 0.001, 0.0014, 0.002, 0.005, 0.01)  # shares of the inputs' range
KINDS: dict[str, list[type[Mahalanobis]]] = {
    "raw": [Mahalanobis],
    "unit": [MahalanobisPlusPlus],
    "both": [Mahalanobis, MahalanobisPlusPlus],
}


class _Options(Layered, Signed):
    lengths: str = "raw"
    """Of each layer's rows: "raw", as in the paper; "unit", as in `mahalanobis++`; or "both", as two signals."""
    signed: bool = False
    """The paper lets weights be negative. An input far out at such a layer then passes as ordinary."""

    def _check_options(self) -> None:
        super()._check_options()
        choice(self.lengths, f"`lengths` of `{self.name}`", KINDS)

    def requests(self, available: Needs) -> list[Request]:
        return [*(LevelMoments(kind.normalised) for kind in KINDS[self.lengths]), SampleOf()]


class MahalanobisEnsemble(_Options, Weighted, name="mahalanobis-ensemble"):
    """A weighted sum of `mahalanobis` at each stage of the model (Lee et al. 2018)."""

    def _fit(self, summary: Summary) -> None:
        self.members = []
        for (level, rows), kind in product(summary.example.levels.items(), KINDS[self.lengths]):
            gaussians = {MomentsOf(kind.normalised): summary.gaussians[MomentsOf(kind.normalised, level)]}
            self.members.append(kind().learn(Summary(summary.rows, Features(rows), gaussians, {})))
        self._weigh_equally(summary)

    def paired_with(self, levels: Iterable[str]) -> list[tuple[str, Mahalanobis]]:
        """Each member, after the name of the level that it reads."""
        names = (level for level in levels for _ in KINDS[self.lengths])
        return list(zip(names, cast(list[Mahalanobis], self.members), strict=True))

    def _signals(self, features: Supplied) -> Tensor:
        levels = features.levels
        return torch.stack([member.distances(levels[name]) for name, member in self.paired_with(levels)], dim=1)


class FullMahalanobis(
    _Options, ModelDetector, name="mahalanobis-full", needs=Needs.EMBEDDING | Needs.LAYERS | Needs.GRADIENTS
):
    """`mahalanobis-ensemble`, after a step towards the nearest class at each layer (Lee et al. 2018)."""

    negatives: ClassVar[Negatives] = "required"

    step: float | None = None
    """In the units of the raw inputs, before `preprocess`. Tuned by default."""

    def _check_options(self) -> None:
        super()._check_options()
        self._require_number("step", 0, 1e6)

    def _fit(self, summary: Summary) -> None:
        self.members = [
            MahalanobisEnsemble(layers=self.layers, lengths=self.lengths, signed=self.signed).learn(summary)
        ]

    @property
    def _ensemble(self) -> MahalanobisEnsemble:
        return cast(MahalanobisEnsemble, self.members[0])

    def tune_inputs(self, ordinary: Sequence[Tensor], negatives: Sequence[Tensor], model: View) -> None:
        steps = [share * model.span for share in STEPS] if self.step is None else [self.step]
        known, novel = (
            torch.cat([self._distances(batch, model, steps) for batch in batches], dim=1)
            for batches in (ordinary, negatives)
        )
        weighings = [Weighing.against(*pair, self.signed) for pair in zip(known, novel, strict=True)]
        weighing, self.step = min(zip(weighings, steps, strict=True), key=lambda each: each[0].loss)
        self._ensemble.adopt(weighing, known)

    def score_inputs(self, inputs: Tensor, features: Features, model: View) -> Tensor:
        if not self.step:
            return self._ensemble.score(features)
        distances = self._distances(inputs, model, [self.step])[0]
        with full_precision():
            return self._ensemble.weighed(distances)

    def _distances(self, inputs: Tensor, model: View, steps: Sequence[float]) -> Tensor:
        """Steps × inputs × members. One pass serves every gradient, and each later pass stops at its layer."""
        members, columns = self._ensemble.paired_with(model.level_names), []
        with tracking(inputs) as start:
            levels = model.levels(start, *model.level_names)
            uphill = [input_gradient(levels[n], member.away(levels[n]), start, again=True) for n, member in members]
        with torch.no_grad():
            for (name, member), gradient in zip(members, uphill, strict=True):
                moved = (model.levels(inputs - step * gradient.sign(), name) if step else levels for step in steps)
                columns.append(torch.stack([member.distances(found[name]) for found in moved]))
        return torch.stack(columns, dim=2)
