"""Gaussian mixtures, with one covariance for all components or one for each, by expectation-maximisation."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from oodscope.stats.whitening import few_rows_shrinkage, whitening

ITERATIONS = 100
TOLERANCE = 1e-3
TRIALS, TRIAL_ROWS = 4, 2000  # several starts on a sample find a better optimum than one on all rows, and sooner
K_MEANS_STEPS = 10
WELL_CONDITIONED = 0.01  # a covariance shrunk this much can be inverted in float32


class Mixture(NamedTuple):
    whitening: Tensor
    """D×d, or components×D×d where each has its own covariance."""
    means: Tensor
    """Whitened."""
    log_weights: Tensor
    """Of each component, with its Gaussian's normalising constant."""

    def squared_distances(self, rows: Tensor) -> Tensor:
        """Components × rows."""
        return (rows @ self.whitening - self.means[:, None]).square().sum(dim=2)

    def log_density(self, rows: Tensor) -> Tensor:
        return (self.log_weights[:, None] - self.squared_distances(rows) / 2).logsumexp(dim=0)


def fit_mixture(rows: Tensor, components: int, mean_square: Tensor, shared: bool = True) -> Mixture:
    """`rows` are centred float64; `mean_square` is each column's size before centring.

    The result is the same every time, in any order of the rows. A component that no row belongs to is dropped.
    """
    random = torch.Generator().manual_seed(0)
    by_length = torch.linalg.vector_norm(rows, dim=1).argsort()
    sample = rows[by_length[torch.randperm(len(rows), generator=random)[: max(TRIAL_ROWS, 20 * components)]]]
    trials = [_shared(sample, _k_means(sample, components, random), mean_square) for _ in range(TRIALS)]
    best = max(trials, key=lambda trial: trial[0])[1]
    shares = _shared_log_joint(rows, best).softmax(dim=0)
    return _shared(rows, shares, mean_square)[1] if shared else _separate(rows, shares, mean_square)


def mixture_of_classes(rows: Tensor, labels: Tensor, mean_square: Tensor, shrinkage: float | None) -> Mixture:
    """One Gaussian a class, with its own covariance. `rows` and `mean_square` are as for `fit_mixture`."""
    counts, width = labels.unique(return_counts=True)[1], rows.shape[1]
    whitenings, means = rows.new_empty(len(counts), width, width), rows.new_empty(len(counts), width)
    mean_square = mean_square + torch.stack([part.square().sum(dim=0) for part in rows.split(1024)]).sum(0) / len(rows)
    for index, members in enumerate(labels.argsort(stable=True).split(counts.tolist())):
        own = rows.index_select(0, members)
        mean = own.mean(dim=0)
        covariance = (own.sub_(mean).T @ own).div_(len(own))
        amount = few_rows_shrinkage(covariance, len(own) - 1) if shrinkage is None else shrinkage
        if amount < WELL_CONDITIONED:
            covariance = own.double().T @ own.double() / len(own)
        whitenings[index] = whitening(covariance, mean_square.to(covariance), amount)
        means[index] = mean @ whitenings[index]
    return Mixture(whitenings, means, (counts / len(rows)).log() + _log_constant(whitenings))


def _shared(rows: Tensor, shares: Tensor, mean_square: Tensor) -> tuple[float, Mixture]:
    """The mean log-likelihood and the mixture. The rows' scatter is taken once, so a step is two thin products."""
    total = rows.T @ rows / len(rows)
    shrinkage = few_rows_shrinkage(total, len(rows) - 1)
    previous = -math.inf
    for _ in range(ITERATIONS):
        _, weights, means = _members(rows, shares)
        whiten = whitening(total - (means.T * weights) @ means, mean_square, shrinkage)
        mixture = Mixture(whiten, means @ whiten, weights.log() + _log_constant(whiten))
        shares, likelihood = _expect(_shared_log_joint(rows, mixture))
        likelihood -= float((total @ whiten * whiten).sum()) / 2
        if abs(likelihood - previous) < TOLERANCE:
            break
        previous = likelihood
    return likelihood, mixture


def _shared_log_joint(rows: Tensor, mixture: Mixture) -> Tensor:
    """Components × rows, less each row's half squared length, which all components have in common."""
    offsets = mixture.log_weights - mixture.means.square().sum(dim=1) / 2
    return torch.addmm(offsets[:, None], mixture.means @ mixture.whitening.T, rows.T)


def _separate(rows: Tensor, shares: Tensor, mean_square: Tensor) -> Mixture:
    previous = -math.inf
    for _ in range(ITERATIONS):
        shares, weights, means = _members(rows, shares)
        whitenings, distances = [], []
        for share, mean in zip(shares, means, strict=True):
            centred, count = rows - mean, float(share.sum())
            covariance = (centred.T * share) @ centred / count
            whitenings.append(whitening(covariance, mean_square, few_rows_shrinkage(covariance, int(count))))
            distances.append((centred @ whitenings[-1]).square_().sum(dim=1))
        whiten = torch.stack(whitenings)
        mixture = Mixture(whiten, (means[:, None] @ whiten)[:, 0], weights.log() + _log_constant(whiten))
        shares, likelihood = _expect(mixture.log_weights[:, None] - torch.stack(distances) / 2)
        if abs(likelihood - previous) < TOLERANCE:
            break
        previous = likelihood
    return mixture


def _members(rows: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The shares, weights and means of the components that have rows."""
    counts = shares.sum(dim=1)
    if not (alive := counts > 1e-9).all():
        shares, counts = shares[alive], counts[alive]
    return shares, counts / len(rows), shares @ rows / counts[:, None]


def _expect(log_joint: Tensor) -> tuple[Tensor, float]:
    """Each component's share of each row, in place of `log_joint`, and the mean log-likelihood."""
    top = log_joint.amax(dim=0)
    shares = log_joint.sub_(top).clamp_min_(-80).exp_()  # exp is slow where it underflows
    sums = shares.sum(dim=0)
    return shares.div_(sums), float((sums.log() + top).mean())


def _log_constant(whiten: Tensor) -> Tensor:
    return whiten.diagonal(dim1=-2, dim2=-1).log().sum(dim=-1) - whiten.shape[-1] / 2 * math.log(2 * math.pi)


def _k_means(rows: Tensor, count: int, random: torch.Generator) -> Tensor:
    """One-hot memberships, components × rows, from a greedy k-means++ start (Arthur & Vassilvitskii 2007)."""
    lengths = rows.square().sum(dim=1)

    def squared_distances(centres: Tensor) -> Tensor:
        return torch.addmm(centres.square().sum(dim=1, keepdim=True) + lengths, centres, rows.T, alpha=-2).clamp_min_(0)

    chosen = [int(torch.randint(len(rows), (), generator=random))]
    nearest = squared_distances(rows[chosen])[0]
    while len(chosen) < count and nearest.sum() > 1e-12 * lengths.sum():
        candidates = torch.multinomial(nearest.cpu(), 2 + int(math.log(count)), replacement=True, generator=random)
        options = squared_distances(rows[candidates]).minimum(nearest)
        best = int(options.sum(dim=1).argmin())
        nearest = options[best]
        chosen.append(int(candidates[best]))
    centres = rows[chosen]
    for _ in range(K_MEANS_STEPS):
        distances = squared_distances(centres)
        members = torch.zeros_like(distances).scatter_(0, distances.min(dim=0, keepdim=True).indices, 1)
        members, _, centres = _members(rows, members)
    return members
