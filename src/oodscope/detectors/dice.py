from torch import Tensor

from oodscope.detectors._shared import WithHead
from oodscope.detectors.base import Supplied
from oodscope.features import Needs
from oodscope.stats.means import MeansOf
from oodscope.stats.ordering import quantiles
from oodscope.stats.summary import Request, Summary


class DirectedSparsification(WithHead, name="dice"):
    """Energy from only the weights that add most on the mean embedding (Sun & Li 2022, arXiv:2111.09805)."""

    quantile: float = 0.9
    """The share of the weights that is zeroed."""

    def _check_options(self) -> None:
        self._require_number("quantile", 0, 1)

    def requests(self, available: Needs) -> list[Request]:
        return [MeansOf()]

    def _fit(self, summary: Summary) -> None:
        super()._fit(summary)
        contributions = self.weight * summary.means[MeansOf()].finish()[0]
        [least] = quantiles(contributions.reshape(-1, 1), self.quantile)
        self.weight = self.weight * (contributions > least)

    def _score(self, features: Supplied) -> Tensor:
        return -self._logits(features.embedding).logsumexp(dim=1)
