import torch
from torch import Tensor

from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.stats.products import product
from oodscope.stats.summary import MomentsOf, Request, SampleOf, Summary


class VirtualLogit(Detector, name="vim", needs=Needs.LOGITS | Needs.EMBEDDING | Needs.HEAD):
    """Energy plus the scaled residual off the embedding's main subspace (Wang et al. 2022, arXiv:2203.10807)."""

    dimensions: int | None = None
    """Of the main subspace. By default 1,000 from 2,048 dimensions, 512 from 768, and otherwise half."""

    origin: Tensor = fitted()
    residual_axes: Tensor = fitted()
    scale: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("dimensions", 0, whole=True)

    def requests(self, available: Needs) -> list[Request]:
        return [MomentsOf(), SampleOf()]

    def _fit(self, summary: Summary) -> None:
        gaussians, sample, head = (summary.gaussians[MomentsOf()], summary.samples[SampleOf()], summary.example.head)
        assert head is not None and sample.embedding is not None and sample.logits is not None
        weight, bias = (part.to(gaussians.means) for part in head)
        self.origin = -torch.linalg.pinv(weight, rtol=1e-6) @ bias
        offset = gaussians.centre - self.origin
        variances, axes = torch.linalg.eigh(gaussians.total_covariance() + offset.outer(offset))
        rank = min(summary.rows, int((variances > 1e-10 * variances[-1]).sum()))
        self.residual_axes = axes[:, : len(axes) - self._kept(len(axes), rank)]
        top_logit = sample.logits.amax(dim=1).mean()
        if top_logit <= 0:
            raise OodscopeError(
                f"`vim` scales by the mean top logit, which must be positive but is {top_logit:.3g}. "
                "Choose another detector."
            )
        self.scale = top_logit / self._residual(sample.embedding).mean().clamp_min(1e-12)

    def _kept(self, width: int, rank: int) -> int:
        if self.dimensions is None:
            usual = 1000 if width >= 2048 else 512 if width >= 768 else width // 2
            return usual if usual < rank else rank // 2
        if self.dimensions >= rank:
            raise OodscopeError(
                f"`vim` has dimensions={self.dimensions}, but the embedding's rank is {rank}, so the residual "
                "would be rounding noise. Lower it."
            )
        return self.dimensions

    def _residual(self, embedding: Tensor) -> Tensor:
        projected = product(embedding - self.origin.to(embedding), self.residual_axes.to(embedding))
        lengths: Tensor = torch.linalg.vector_norm(projected, dim=1)
        return lengths

    def _score(self, features: Supplied) -> Tensor:
        return self.scale * self._residual(features.embedding) - features.logits.logsumexp(dim=1)
