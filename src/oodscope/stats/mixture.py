"""Gaussian mixtures with one shared covariance, fitted by expectation-maximisation."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from oodscope.stats.whitening import few_rows_shrinkage, whitening

ITERATIONS = 100
TOLERANCE = 1e-3


@dataclass(frozen=True)
class Mixture:
    whitening: Tensor
    means: Tensor
    """Whitened."""
    log_weights: Tensor
    """Of each component, with the Gaussian's normalising constant."""


def component_log_densities(whitened: Tensor, means: Tensor, log_weights: Tensor) -> Tensor:
    return log_weights.sub((whitened[:, None] - means).square_().sum(dim=2), alpha=0.5)


def fit_mixture(rows: Tensor, components: int, mean_square: Tensor) -> Mixture:
    """`rows` are centred float64; `mean_square` is each column's size before centring."""
    total = rows.T @ rows / len(rows)
    shrinkage = few_rows_shrinkage(total, len(rows) - 1)
    shares = _k_means(rows, components)
    previous = -math.inf
    for _ in range(ITERATIONS):
        shares = shares[:, shares.sum(dim=0) > 1e-9]
        weights = shares.mean(dim=0)
        means = shares.T @ rows / shares.sum(dim=0)[:, None]
        whiten = whitening(total - (means.T * weights) @ means, mean_square, shrinkage)
        constant = whiten.diagonal().log().sum() - rows.shape[1] / 2 * math.log(2 * math.pi)
        mixture = Mixture(whiten, means @ whiten, weights.log() + constant)
        joint = component_log_densities(rows @ whiten, mixture.means, mixture.log_weights)
        likelihood = float(joint.logsumexp(dim=1).mean())
        if abs(likelihood - previous) < TOLERANCE:
            break
        shares, previous = joint.softmax(dim=1), likelihood
    return mixture


def _k_means(rows: Tensor, count: int) -> Tensor:
    """One-hot memberships. Starting from equal slices along the main axis needs no random seed."""
    axis = torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -1]
    axis = axis * axis[axis.abs().argmax()].sign()
    nearest = (rows @ axis).argsort(stable=True).argsort() * count // len(rows)
    for _ in range(ITERATIONS):
        members = torch.nn.functional.one_hot(nearest).to(rows)
        members = members[:, members.any(dim=0)]
        moved = torch.cdist(rows, members.T @ rows / members.sum(dim=0)[:, None]).argmin(dim=1)
        if torch.equal(moved, nearest):
            break
        nearest = moved
    return members
