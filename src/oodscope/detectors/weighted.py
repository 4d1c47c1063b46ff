"""What the detectors that weigh several signals have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from oodscope.arrays import full_precision
from oodscope.detectors.base import Detector, Negatives, Supplied, fitted
from oodscope.errors import OodscopeError
from oodscope.features import Features, Needs
from oodscope.models.layers import Layers, as_text
from oodscope.options import choice
from oodscope.stats.summary import SampleOf, Summary
from oodscope.stats.weighing import Weighing

SCALING_ROWS = 1000


class Signed(Detector):
    signed: bool = True
    """Whether a weight may be negative."""

    def _check_options(self) -> None:
        super()._check_options()
        choice(self.signed, f"`signed` of `{self.name}`", (True, False))


class Weighted(Signed):
    """A weighted sum of `_signals`: an equal one once fitted, and a logistic regression's once tuned."""

    negatives: ClassVar[Negatives] = "required"

    centres: Tensor = fitted()
    weights: Tensor = fitted()

    def _signals(self, features: Supplied) -> Tensor:
        """One row of numbers an input."""
        raise NotImplementedError

    def _candidates(self) -> Sequence[Mapping[str, Any]]:
        """The values of options among which tuning chooses."""
        return [{}]

    def _weigh_equally(self, summary: Summary) -> None:
        sample = summary.samples[SampleOf()]
        rows = sample[:: max(1, len(sample) // SCALING_ROWS)]
        self.adopt(Weighing.equal(self._signals(cast(Supplied, rows))), rows.main)

    @torch.no_grad()
    @full_precision()
    def tune(self, ordinary: Features, negatives: Features | None = None) -> None:
        self._require_fitted()
        if negatives is None or not len(negatives) or not len(ordinary):
            raise OodscopeError(f"`{self.name}` is tuned on ordinary rows against negatives. Give some of both.")
        parts = [self._readable(rows).to(self.weights.device, self.weights.dtype) for rows in (ordinary, negatives)]
        if not all(rows.finite().all() for rows in parts):
            raise OodscopeError("The rows to tune on hold NaN or infinity. Mend or remove such rows.")
        tried = []
        for options in self._candidates():
            vars(self).update(options)
            known, novel = (self._signals(cast(Supplied, rows)) for rows in parts)
            tried.append((Weighing.against(known, novel, self.signed), options))
        weighing, options = min(tried, key=lambda each: each[0].loss)
        vars(self).update(options)
        self.adopt(weighing, self.weights)

    def adopt(self, weighing: Weighing, like: Tensor) -> None:
        self.centres, self.weights = weighing.centres.to(like), weighing.weights.to(like)

    def weighed(self, signals: Tensor) -> Tensor:
        return (signals - self.centres) @ self.weights

    def _score(self, features: Supplied) -> Tensor:
        return self.weighed(self._signals(features))


class Layered(Detector, needs=Needs.EMBEDDING | Needs.LAYERS):
    """A detector of `Features.levels`. Where the features have no inner layers, that is the embedding alone."""

    layers: Layers | None = "stages"
    """Which inner layers a guard taps: "stages", "late", "all", "none", or module names."""

    def _check_options(self) -> None:
        super()._check_options()
        self.layers = as_text(self.layers)

    def layers_wanted(self) -> Layers:
        return self.layers or ()

    def needs_of(self, available: Needs) -> Needs:
        return self.needs & (available | ~Needs.LAYERS)
