import math

from torch import Tensor

from oodscope.detectors._shared import WithHead, lengths
from oodscope.detectors.base import Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.products import Whitener
from oodscope.stats.summary import MomentsOf, Request, Summary
from oodscope.stats.whitening import few_rows_shrinkage, whitening

UNIT_MOMENTS = MomentsOf(normalised=True)


class PredictiveRegret(WithHead, name="pnml"):
    """Regret of the head, were it refitted with the input under each label (Bibas et al. 2021, arXiv:2110.09246).

    The probabilities too are those of the embedding at unit length.
    """

    whitening: Tensor = fitted()
    """W such that WWᵀ inverts Σ f fᵀ. A pseudo-inverse would ignore directions that no training row takes."""

    def requests(self, available: Needs) -> list[Request]:
        return [UNIT_MOMENTS]

    def _fit(self, summary: Summary) -> None:
        super()._fit(summary)
        gaussians = summary.gaussians[UNIT_MOMENTS]
        scatter = (gaussians.total_covariance() + gaussians.centre.outer(gaussians.centre)) * summary.rows
        self.whitening = whitening(scatter, scatter.diagonal(), few_rows_shrinkage(scatter, summary.rows))

    def _derive(self) -> None:
        self._whiten = Whitener(self.whitening)

    def _score(self, features: Supplied) -> Tensor:
        leverage = lengths(self._whiten(features.unit_embedding)).square()[:, None]
        log_p = self._logits(features.unit_embedding).log_softmax(dim=1).clamp_min_(-60)
        p, drop = log_p.exp(), log_p.mul_(leverage / (1 + leverage)).expm1_()  # p^κ − 1
        # What each term of Σ p / (p + (1 − p) p^κ) has above p: the sum itself would round to 1.
        excess = p * (p - 1) * drop / (p + (1 - p) * (1 + drop))
        return excess.sum(dim=1).log1p() / math.log(log_p.shape[1])
