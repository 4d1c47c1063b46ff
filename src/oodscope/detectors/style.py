import torch
from torch import Tensor

from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.mixture import component_log_densities, fit_mixture
from oodscope.stats.summary import Request, SampleOf, Summary

ROWS_PER_COMPONENT = 50


class StyleDensity(Detector, name="style", needs=Needs.LAYERS):
    """−log density of the first layer's channel statistics; decides `shifted` (Yang et al., arXiv:2204.05306)."""

    components: int = 3
    dimensions: int = 50
    """Wider statistics are first reduced to this many principal components."""

    centre: Tensor = fitted()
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
        axes = torch.eye(rows.shape[1]).to(rows)
        if rows.shape[1] > self.dimensions:
            kept = min(self.dimensions, max(1, len(rows) // 2))  # further axes would only fit noise
            axes = torch.linalg.eigh(centred.T @ centred).eigenvectors[:, -kept:]
        components = max(1, min(self.components, len(rows) // ROWS_PER_COMPONENT))
        mixture = fit_mixture(centred @ axes, components, rows.square().mean(dim=0) @ axes.square())
        self.whitening, self.means, self.log_weights = (axes @ mixture.whitening, mixture.means, mixture.log_weights)

    def _score(self, features: Supplied) -> Tensor:
        whitened = (features.style - self.centre) @ self.whitening
        return -component_log_densities(whitened, self.means, self.log_weights).logsumexp(dim=1)
