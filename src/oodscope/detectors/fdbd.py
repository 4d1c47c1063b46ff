from torch import Tensor

from oodscope.detectors._shared import SHORTEST, head_of, lengths
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.means import MeansOf
from oodscope.stats.ordering import top_places
from oodscope.stats.products import product
from oodscope.stats.summary import Request, Summary


class DecisionBoundary(Detector, name="fdbd", needs=Needs.LOGITS | Needs.EMBEDDING | Needs.HEAD):
    """Minus the mean distance to the decision boundaries, over that to the mean (Liu & Qin 2024, arXiv:2312.11536)."""

    centre: Tensor = fitted()
    factors: Tensor = fitted()
    """K×K: what a gap between two logits adds to the mean distance. Zero where the weights are the same."""

    def requests(self, available: Needs) -> list[Request]:
        return [MeansOf()]

    def _fit(self, summary: Summary) -> None:
        self.centre = summary.means[MeansOf()].finish()[0][0]
        weight = head_of(summary).weight
        products = product(weight, weight.T)
        sizes = products.diagonal() + products.diagonal()[:, None]
        squares = sizes - 2 * products
        apart = squares > 1e-12 * sizes
        self.factors = squares.rsqrt().where(apart, 0) / apart.sum(dim=1, keepdim=True).clamp_min(1)

    def _score(self, features: Supplied) -> Tensor:
        gaps = features.logits.amax(dim=1, keepdim=True) - features.logits
        distance = gaps.mul_(self.factors.index_select(0, top_places(features.logits))).sum(dim=1)
        return -distance / lengths(features.embedding - self.centre).clamp_min(SHORTEST)
