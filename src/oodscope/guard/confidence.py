"""Turning logits into the chance that the prediction is right."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from oodscope.detectors.softmax_baseline import log_odds_against_top
from oodscope.stats.temperature import fit_temperature

MOST_ROWS = 20_000  # ample for three numbers


@dataclass(frozen=True)
class Confidence:
    """Temperature scaling (Guo et al. 2017), then a logistic fit of the top class's log-odds (Platt 1999).

    The second step mends what one temperature cannot, such as errors that do not fade with the margin.
    The defaults give the plain softmax.
    """

    temperature: float = 1.0
    slope: float = 1.0
    intercept: float = 0.0

    def __call__(self, logits: Tensor) -> Tensor:
        against = log_odds_against_top(logits / self.temperature).double()
        return (-self.slope * against + self.intercept).sigmoid()

    @classmethod
    def fit(cls, logits: Tensor, labels: Tensor) -> Self:
        step = math.ceil(len(labels) / MOST_ROWS)
        logits, labels = logits[::step], labels[::step].to(logits.device)
        temperature = fit_temperature(logits, labels)
        log_odds = -log_odds_against_top(logits / temperature).double()
        return cls(temperature, *_logistic(log_odds.cpu(), (logits.argmax(dim=1) == labels).cpu()))


def _logistic(log_odds: Tensor, correct: Tensor) -> tuple[float, float]:
    """Damped Newton steps, with a prior at no change that small holdouts fall back on."""
    design = torch.stack([log_odds, torch.ones_like(log_odds)], dim=1)
    prior, precision = design.new_tensor([1.0, 0.0]), design.new_tensor([10.0, 1.0])
    signs = correct * 2 - 1

    def loss(weights: Tensor) -> float:
        misfit = torch.nn.functional.softplus(-signs * (design @ weights)).sum()
        return float(misfit + (precision * (weights - prior) ** 2).sum() / 2)

    weights = prior
    for _ in range(50):
        chance = (design @ weights).sigmoid()
        gradient = design.T @ (chance - correct.double()) + precision * (weights - prior)
        step = torch.linalg.solve((design.T * chance * (1 - chance)) @ design + precision.diag(), gradient)
        while loss(weights - step) > loss(weights) and step.abs().max() > 1e-6:
            step = step / 2
        weights = weights - step
        if step.abs().max() < 1e-5:
            break
    # A negative slope would reverse the model's own order of certainty.
    return (float(weights[0]), float(weights[1])) if weights[0] > 0 else (1.0, 0.0)
