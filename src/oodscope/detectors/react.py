from torch import Tensor

from oodscope.detectors._shared import WithHead
from oodscope.detectors.base import Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.ordering import quantiles
from oodscope.stats.summary import Request, SampleOf, Summary


class RectifiedActivations(WithHead, name="react"):
    """Energy with the embedding capped at a quantile of training activations (Sun et al. 2021, arXiv:2111.12797)."""

    quantile: float = 0.9

    cap: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("quantile", 0, 1)

    def requests(self, available: Needs) -> list[Request]:
        return [SampleOf()]

    def _fit(self, summary: Summary) -> None:
        super()._fit(summary)
        [self.cap] = quantiles(summary.samples[SampleOf()].main.reshape(-1, 1), self.quantile)

    def _score(self, features: Supplied) -> Tensor:
        return -self._logits(features.embedding.minimum(self.cap)).logsumexp(dim=1)
