"""Turning logits into the chance that the prediction is right."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from oodscope.detectors.softmax_baseline import log_odds_against_top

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
        log_odds = -log_odds_against_top(logits / self.temperature).double()
        return (self.slope * log_odds + self.intercept).sigmoid()

    @classmethod
    def fit(cls, logits: Tensor, labels: Tensor) -> Self:
        step = math.ceil(len(labels) / MOST_ROWS)
        logits, labels = logits[::step], labels[::step].to(logits.device)
        temperature = _temperature(logits, labels)
        log_odds = -log_odds_against_top(logits / temperature).double()
        return cls(temperature, *_logistic(log_odds.cpu(), (logits.argmax(dim=1) == labels).cpu()))


def _temperature(logits: Tensor, labels: Tensor) -> float:
    """Cross-entropy is convex in 1 / T, so bisect on its derivative."""
    logits = logits - logits.amax(dim=1, keepdim=True)
    # One imagined error keeps a holdout without any from sending the temperature to zero.
    doubt = 1 / (len(labels) + 2)
    runner_up = logits.topk(min(2, logits.shape[1]), dim=1).values[:, -1].mean()  # masked classes lie far lower
    target = (1 - doubt) * logits.gather(1, labels[:, None]).mean() + doubt * runner_up
    size = math.log(float(runner_up.abs().clamp_min(1e-12)))
    low, high = size - 12, size + 8
    for _ in range(18):
        middle = (low + high) / 2
        scaled = (logits / math.exp(middle)).clamp_min_(-80)
        too_sharp = (scaled.softmax(dim=1) * scaled).sum(dim=1).mean() * math.exp(middle) > target
        low, high = (middle, high) if too_sharp else (low, middle)
    return math.exp((low + high) / 2)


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
