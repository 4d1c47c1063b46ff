from torch import Tensor

from oodscope.detectors.base import Detector, Supplied
from oodscope.features import Needs


class MaxLogit(Detector, name="max-logit", needs=Needs.LOGITS):
    """Minus the largest logit (Hendrycks et al. 2022, arXiv:1911.11132)."""

    def _score(self, features: Supplied) -> Tensor:
        return -features.logits.amax(dim=1)
