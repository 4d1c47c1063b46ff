import torch
from torch import Tensor

from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.mixture import component_log_densities, fit_mixture
from oodscope.stats.summary import Request, SampleOf, Summary

ROWS_PER_COMPONENT = 50
WIDE = 3  # times `dimensions`


class StyleDensity(Detector, name="style", needs=Needs.LAYERS):
    """−log density of the first layer's channel statistics; decides `shifted` (Yang et al., arXiv:2204.05306)."""

    components: int = 3
    dimensions: int = 50
    """Wider statistics are first reduced to this many principal components. Of much wider ones the log
    length of the remainder is kept too, as that is where new vocabulary or texture shows."""

    centre: Tensor = fitted()
    axes: Tensor = fitted()
    remainder: Tensor = fitted()
    """The least and the typical length of the remainder; empty where it is not used."""
    whitening: Tensor = fitted()
    means: Tensor = fitted()
    log_weights: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("components", 1, whole=True)
        self._require_number("dimensions", 1, whole=True)

    def requests(self, available: Needs) -> list[Request]:
        return [SampleOf()]

    def _fit(self, summary: Summary) -> None:
        rows = summary.samples[SampleOf()].style.double()
        self.centre = rows.mean(dim=0)
        centred = rows - self.centre
        self.axes, self.remainder = torch.eye(rows.shape[1]).to(rows), rows.new_zeros(0)
        if rows.shape[1] > self.dimensions:
            variances, axes = torch.linalg.eigh(centred.T @ centred)
            rank = int((variances > 1e-8 * variances[-1]).sum())  # further axes would only fit rounding
            self.axes = axes[:, -max(1, min(self.dimensions, len(rows) // 2, rank)) :]
        mean_square = rows.square().mean(dim=0) @ self.axes.square()
        if rows.shape[1] > WIDE * self.dimensions:
            least = (rows.norm(dim=1).mean() / 1000).clamp_min(1e-12)
            lengths = (centred - centred @ self.axes @ self.axes.T).norm(dim=1).clamp_min(least)
            self.remainder = torch.stack([least, lengths.log().mean().exp()])
            mean_square = torch.cat([mean_square, rows.new_ones(1)])
        components = max(1, min(self.components, len(rows) // ROWS_PER_COMPONENT))
        mixture = fit_mixture(self._coordinates(rows), components, mean_square)
        self.whitening, self.means, self.log_weights = mixture.whitening, mixture.means, mixture.log_weights

    def _coordinates(self, rows: Tensor) -> Tensor:
        centred = rows - self.centre
        reduced = centred @ self.axes
        if not len(self.remainder):
            return reduced
        least, typical = self.remainder
        lengths = (centred - reduced @ self.axes.T).norm(dim=1, keepdim=True).clamp_min(least)
        return torch.cat([reduced, (lengths / typical).log()], dim=1)

    def _score(self, features: Supplied) -> Tensor:
        whitened = self._coordinates(features.style) @ self.whitening
        return -component_log_densities(whitened, self.means, self.log_weights).logsumexp(dim=1)
