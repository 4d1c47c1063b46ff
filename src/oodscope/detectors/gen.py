import torch
from torch import Tensor

from oodscope.arrays import exp_
from oodscope.detectors.base import Detector, Supplied
from oodscope.detectors.softmax_baseline import below_top
from oodscope.features import Needs
from oodscope.stats.ordering import top_values


class GeneralisedEntropy(Detector, name="gen", needs=Needs.LOGITS):
    """Generalised entropy, Σ (p (1 − p))^γ over the largest probabilities (Liu et al., CVPR 2023)."""

    gamma: float = 0.1
    top: int = 100
    """How many probabilities count."""

    def _check_options(self) -> None:
        self._require_number("gamma", 1e-6, 100)
        self._require_number("top", 2, whole=True)

    def _score(self, features: Supplied) -> Tensor:
        gap, others = below_top(features.logits)
        odds = exp_(others.clone()).sum(dim=1).log_().add_(gap)
        log_top = -torch.nn.functional.softplus(odds)
        counted = top_values(others, self.top - 1) if self.top < others.shape[1] else others
        log_p = counted.add_((gap + log_top)[:, None])
        log_rest = exp_(log_p.clone()).neg_().add_(1).log_()
        # For the top class 1 − p rounds to 0 while its power is still large, so it comes from the odds.
        return exp_(log_rest.add_(log_p).mul_(self.gamma)).sum(dim=1) + (self.gamma * (odds + 2 * log_top)).exp()
