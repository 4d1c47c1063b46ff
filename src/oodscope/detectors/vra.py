from torch import Tensor

from oodscope.detectors._shared import WithHead
from oodscope.detectors.base import Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.ordering import quantiles
from oodscope.stats.summary import Request, SampleOf, Summary


class VariationalRectification(WithHead, name="vra"):
    """Energy with each activation clipped to its own training quantiles (Xu et al. 2023, arXiv:2302.11716)."""

    low: float = 0.01
    high: float = 0.99

    floors: Tensor = fitted()
    caps: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("low", 0, 1)
        self._require_number("high", self.low, 1)

    def requests(self, available: Needs) -> list[Request]:
        return [SampleOf()]

    def _fit(self, summary: Summary) -> None:
        super()._fit(summary)
        self.floors, self.caps = quantiles(summary.samples[SampleOf()].main, self.low, self.high)

    def _score(self, features: Supplied) -> Tensor:
        return -self._logits(features.embedding.clamp(self.floors, self.caps)).logsumexp(dim=1)
