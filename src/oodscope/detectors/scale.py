from torch import Tensor

from oodscope.detectors._shared import head_of, warn_if_signed
from oodscope.detectors.ash import sharpened, strongest
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.summary import Summary


class Scale(Detector, name="scale", needs=Needs.LOGITS | Needs.EMBEDDING | Needs.HEAD):
    """Energy with the embedding scaled as by `ash`, but nothing zeroed (Xu et al. 2024, arXiv:2310.00227)."""

    quantile: float = 0.85

    bias: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("quantile", 0, 1)

    def _fit(self, summary: Summary) -> None:
        self.bias = head_of(summary).bias.clone()
        warn_if_signed(self.name, summary)

    def _score(self, features: Supplied) -> Tensor:
        top = strongest(features.embedding, self.quantile)
        return -sharpened(features.logits, self.bias, features.embedding, top).logsumexp(dim=1)
