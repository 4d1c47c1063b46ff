"""Means of a stream, overall or by predicted class, for detectors that need no covariance."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from oodscope.features import Features
from oodscope.stats.ordering import top_places


@dataclass(frozen=True)
class MeansOf:
    """A request for the mean "embedding", or for a mean by predicted class: that of the "softmax", or that of
    the embeddings that are "correct"."""

    what: Literal["embedding", "softmax", "correct"] = "embedding"

    @property
    def reads_logits(self) -> bool:
        return self.what != "embedding"

    def of(self, features: Features) -> "Means":
        means = Means(self)
        means.update(features)
        return means


class Means:
    """`totals` has a row for each group: its sums and then its count, in float64. Shards merge by adding it."""

    def __init__(self, request: MeansOf) -> None:
        self.request = request
        self.totals = torch.zeros((), dtype=torch.float64)

    def update(self, block: Features) -> None:
        if self.request.reads_logits and block.logits is None:
            return  # a guard that fits its own head supplies these means afterwards
        if not self.request.reads_logits:
            assert block.embedding is not None
            sums = block.embedding.sum(dim=0, keepdim=True)
            counts = torch.full((1,), len(block), device=sums.device)
        else:
            rows, groups, count = self._grouped(block)
            sums = rows.new_zeros(count, rows.shape[1]).index_add_(0, groups, rows)
            counts = groups.bincount(minlength=count)
        self.totals = self.totals + torch.cat([sums.double(), counts[:, None]], dim=1)

    def _grouped(self, block: Features) -> tuple[Tensor, Tensor, int]:
        assert block.logits is not None
        predictions, classes = top_places(block.logits), block.logits.shape[1]
        if self.request.what == "softmax":
            return block.logits.softmax(dim=1), predictions, classes
        assert block.embedding is not None
        labels = predictions if block.labels is None else block.labels.to(predictions.device)
        return block.embedding, predictions + classes * (labels != predictions), 2 * classes

    def merge(self, other: "Means") -> None:
        self.totals = self.totals + (other.totals.to(self.totals.device) if self.totals.ndim else other.totals)

    def finish(self) -> tuple[Tensor, Tensor]:
        """Each group's mean, which is zero if it has no rows, and its count."""
        totals = self.totals
        if self.request.what == "correct":
            right, wrong = totals.chunk(2)
            # Where no more are right than chance would give, the labels do not number the outputs.
            totals = right.where(right[:, -1:] * len(right) > (right + wrong)[:, -1:], right + wrong)
        return totals[:, :-1] / totals[:, -1:].clamp_min(1), totals[:, -1]
