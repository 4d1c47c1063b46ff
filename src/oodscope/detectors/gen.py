import torch
from torch import Tensor

from oodscope.detectors.base import Detector, Supplied
from oodscope.detectors.softmax_baseline import log_odds_against_top
from oodscope.features import Needs
from oodscope.stats.ordering import top_values


class GeneralisedEntropy(Detector, name="gen", needs=Needs.LOGITS):
    """Generalised entropy, Σ (p (1 − p))^γ over the largest probabilities (Liu et al., CVPR 2023)."""

    gamma: float = 0.1
    top: int = 100
    """How many probabilities count."""

    def _check_options(self) -> None:
        self._require_number("gamma", 1e-6, 100)
        self._require_number("top", 1, whole=True)

    def _score(self, features: Supplied) -> Tensor:
        logits = features.logits
        odds = log_odds_against_top(logits)[:, None]
        log_top = -torch.nn.functional.softplus(odds)
        counted = top_values(logits, self.top) if self.top < logits.shape[1] else logits
        behind = counted - counted.amax(dim=1, keepdim=True)
        log_p = behind + log_top
        # For the top class 1 − p rounds to 0 while its power is still large, so it comes from the odds.
        log_rest = (1 - log_p.clamp_min(-80).exp_()).log_().where(behind < 0, odds + log_top)
        return log_p.add_(log_rest).mul_(self.gamma).exp_().sum(dim=1)
