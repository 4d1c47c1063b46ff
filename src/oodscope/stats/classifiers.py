"""Linear classifiers for embeddings that come with labels but no classifier."""

from typing import Any

import torch
from torch import Tensor

from oodscope.features import Features, Head
from oodscope.stats.moments import Gaussians

MOST_WORK = 10**10  # rows × dimensions × classes; beyond it, logistic regression takes minutes
PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
SHRINKAGE = 0.3
STEPS, WEIGHT_ERROR = 40, 1e-3


def fit_head(gaussians: Gaussians, sample: Features, classes: int) -> Head:
    """Logistic regression on a sample of rows; or, where that is too much work, the class Gaussians' own rule.

    A class with no rows is never predicted.
    """
    assert sample.embedding is not None and sample.labels is not None
    whitening = gaussians.whitening(SHRINKAGE)
    present = len(gaussians.labels)
    if present > 1 and sample.embedding.numel() * present <= MOST_WORK:
        rows = ((sample.embedding.double() - gaussians.centre) @ whitening).float()
        labels = torch.searchsorted(gaussians.labels, sample.labels.to(rows.device))
        weight, bias = (part.double() for part in _logistic(rows, labels, present))
    else:
        weight = (gaussians.means - gaussians.centre) @ whitening
        bias = -weight.square().sum(dim=1) / 2
    weight = weight @ whitening.T
    bias = bias - weight @ gaussians.centre
    # Far below the classes' mean logit, and so below the best, whatever the input.
    return Head(
        weight.mean(dim=0).repeat(classes, 1).index_copy_(0, gaussians.labels, weight),
        (bias.mean() - 50).repeat(classes).index_copy_(0, gaussians.labels, bias),
    )


def _logistic(rows: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """The penalty is lowered, from the last solution each time, while a fifth of the rows set aside gains."""
    rows = torch.nn.functional.pad(rows, (0, 1), value=1)
    aside = torch.zeros(len(rows), dtype=torch.bool, device=rows.device)
    aside[labels.argsort(stable=True)[4::5]] = True
    weight, best, chosen = rows.new_zeros(classes, rows.shape[1]), torch.inf, PENALTIES[0]
    for penalty in PENALTIES if aside.any() else ():
        tried = _descend(weight, rows[~aside], labels[~aside], penalty)
        loss = float(torch.nn.functional.cross_entropy(rows[aside] @ tried.T, labels[aside]))
        if loss >= best:
            break
        weight, best, chosen = tried, loss, penalty
    weight = _descend(weight, rows, labels, chosen)
    return weight[:, :-1], weight[:, -1]


def _descend(start: Tensor, rows: Tensor, labels: Tensor, penalty: float) -> Tensor:
    from scipy.optimize import minimize  # torch.optim takes seconds to import

    def loss_and_gradient(flat: Any) -> tuple[float, Any]:
        weight = torch.from_numpy(flat).to(rows).view_as(start)
        log_chances = (rows @ weight.T).log_softmax(dim=1)
        loss = torch.nn.functional.nll_loss(log_chances, labels) + penalty / 2 * weight.square().sum()
        errors = log_chances.clamp_min_(-40).exp_().scatter_add_(1, labels[:, None], -rows.new_ones(len(rows), 1))
        gradient = errors.T @ rows / len(rows) + penalty * weight
        return float(loss), gradient.double().cpu().numpy().ravel()

    first = start.double().cpu().numpy().ravel()
    limits = {"maxiter": STEPS, "gtol": WEIGHT_ERROR * penalty}  # a weak penalty makes the minimum flat
    found = minimize(loss_and_gradient, first, jac=True, method="L-BFGS-B", options=limits)
    return torch.from_numpy(found.x).to(rows).view_as(start)
