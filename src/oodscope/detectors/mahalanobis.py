"""Distance to the nearest class Gaussian (Lee et al. 2018, arXiv:1807.03888)."""

from typing import ClassVar

from torch import Tensor

from oodscope.arrays import unit_rows
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.moments import Gaussians
from oodscope.stats.products import product
from oodscope.stats.summary import MomentsOf, Request, Summary
from oodscope.stats.whitening import nearest_squared_distance


class Mahalanobis(Detector, name="mahalanobis", needs=Needs.EMBEDDING):
    """Squared distance to the nearest class mean, under a shared covariance (Lee et al. 2018)."""

    normalised: ClassVar[bool] = False

    shrinkage: float | None = None
    """Of the correlations towards zero, from 0 to 1. By default it is used only where rows are few."""

    centre: Tensor = fitted()
    whitening: Tensor = fitted()
    means: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("shrinkage", 0, 1)

    def requests(self, available: Needs) -> list[Request]:
        return [MomentsOf(self.normalised)]

    def _fit(self, summary: Summary) -> None:
        gaussians = summary.gaussians[MomentsOf(self.normalised)]
        self.centre = gaussians.centre.float().double()  # the same point in either precision
        self.whitening = self._projection(gaussians)
        self.means = product(gaussians.means - self.centre, self.whitening)

    def _projection(self, gaussians: Gaussians) -> Tensor:
        return gaussians.whitening(self.shrinkage)

    def _whitened(self, features: Supplied) -> Tensor:
        rows = unit_rows(features.embedding) if self.normalised else features.embedding
        return product(rows - self.centre, self.whitening)

    def _score(self, features: Supplied) -> Tensor:
        return nearest_squared_distance(self._whitened(features), self.means)


class MahalanobisPlusPlus(Mahalanobis, name="mahalanobis++"):
    """`mahalanobis` on embeddings of unit length (Müller & Hein 2025, arXiv:2505.18032)."""

    normalised: ClassVar[bool] = True
