from torch import Tensor

from oodscope.detectors.base import Detector, Supplied
from oodscope.features import Needs


class Energy(Detector, name="energy", needs=Needs.LOGITS):
    """Free energy of the logits, −T log Σ exp(z / T) (Liu et al. 2020, arXiv:2010.03759)."""

    temperature: float = 1.0

    def _check_options(self) -> None:
        self._require_number("temperature", 1e-6, 1e6)

    def _score(self, features: Supplied) -> Tensor:
        logits = features.logits if self.temperature == 1 else features.logits / self.temperature
        return -self.temperature * logits.logsumexp(dim=1)
