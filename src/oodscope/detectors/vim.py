"""Virtual-logit matching, and the residual that it is built on (Wang et al. 2022, arXiv:2203.10807)."""

import torch
from torch import Tensor

from oodscope.detectors._shared import SHORTEST, head_of, lengths, positive_mean
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.stats.products import product
from oodscope.stats.summary import MomentsOf, Request, SampleOf, Summary


class Residual(Detector, name="residual", needs=Needs.EMBEDDING | Needs.HEAD):
    """Length of the embedding outside its main subspace (Wang et al. 2022, arXiv:2203.10807)."""

    dimensions: int | None = None
    """Of the main subspace. By default 1,000 from 2,048 dimensions, 512 from 768, and otherwise half."""

    origin: Tensor = fitted()
    residual_axes: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("dimensions", 0, whole=True)

    def requests(self, available: Needs) -> list[Request]:
        return [MomentsOf()]

    def _fit(self, summary: Summary) -> None:
        gaussians, (weight, bias) = summary.gaussians[MomentsOf()], head_of(summary)
        self.origin = -torch.linalg.pinv(weight, rtol=1e-6) @ bias
        offset = gaussians.centre - self.origin
        variances, axes = torch.linalg.eigh(gaussians.total_covariance() + offset.outer(offset))
        rank = min(summary.rows, int((variances > 1e-10 * variances[-1]).sum()))
        self.residual_axes = axes[:, : len(axes) - self._kept(len(axes), rank)]

    def _kept(self, width: int, rank: int) -> int:
        if self.dimensions is None:
            usual = 1000 if width >= 2048 else 512 if width >= 768 else width // 2
            return usual if usual < rank else rank // 2
        if self.dimensions >= rank:
            raise OodscopeError(
                f"`{self.name}` has dimensions={self.dimensions}, but the embedding's rank is {rank}, so the "
                "residual would be rounding noise. Lower it."
            )
        return self.dimensions

    def _residual(self, embedding: Tensor) -> Tensor:
        return lengths(product(embedding - self.origin, self.residual_axes))

    def _score(self, features: Supplied) -> Tensor:
        return self._residual(features.embedding)


class VirtualLogit(Residual, name="vim", needs=Needs.LOGITS | Needs.EMBEDDING | Needs.HEAD):
    """Energy plus `residual`, scaled to the size of the top logit (Wang et al. 2022, arXiv:2203.10807)."""

    scale: Tensor = fitted()

    def requests(self, available: Needs) -> list[Request]:
        return [MomentsOf(), SampleOf()]

    def _fit(self, summary: Summary) -> None:
        super()._fit(summary)
        sample = summary.samples[SampleOf()]
        assert sample.logits is not None
        top_logit = positive_mean(self.name, "top logit", sample.logits.amax(dim=1))
        self.origin, self.residual_axes = self.origin.to(sample.main), self.residual_axes.to(sample.main)
        self.scale = top_logit / self._residual(sample.main).mean().clamp_min(SHORTEST)

    def _score(self, features: Supplied) -> Tensor:
        return self.scale * self._residual(features.embedding) - features.logits.logsumexp(dim=1)
