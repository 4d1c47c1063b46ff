"""Deep ensembles (Lakshminarayanan et al. 2017, arXiv:1612.01474), and the scores of several predictions."""

from typing import cast

import torch
from torch import Tensor

from oodscope.detectors.base import Detector, Supplied
from oodscope.detectors.softmax_baseline import log_odds_against_top
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.models.ensemble import disagreement, log_mean_softmax
from oodscope.models.layers import Layers
from oodscope.stats.summary import Request, SampleOf, Summary

MEASURES = ("max-probability", "entropy", "mutual-information")
GLANCE = SampleOf(20)


class SeveralPredictions(Detector):
    measure: str = "entropy"
    """Of the mean softmax: `max-probability` (as in `msp`) or `entropy`. Or `mutual-information`, the part of that
    entropy which comes from disagreement."""

    def _check_options(self) -> None:
        self._require_choice("measure", MEASURES)

    def _doubt(self, logits: Tensor) -> Tensor:
        """From rows × predictions × classes. In float64, since confident rows would tie."""
        if self.measure == "mutual-information":
            return disagreement(logits.double())
        mean = log_mean_softmax(logits.double())
        return -(mean.exp() * mean).sum(dim=1) if self.measure == "entropy" else log_odds_against_top(mean)


class DeepEnsemble(SeveralPredictions, name="ensemble", needs=Needs.LOGITS | Needs.LAYERS):
    """The doubt of the networks in an `oodscope.Ensemble` (Lakshminarayanan et al. 2017)."""

    def layers_wanted(self) -> Layers:
        return "votes"

    def requests(self, available: Needs) -> list[Request]:
        return [GLANCE]

    def _fit(self, summary: Summary) -> None:
        votes = _votes(cast(Supplied, summary.samples[GLANCE]))
        chances = ((votes >= 0).all(dim=2) & ((votes.sum(dim=2) - 1).abs() < 1e-2)).all(dim=0)
        if chances.any():
            raise OodscopeError(
                f"Member {int(chances.nonzero()[0]) + 1} of the ensemble returns probabilities. Take its softmax off."
            )

    def _score(self, features: Supplied) -> Tensor:
        return self._doubt(_votes(features))


def _votes(features: Supplied) -> Tensor:
    found = [values for name, values in features.levels.items() if name.endswith("votes")]
    if not found:
        raise OodscopeError('`ensemble` reads its members\' logits. Extract from an Ensemble with layers="votes".')
    return torch.unflatten(found[-1], 1, (-1, features.logits.shape[1]))
