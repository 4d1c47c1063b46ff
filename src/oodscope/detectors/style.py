import torch
from torch import Tensor

from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.density import affordable, principal_axes
from oodscope.stats.mixture import Mixture, fit_mixture
from oodscope.stats.summary import Request, SampleOf, Summary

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
        self.axes, self.remainder = principal_axes(rows, self.dimensions), rows.new_zeros(0)
        mean_square = rows.square().mean(dim=0) @ self.axes.square()
        if rows.shape[1] > WIDE * self.dimensions:
            least = (rows.norm(dim=1).mean() / 1000).clamp_min(1e-12)
            lengths = (centred - centred @ self.axes @ self.axes.T).norm(dim=1).clamp_min(least)
            self.remainder = torch.stack([least, lengths.log().mean().exp()])
            mean_square = torch.cat([mean_square, rows.new_ones(1)])
        mixture = fit_mixture(self._coordinates(rows), affordable(self.components, len(rows)), mean_square)
        self.whitening, self.means, self.log_weights = mixture

    def _coordinates(self, rows: Tensor) -> Tensor:
        centred = rows - self.centre
        reduced = centred @ self.axes
        if not len(self.remainder):
            return reduced
        least, typical = self.remainder
        lengths = (centred - reduced @ self.axes.T).norm(dim=1, keepdim=True).clamp_min(least)
        return torch.cat([reduced, (lengths / typical).log()], dim=1)

    def _score(self, features: Supplied) -> Tensor:
        return -Mixture(self.whitening, self.means, self.log_weights).log_density(self._coordinates(features.style))
