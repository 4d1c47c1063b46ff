"""Virtual outlier synthesis (Du et al. 2022, arXiv:2202.01197): its outliers, its loss and its score.

The class weights are fitted here, on the frozen model, and kept with the detector. A model from the `vos` recipe
therefore needs no extra weights, however it was saved.
"""

from typing import Any

import torch
from torch import Generator, Tensor, nn

from oodscope.arrays import unit_rows
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.summary import MomentsOf, Request, SampleOf, Summary

DRAWS = 10_000
RIDGE = 1e-4
REAL = SampleOf(2000, Needs.LOGITS | Needs.EMBEDDING)
PENALTY = 0.01  # on the logarithms of the weights, which the virtual outliers alone would drive to extremes


class VirtualOutliers(Detector, name="vos", needs=Needs.LOGITS | Needs.EMBEDDING | Needs.HEAD):
    """`energy` with a weight for each class, learned against virtual outliers (Du et al. 2022)."""

    log_weights: Tensor = fitted()

    def requests(self, available: Needs) -> list[Request]:
        return [MomentsOf(), REAL]

    def _fit(self, summary: Summary) -> None:
        gaussians, real, head = summary.gaussians[MomentsOf()], summary.samples[REAL].logits, summary.example.head
        assert real is not None and head is not None
        random = Generator().manual_seed(0)
        # In the order of the means, so that the names of the classes do not matter.
        means = gaussians.means[gaussians.means.sum(dim=1).argsort()]
        centres = means.repeat(max(1, REAL.size // len(means)), 1)
        virtual = head.logits(virtual_outliers(centres, covariance_root(gaussians.covariance), random))
        self.log_weights = best_log_weights(real.double().cpu(), virtual.double().cpu())

    def _score(self, features: Supplied) -> Tensor:
        return weighted_energy(features.logits, self.log_weights)


def weighted_energy(logits: Tensor, log_weights: Tensor) -> Tensor:
    return -(logits + log_weights).logsumexp(dim=1)


def separation_loss(real: Tensor, virtual: Tensor) -> Tensor:
    """The logistic loss over both sets of log-odds that a row is virtual."""
    return nn.functional.softplus(torch.cat([real, -virtual])).mean()


def covariance_root(covariance: Tensor) -> Tensor:
    """L with LLᵀ = the covariance and a ridge, which grows with large features lest rounding leave it singular."""
    ridge = RIDGE * covariance.diagonal().mean().clamp_min(1)
    root: Tensor = torch.linalg.cholesky_ex(covariance + ridge * torch.eye(len(covariance)).to(covariance)).L
    return root


def virtual_outliers(centres: Tensor, root: Tensor, random: Generator | None = None) -> Tensor:
    """For each centre, the least likely of `DRAWS` Gaussian draws, in one draw.

    Its direction is uniform, and its squared Mahalanobis distance is the largest of that many χ² numbers.
    """
    from scipy.special import chdtri

    uniform = torch.rand(len(centres), 1, generator=random, dtype=torch.float64).clamp_min(1e-12)
    distances = torch.from_numpy(chdtri(centres.shape[1], -(uniform.log() / DRAWS).expm1().numpy())).sqrt()
    return centres + (distances * unit_rows(torch.randn(centres.shape, generator=random))).to(root) @ root.T


def best_log_weights(real: Tensor, virtual: Tensor) -> Tensor:
    """By logistic regression on the weighted energy, which must be higher for the virtual outliers."""
    from scipy.optimize import minimize  # torch.optim takes seconds to import

    spread, middle = torch.std_mean(-torch.cat([real, virtual]).logsumexp(dim=1))

    @torch.inference_mode(False)
    @torch.enable_grad()
    def loss_and_gradient(flat: Any) -> tuple[float, Any]:
        unknowns = torch.tensor(flat, requires_grad=True)
        slope, offset, log_weights = unknowns[0], unknowns[1], unknowns[2:]
        energies = (weighted_energy(logits, log_weights) - float(middle) for logits in (real, virtual))
        loss = separation_loss(*(slope * energy / (float(spread) or 1) + offset for energy in energies))
        loss = loss + PENALTY * log_weights.square().mean()
        return float(loss.detach()), torch.autograd.grad(loss, unknowns)[0].numpy()

    start, bounds = [1.0, *[0.0] * (1 + real.shape[1])], [(0, None), *[(None, None)] * (1 + real.shape[1])]
    found = minimize(loss_and_gradient, start, jac=True, bounds=bounds, method="L-BFGS-B", options={"maxiter": 40})
    return torch.from_numpy(found.x[2:])
