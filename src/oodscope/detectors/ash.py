import torch
from torch import Tensor

from oodscope.detectors._shared import WithHead, warn_if_signed
from oodscope.detectors.base import Supplied
from oodscope.stats.ordering import top_values
from oodscope.stats.summary import Summary


class ActivationShaping(WithHead, name="ash"):
    """Energy with all but the embedding's largest entries zeroed (Djurisic et al. 2023, arXiv:2209.09858)."""

    variant: str = "s"
    """What becomes of those: "p" keeps them, "b" shares the row's sum among them, and "s" scales them up."""
    quantile: float = 0.9
    """The share that is zeroed."""

    def _check_options(self) -> None:
        self._require_choice("variant", ("p", "b", "s"))
        self._require_number("quantile", 0, 1)

    def _fit(self, summary: Summary) -> None:
        super()._fit(summary)
        warn_if_signed(self.name, summary)

    def _score(self, features: Supplied) -> Tensor:
        embedding = features.embedding
        top = strongest(embedding, self.quantile)
        kept = _kept(embedding, top)
        if self.variant == "b":
            return -self._logits(kept.mul_(embedding.sum(dim=1, keepdim=True) / top.shape[1])).logsumexp(dim=1)
        logits = self._logits(kept.mul_(embedding))
        return -(sharpened(logits, self.bias, embedding, top) if self.variant == "s" else logits).logsumexp(dim=1)


def strongest(embedding: Tensor, quantile: float) -> Tensor:
    """Each row's entries above that quantile of it; at least one."""
    width = embedding.shape[1]
    return top_values(embedding, max(1, width - round(quantile * width)))


def sharpened(logits: Tensor, bias: Tensor, embedding: Tensor, top: Tensor) -> Tensor:
    """The logits of an embedding exp(r) times as large, r being its sum over that of `top`. They need float64."""
    ratio = embedding.sum(dim=1).double() / top.sum(dim=1).clamp_min(torch.finfo(top.dtype).tiny)
    return torch.addcmul(bias, logits - bias, ratio.clamp_max(600).exp()[:, None])


def _kept(embedding: Tensor, top: Tensor) -> Tensor:
    """1 for the entries in `top`, and 0 for the others. Tied entries share their places, as no order is right."""
    least = top.amin(dim=1, keepdim=True)
    side = (embedding - least).sign_()
    tied = 1 - side.abs()
    share = (top == least).sum(dim=1, keepdim=True) / tied.sum(dim=1, keepdim=True)
    return side.relu_().addcmul_(tied, share)
