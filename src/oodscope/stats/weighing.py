"""Weighing a few signals into one score, by logistic regression of negatives against ordinary rows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import Array, as_array

PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
FOLDS = 4
FARTHEST = 1e3  # in deviations: a row beyond it must not set the scale of the whole fit


@dataclass(frozen=True)
class Weighing:
    """The score is (signals − centres) · weights."""

    centres: Tensor
    weights: Tensor
    loss: float = np.inf
    """The cross-validated log loss, by which candidate sets of signals are compared."""

    @classmethod
    def equal(cls, ordinary: Tensor) -> Self:
        """The mean of the signals, each standardised on the ordinary rows."""
        centres, spreads = centres_and_spreads(ordinary)
        return cls(centres, 1 / (spreads * len(spreads)))

    @classmethod
    def against(cls, ordinary: Tensor, negatives: Tensor, signed: bool) -> Self:
        """Both kinds count equally. Unless `signed`, no weight is negative, so no signal can hide another."""
        centres, spreads = centres_and_spreads(ordinary)
        standard = (torch.cat([ordinary, negatives]).double() - centres) / spreads
        rows = as_array(standard.nan_to_num(FARTHEST).clamp(-FARTHEST, FARTHEST))
        sizes = len(ordinary), len(negatives)
        signs, shares = np.repeat([-1.0, 1.0], sizes), np.repeat([0.5 / size for size in sizes], sizes)
        folds = np.concatenate([np.arange(size) % FOLDS for size in sizes])  # a row and its copy fall together

        def held_out_loss(penalty: float) -> float:
            fits = np.stack([_regress(rows, signs, shares * (folds != f), penalty, signed) for f in range(FOLDS)])
            return float(shares @ np.logaddexp(0, -signs * ((rows * fits[folds, :-1]).sum(axis=1) + fits[folds, -1])))

        loss, penalty = min((held_out_loss(penalty), penalty) for penalty in PENALTIES)
        weights = spreads.new_tensor(_regress(rows, signs, shares, penalty, signed)[:-1])
        if not weights.any():  # no signal is higher on the negatives
            weights += 1 / len(weights)
        return cls(centres, weights / spreads, loss)


def centres_and_spreads(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's median and half its central 68%, which stray rows cannot move."""
    scores = scores.double()
    low, median, high = scores.quantile(scores.new_tensor([0.16, 0.5, 0.84]), dim=0)
    # Where most scores are equal the central range is rounding noise, which must not be magnified.
    least = torch.maximum((scores - median).abs().mean(dim=0) / 10, 1e-4 * median.abs().clamp_min(1))
    return median, torch.maximum((high - low) / 2, least)


def _regress(rows: Array, signs: Array, shares: Array, penalty: float, signed: bool) -> Array:
    """The weights and then the intercept. scikit-learn's logistic regression takes no bounds."""
    from scipy.optimize import minimize  # slow to import, and not needed for checking

    def loss_and_gradient(fit: Array) -> tuple[float, Array]:
        weights, margins = fit[:-1], signs * (rows @ fit[:-1] + fit[-1])
        errors = -shares * signs * np.exp(-np.logaddexp(0, margins))
        loss = shares @ np.logaddexp(0, -margins) + penalty / 2 * weights @ weights
        return loss, np.append(errors @ rows + penalty * weights, errors.sum())

    bounds = [(None if signed else 0, None)] * rows.shape[1] + [(None, None)]
    fit: Array = minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds).x
    return fit
