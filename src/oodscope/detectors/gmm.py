import math

import torch
from torch import Tensor

from oodscope.detectors._shared import LARGE_SAMPLE, lengths
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.density import principal_axes
from oodscope.stats.mixture import mixture_of_classes
from oodscope.stats.products import Whitener, product
from oodscope.stats.summary import Request, Summary, classes_of

MOST_NUMBERS = 2**26  # in all the covariances together
COLUMNS_AT_ONCE = 4096


class ClassMixture(Detector, name="gmm", needs=Needs.EMBEDDING):
    """Minus the log density of the embedding under one Gaussian a class, each with its own covariance."""

    shrinkage: float | None = None
    """Of the correlations towards zero, from 0 to 1. By default it is used only where a class has few rows."""
    dimensions: int | None = None
    """How many principal components to keep. By default all, unless the covariances would pass 256 MB."""

    centre: Tensor = fitted()
    axes: Tensor = fitted()
    """With no columns, if the embedding is not reduced."""
    whitening: Tensor = fitted()
    means: Tensor = fitted()
    log_weights: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("shrinkage", 0, 1)
        self._require_number("dimensions", 1, whole=True)

    def requests(self, available: Needs) -> list[Request]:
        return [LARGE_SAMPLE]

    def _fit(self, summary: Summary) -> None:
        sample = summary.samples[LARGE_SAMPLE]
        rows, labels = sample.main, classes_of(sample).to(sample.main.device)
        kept = self.dimensions or math.isqrt(MOST_NUMBERS // len(labels.unique()))
        self.centre = rows.mean(dim=0)
        self.axes = principal_axes(rows, kept).to(rows) if kept < rows.shape[1] else rows.new_zeros(rows.shape[1], 0)
        sizes = self.centre.square() @ self.axes.square() if self.axes.numel() else self.centre.square()
        mixture = mixture_of_classes(self._points(rows), labels, sizes, self.shrinkage)
        self.whitening, self.means, self.log_weights = mixture

    def _points(self, embedding: Tensor) -> Tensor:
        return product(embedding - self.centre, self.axes) if self.axes.numel() else embedding - self.centre

    def _derive(self) -> None:
        step = max(1, COLUMNS_AT_ONCE // self.means.shape[1])
        self._groups = list(
            zip(map(Whitener, self.whitening.split(step)), self.means[:, None].split(step), strict=True)
        )

    def _score(self, features: Supplied) -> Tensor:
        points = self._points(features.embedding)
        distances = torch.cat([lengths(whiten(points).sub_(means)) for whiten, means in self._groups])
        return -(self.log_weights[:, None] - distances.square() / 2).logsumexp(dim=0)
