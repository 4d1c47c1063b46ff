from typing import ClassVar

from torch import Tensor

from oodscope.detectors._shared import positive_mean
from oodscope.detectors.base import Supplied
from oodscope.detectors.knn import NearestNeighbour
from oodscope.features import Features, Needs


class NeighbourGuidance(NearestNeighbour, name="nnguide", needs=Needs.LOGITS | Needs.EMBEDDING):
    """Energy times the mean cosine to the k nearest confident training rows (Park et al. 2023, arXiv:2309.14888)."""

    usual_k: ClassVar[int] = 10

    def _bank(self, sample: Features) -> Tensor:
        assert sample.logits is not None
        confidence = sample.logits.logsumexp(dim=1, keepdim=True)
        positive_mean(self.name, "log-sum-exp of the logits", confidence)
        return super()._bank(sample).mul_(confidence)

    def _score(self, features: Supplied) -> Tensor:
        return -features.logits.logsumexp(dim=1) * self._search.mean_product(features.unit_embedding)
