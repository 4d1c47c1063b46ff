"""The Mahalanobis distance at several layers, and with input pre-processing (Lee et al. 2018, arXiv:1807.03888)."""

from collections.abc import Sequence
from typing import ClassVar, cast

import torch
from torch import Tensor

from oodscope.arrays import full_precision
from oodscope.detectors.base import ModelDetector, Negatives, Supplied
from oodscope.detectors.mahalanobis import Mahalanobis
from oodscope.detectors.weighted import Layered, Weighted
from oodscope.features import Features, Needs
from oodscope.models.view import View, input_gradient, tracking
from oodscope.stats.summary import LevelMoments, MomentsOf, Request, SampleOf, Summary
from oodscope.stats.weighing import Weighing

STEPS = (0, 0.0005, 0.001, 0.0014, 0.002, 0.005, 0.01)  # shares of the inputs' range


class MahalanobisEnsemble(Layered, Weighted, name="mahalanobis-ensemble"):
    """A weighted sum of `mahalanobis` at each stage of the model (Lee et al. 2018)."""

    # The paper lets weights be negative. An input far out at such a layer would then pass as ordinary.
    signed: ClassVar[bool] = False

    def requests(self, available: Needs) -> list[Request]:
        return [LevelMoments(), SampleOf()]

    def _fit(self, summary: Summary) -> None:
        self.members = [
            Mahalanobis().learn(Summary(summary.rows, Features(rows), {MomentsOf(): summary.levels[name]}, {}))
            for name, rows in summary.example.levels.items()
        ]
        self._weigh_equally(summary)

    @property
    def by_level(self) -> list[Mahalanobis]:
        return cast(list[Mahalanobis], self.members)

    def _signals(self, features: Supplied) -> Tensor:
        pairs = zip(self.by_level, features.levels.values(), strict=True)
        return torch.stack([member.distances(rows) for member, rows in pairs], dim=1)


class FullMahalanobis(
    Layered, ModelDetector, name="mahalanobis-full", needs=Needs.EMBEDDING | Needs.LAYERS | Needs.GRADIENTS
):
    """`mahalanobis-ensemble`, after a step towards the nearest class at each layer (Lee et al. 2018)."""

    negatives: ClassVar[Negatives] = "required"

    step: float | None = None
    """In the units of the raw inputs, before `preprocess`. Tuned by default."""

    def _check_options(self) -> None:
        super()._check_options()
        self._require_number("step", 0, 1e6)

    def requests(self, available: Needs) -> list[Request]:
        return MahalanobisEnsemble().requests(available)

    def _fit(self, summary: Summary) -> None:
        self.members = [MahalanobisEnsemble(layers=self.layers).learn(summary)]

    @property
    def _ensemble(self) -> MahalanobisEnsemble:
        return cast(MahalanobisEnsemble, self.members[0])

    def tune_inputs(self, ordinary: Sequence[Tensor], negatives: Sequence[Tensor], model: View) -> None:
        steps = [share * model.span for share in STEPS] if self.step is None else [self.step]
        known, novel = (
            torch.cat([self._distances(batch, model, steps) for batch in batches], dim=1)
            for batches in (ordinary, negatives)
        )
        weighings = [Weighing.against(*pair, self._ensemble.signed) for pair in zip(known, novel, strict=True)]
        weighing, self.step = min(zip(weighings, steps, strict=True), key=lambda each: each[0].loss)
        self._ensemble.adopt(weighing, known)

    def score_inputs(self, inputs: Tensor, features: Features, model: View) -> Tensor:
        if not self.step:
            return self._ensemble.score(features)
        distances = self._distances(inputs, model, [self.step])[0]
        with full_precision():
            return self._ensemble.weighed(distances)

    def _distances(self, inputs: Tensor, model: View, steps: Sequence[float]) -> Tensor:
        """Steps × inputs × layers. One pass serves every layer's gradient, and each later pass stops at its layer."""
        members = dict(zip(model.level_names, self._ensemble.by_level, strict=True))
        with tracking(inputs) as start:
            levels = model.levels(start, *members)
            uphill = {
                name: input_gradient(rows, members[name].away(rows.detach()), start, again=True).sign()
                for name, rows in levels.items()
            }

        def distances(name: str, step: float) -> Tensor:
            rows = model.levels(inputs - step * uphill[name], name)[name] if step else levels[name].detach()
            return members[name].distances(rows)

        with torch.no_grad():
            return torch.stack([torch.stack([distances(name, step) for name in members], dim=1) for step in steps])
