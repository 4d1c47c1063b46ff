from torch import Tensor

from oodscope.arrays import exp_
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.means import MeansOf
from oodscope.stats.products import product
from oodscope.stats.summary import Request, Summary

LOG_FLOOR = -60.0  # keeps divergences finite, and products clear of slow subnormal numbers


class KLMatching(Detector, name="kl-matching", needs=Needs.LOGITS):
    """KL divergence of the softmax from the nearest class's mean softmax (Hendrycks et al. 2022, arXiv:1911.11132)."""

    log_templates: Tensor = fitted()

    def requests(self, available: Needs) -> list[Request]:
        return [MeansOf("softmax")]

    def _fit(self, summary: Summary) -> None:
        templates, counts = summary.means[MeansOf("softmax")].finish()
        self.log_templates = templates[counts > 0].log().clamp_min(LOG_FLOOR)

    def _score(self, features: Supplied) -> Tensor:
        behind = (features.logits - features.logits.amax(dim=1, keepdim=True)).clamp_min_(LOG_FLOOR)
        odds = exp_(behind.clone())  # the softmax, times `total`
        total, nearest = odds.sum(dim=1), product(odds, self.log_templates.T).amax(dim=1)
        return (behind.mul_(odds).sum(dim=1) - nearest) / total - total.log()
