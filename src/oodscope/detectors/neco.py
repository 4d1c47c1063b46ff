import torch
from torch import Tensor

from oodscope.detectors._shared import SHORTEST, lengths
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.stats.products import product
from oodscope.stats.summary import MomentsOf, Request, Summary


class NeuralCollapse(Detector, name="neco", needs=Needs.EMBEDDING):
    """Minus the share of the embedding's length in its main subspace (Ben Ammar et al. 2024, arXiv:2310.06823)."""

    dimensions: int | None = None
    """Of that subspace. By default enough for 90% of the variance, but at most 100 and at most half the rank."""
    standardise: bool = True
    by_logit: bool = False
    """Multiply by the top logit, as the paper does for transformers. That must be positive."""

    centre: Tensor = fitted()
    scales: Tensor = fitted()
    axes: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("dimensions", 1, whole=True)
        self._require_choice("standardise", (True, False))
        self._require_choice("by_logit", (True, False))

    def needs_of(self, available: Needs) -> Needs:
        return self.needs | Needs.LOGITS if self.by_logit else self.needs

    def requests(self, available: Needs) -> list[Request]:
        return [MomentsOf()]

    def _fit(self, summary: Summary) -> None:
        gaussians = summary.gaussians[MomentsOf()]
        self.centre, covariance = gaussians.centre, gaussians.total_covariance()
        spread = covariance.diagonal()
        live = spread > 1e-14 * self.centre.square()  # above float32's rounding of a constant
        typical = spread.mean().clamp_min(SHORTEST**2)
        self.scales = spread.where(live & self.standardise, typical).rsqrt()
        variances, axes = torch.linalg.eigh(covariance * self.scales.outer(self.scales))
        self.axes = axes[:, -self._kept(variances.flip(0), summary.rows) :]

    def _kept(self, variances: Tensor, rows: int) -> int:
        rank = min(rows, int((variances > 1e-8 * variances[0]).sum()))
        if self.dimensions is None:
            enough = 1 + int((variances.cumsum(dim=0) < 0.9 * variances.sum()).sum())
            return max(1, min(enough, 100, rank // 2))
        if self.dimensions >= rank:
            raise OodscopeError(
                f"`neco` has dimensions={self.dimensions}, but the embedding's rank is {rank}, so every ordinary "
                "input would score the same. Lower it."
            )
        return self.dimensions

    def _score(self, features: Supplied) -> Tensor:
        points = (features.embedding - self.centre).mul_(self.scales)
        share = lengths(product(points, self.axes)) / lengths(points).clamp_min(SHORTEST)
        return -share * features.logits.amax(dim=1) if self.by_logit else -share
