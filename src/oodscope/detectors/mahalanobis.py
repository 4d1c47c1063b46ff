"""Distance to the nearest class Gaussian (Lee et al. 2018, arXiv:1807.03888)."""

from typing import ClassVar, cast

from torch import Tensor

from oodscope.arrays import full_precision, unit_rows
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Features, Needs
from oodscope.stats.moments import Gaussians
from oodscope.stats.ordering import top_places
from oodscope.stats.products import Whitener, product
from oodscope.stats.summary import MomentsOf, Request, Summary


class Mahalanobis(Detector, name="mahalanobis", needs=Needs.EMBEDDING):
    """Squared distance to the nearest class mean, under a shared covariance (Lee et al. 2018)."""

    normalised: ClassVar[bool] = False

    shrinkage: float | None = None
    """Of the correlations towards zero, from 0 to 1. By default it is used only where rows are few."""

    centre: Tensor = fitted()
    whitening: Tensor = fitted()
    means: Tensor = fitted()
    half_lengths: Tensor = fitted()
    """Half the squared length of each whitened mean."""

    def _check_options(self) -> None:
        self._require_number("shrinkage", 0, 1)

    def requests(self, available: Needs) -> list[Request]:
        return [MomentsOf(self.normalised)]

    def _fit(self, summary: Summary) -> None:
        gaussians = summary.gaussians[MomentsOf(self.normalised)]
        self.centre = gaussians.centre.float().double()  # the same point in either precision
        assert summary.example.embedding is not None
        precision = summary.example.embedding.dtype
        self.whitening = self._projection(gaussians).to(precision)
        self.means = product((gaussians.means - self.centre).to(precision), self.whitening)
        self.half_lengths = self.means.square().sum(dim=1) / 2

    def _projection(self, gaussians: Gaussians) -> Tensor:
        return gaussians.whitening(self.shrinkage)

    def _derive(self) -> None:
        self._whiten = Whitener(self.whitening)

    def _whitened(self, features: Supplied) -> Tensor:
        rows = features.unit_embedding if self.normalised else features.embedding
        return self._whiten(rows - self.centre)

    def _to_nearest(self, points: Tensor) -> Tensor:
        """A product finds the nearest mean; a difference then gives the way there, free of cancellation."""
        nearest = top_places(product(points, self.means.T).sub_(self.half_lengths))
        return self.means.index_select(0, nearest).sub_(points)

    def _nearest(self, points: Tensor) -> Tensor:
        return self._to_nearest(points).square_().sum(dim=1)

    @full_precision()
    def distances(self, rows: Tensor) -> Tensor:
        """The score of bare rows."""
        return self._score(cast(Supplied, Features(rows)))

    @full_precision()
    def away(self, rows: Tensor) -> Tensor:
        """The direction in which that grows fastest, at unit length so that half precision can carry it."""
        features = Features(rows)
        gradient = -self._to_nearest(self._whitened(cast(Supplied, features))) @ self.whitening.T
        if self.normalised:  # a row's length then makes no difference
            gradient -= features.unit_embedding * (gradient * features.unit_embedding).sum(dim=1, keepdim=True)
        return unit_rows(gradient)

    def _score(self, features: Supplied) -> Tensor:
        return self._nearest(self._whitened(features))


class MahalanobisPlusPlus(Mahalanobis, name="mahalanobis++"):
    """`mahalanobis` on embeddings of unit length (Müller & Hein 2025, arXiv:2505.18032)."""

    normalised: ClassVar[bool] = True
