"""Relative Mahalanobis distance (Ren et al. 2021, arXiv:2106.09022).

Once whitened, the covariance of all the data is the identity plus that of the class means. The two distances
therefore cancel outside the span of the means, and only that span, of at most K dimensions, is kept.
"""

from typing import ClassVar

import torch
from torch import Tensor

from oodscope.detectors.base import Supplied, fitted
from oodscope.detectors.mahalanobis import Mahalanobis
from oodscope.errors import OodscopeError
from oodscope.stats.moments import Gaussians
from oodscope.stats.products import product


class RelativeMahalanobis(Mahalanobis, name="relative-mahalanobis"):
    """`mahalanobis` less the squared distance under one Gaussian of all the data (Ren et al. 2021)."""

    background_mean: Tensor = fitted()
    background_precisions: Tensor = fitted()

    def _projection(self, gaussians: Gaussians) -> Tensor:
        if len(gaussians.labels) < 2:
            raise OodscopeError(
                f"`{self.name}` is zero everywhere for a single class. Give labels of at least two classes, "
                "or use `mahalanobis`."
            )
        whitening = gaussians.whitening(self.shrinkage)
        axes, deviations, _ = torch.linalg.svd(product(gaussians.spread(), whitening).T, full_matrices=False)
        projection = product(whitening, axes)
        self.background_mean = (gaussians.centre - self.centre) @ projection
        self.background_precisions = 1 / (1 + deviations.square())
        return projection

    def _score(self, features: Supplied) -> Tensor:
        points = self._whitened(features)
        background = (points - self.background_mean).square_() @ self.background_precisions
        return self._nearest(points) - background


class RelativeMahalanobisPlusPlus(RelativeMahalanobis, name="relative-mahalanobis++"):
    """`relative-mahalanobis` on embeddings of unit length (Müller & Hein 2025, arXiv:2505.18032)."""

    normalised: ClassVar[bool] = True
