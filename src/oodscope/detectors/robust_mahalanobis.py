"""The Mahalanobis distance under the robust class Gaussians of RoG (Lee et al. 2019, arXiv:1901.11300)."""

from dataclasses import replace

import torch
from torch import Tensor

from oodscope.detectors.mahalanobis import Mahalanobis
from oodscope.features import Needs
from oodscope.stats.moments import Gaussians
from oodscope.stats.robust import discriminant, robust_gaussians
from oodscope.stats.summary import MomentsOf, Request, SampleOf, Summary


class RobustMahalanobis(Mahalanobis, name="robust-mahalanobis"):
    """`mahalanobis` for training data with wrong labels or foreign inputs, which it trims (Lee et al. 2019)."""

    fraction: float = 0.5
    """Of each class, the share that is sure to belong to it."""
    sample_size: int = 50_000
    """Trimming goes over the rows several times, so it works on a sample of at most this many."""

    def _check_options(self) -> None:
        super()._check_options()
        self._require_number("fraction", 0.1, 1)
        self._require_number("sample_size", 2, whole=True)

    def requests(self, available: Needs) -> list[Request]:
        return [MomentsOf(), SampleOf(self.sample_size, Needs.EMBEDDING)]

    def _fit(self, summary: Summary) -> None:
        plain, sample = summary.gaussians[MomentsOf()], summary.samples[SampleOf(self.sample_size, Needs.EMBEDDING)]
        labels = _nearest_class(sample.main, plain) if sample.labels is None else sample.labels
        robust = robust_gaussians(sample.main, labels, self.fraction).gaussians
        # A class too rare to be in the sample keeps its plain mean.
        means = plain.means.index_copy(0, torch.searchsorted(plain.labels, robust.labels), robust.means)
        counts = plain.counts * (robust.rows / plain.rows)
        gaussians = Gaussians(plain.labels, counts, means, robust.covariance)
        super()._fit(replace(summary, gaussians={MomentsOf(): gaussians}))


def _nearest_class(rows: Tensor, gaussians: Gaussians) -> Tensor:
    return gaussians.labels[discriminant(gaussians).logits(rows).argmax(dim=1)]
