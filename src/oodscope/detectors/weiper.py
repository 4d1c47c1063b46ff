from collections.abc import Iterator

import torch
from torch import Tensor

from oodscope.arrays import exp_, unit_rows
from oodscope.detectors._shared import SHORTEST, head_of
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.products import product
from oodscope.stats.summary import Request, SampleOf, Summary

BINS = 100
FITTING_ROWS = 2000
MOST_WEIGHTS = 2**25
LOGITS_AT_ONCE = 1024


class WeightPerturbation(Detector, name="weiper", needs=Needs.EMBEDDING | Needs.HEAD):
    """How unusual the histograms of the embedding and of noisy heads' logits are (Granz et al. 2024, arXiv:2405.17164).

    The defaults are the paper's for CIFAR-10. It tunes all five anew for each model.
    """

    noise: float = 1.8
    logit_weight: float = 2.5
    msp_weight: float = 0.1
    embedding_smoothing: int = 4
    logit_smoothing: int = 15
    copies: int | None = None
    """Of the head. By default 100, or as many as fit in 128 MB."""

    weights: Tensor = fitted()
    bias: Tensor = fitted()
    ranges: Tensor = fitted()
    """The least and greatest training value of the embedding, and of the noisy logits."""
    usual: Tensor = fitted()
    """Their mean histograms."""

    def _check_options(self) -> None:
        for option in ("noise", "logit_weight", "msp_weight"):
            self._require_number(option, 0)
        for option in ("embedding_smoothing", "logit_smoothing"):
            self._require_number(option, 1, BINS, whole=True)
        self._require_number("copies", 1, 1000, whole=True)

    def requests(self, available: Needs) -> list[Request]:
        return [SampleOf()]

    def _fit(self, summary: Summary) -> None:
        rows = summary.samples[SampleOf()].main
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:FITTING_ROWS]]
        weight, self.bias = (part.to(rows, copy=True) for part in head_of(summary))
        copies = self.copies or max(1, min(100, MOST_WEIGHTS // weight.numel()))
        random = torch.randn(copies * len(weight), weight.shape[1], generator=torch.Generator().manual_seed(0))
        directions = unit_rows(random).to(weight).view(copies, *weight.shape)
        self.weights = directions.mul_(self.noise * weight.norm(dim=1, keepdim=True)).add_(weight)
        ends = torch.stack([end for logits in self._noisy_logits(rows) for end in logits.aminmax()])
        self.ranges = torch.stack([*rows.aminmax(), *ends.aminmax()]).view(2, 2)
        self.usual = torch.stack([shares.mean(dim=0) for shares in self._describe(rows)[:2]])

    def _noisy_logits(self, embedding: Tensor) -> Iterator[Tensor]:
        """Rows × copies × classes, for a few copies at a time."""
        for weights in self.weights.split(max(1, LOGITS_AT_ONCE // len(self.bias))):
            yield product(embedding, weights.flatten(0, 1).T).unflatten(1, weights.shape[:2]).add_(self.bias)

    def _describe(self, embedding: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's two histograms, as shares, and the mean top probability of the noisy heads."""
        counts, confidence = embedding.new_zeros(()), embedding.new_zeros(())
        for logits in self._noisy_logits(embedding):
            counts = counts + _histogram(logits.flatten(1), self.ranges[1])
            odds = exp_(logits.sub_(logits.amax(dim=2, keepdim=True)))
            confidence = confidence + odds.sum(dim=2).reciprocal_().sum(dim=1)
        return _shares(_histogram(embedding, self.ranges[0])), _shares(counts), confidence / len(self.weights)

    def _score(self, features: Supplied) -> Tensor:
        of_embedding, of_logits, confidence = self._describe(features.embedding)
        return (
            _divergence(of_embedding, self.usual[0], self.embedding_smoothing, 0.01)
            + self.logit_weight * _divergence(of_logits, self.usual[1], self.logit_smoothing, 0.025)
            - self.msp_weight * confidence
        )


def _histogram(values: Tensor, ends: Tensor) -> Tensor:
    """Counts for each row. Values beyond the ends go to two further bins, which are dropped."""
    scale = (BINS - 1e-4) / (ends[1] - ends[0]).clamp_min(SHORTEST)  # so that the greatest falls in the last bin
    bins = (values - ends[0]).mul_(scale).add_(1).clamp_(0, BINS + 1).nan_to_num_(0).long()
    counts = values.new_zeros(values.shape[0], BINS + 2)
    return counts.scatter_add_(1, bins, values.new_ones(()).expand_as(values))[:, 1:-1]


def _shares(counts: Tensor) -> Tensor:
    return counts / counts.sum(dim=-1, keepdim=True).clamp_min(SHORTEST)


def _divergence(shares: Tensor, usual: Tensor, width: int, floor: float) -> Tensor:
    """KL both ways, after smoothing `shares` with a box."""
    box = shares.new_ones(BINS, BINS).tril((width - 1) // 2).triu(-(width // 2)) / width
    own, usual = _shares(shares @ box + floor), _shares(usual + floor)
    return ((own - usual) * (own / usual).log()).sum(dim=1)
