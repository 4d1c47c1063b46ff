"""The softmax baseline (Hendrycks & Gimpel 2017, arXiv:1610.02136).

Softmax probabilities round to 0 and 1 on confident inputs, which would tie their scores. Both scores here
are computed from the classes other than the top one, measured against the runner-up.
"""

import torch
from torch import Tensor

from oodscope.arrays import exp_
from oodscope.detectors.base import Detector, Supplied
from oodscope.features import Needs
from oodscope.stats.ordering import top_places

LOG_TINY = -690.0  # exp of this is near the smallest float64


def below_top(logits: Tensor) -> tuple[Tensor, Tensor]:
    """How far the runner-up trails the top logit; and the logits less the runner-up, the top one made very low."""
    place, lowest = top_places(logits)[:, None], torch.finfo(logits.dtype).min
    others = logits.scatter(1, place, lowest)
    runner_up = others.amax(dim=1, keepdim=True).clamp_min(lowest / 2)
    return (runner_up - logits.gather(1, place))[:, 0], others.sub_(runner_up)


def log_odds_against_top(logits: Tensor) -> Tensor:
    """log((1 − p) / p), for the largest softmax probability p."""
    gap, others = below_top(logits)
    return exp_(others).sum(dim=1).log_().add_(gap)


class MaxSoftmax(Detector, name="msp", needs=Needs.LOGITS):
    """The largest softmax probability p, as log((1 − p) / p) (Hendrycks & Gimpel 2017)."""

    def _score(self, features: Supplied) -> Tensor:
        return log_odds_against_top(features.logits)


class Entropy(Detector, name="entropy", needs=Needs.LOGITS):
    """Entropy of the softmax, −Σ p log p (Hendrycks & Gimpel 2017)."""

    def _score(self, features: Supplied) -> Tensor:
        gap, others = below_top(features.logits)
        terms = exp_(others.clamp_min_(-80).clone())
        gap, total, moment = gap.double(), terms.sum(dim=1).double(), terms.mul_(others).sum(dim=1).double()
        odds = gap.exp() * total
        weighted = -gap * total - moment
        entropy = odds.log1p() + gap.exp() * weighted / (1 + odds)
        # Where even float64 underflows, a positive stand-in below 1e-299 keeps the order.
        log_entropy = gap + (total + weighted).log()
        return torch.where(log_entropy < LOG_TINY, 2e-300 * LOG_TINY / log_entropy, entropy)
