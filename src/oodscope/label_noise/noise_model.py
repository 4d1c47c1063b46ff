"""How labels come about: a row's true class follows from its scores, and its label from its true class.

Both steps are fitted to the labels that there are, by maximum likelihood. Scores that never saw a row's label
can be wrong about it only by being unsure, so what confident scores still get wrong is noise in the labels.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

ALTERNATIONS, DESCENT_STEPS, TRANSITION_STEPS = 3, 6, 12
WEIGHT_PENALTY, BIAS_PENALTY = 0.02, 1.0
PRIOR_ROWS = 10.0
# Imagined labels. Without wrong ones, a few real ones are explained away; without right ones, features that say
# nothing leave the rate free to drift.
PRIOR_WRONG, PRIOR_RIGHT = 1.0, 9.0
FIRST_RATE = 0.2
FAINT_PATTERN = 0.05
LUCKY_GAIN, LUCKY_GAIN_A_ROW = 10.0, 0.05  # in log-likelihood


@dataclass(frozen=True)
class NoiseModel:
    weights: Tensor
    """Of each set of scores."""
    biases: Tensor
    transitions: Tensor
    """The chance of each label (row) for each true class (column)."""

    @staticmethod
    def fit(scores: Tensor, labels: Tensor, sizes: Tensor, start: "NoiseModel | None" = None) -> "NoiseModel":
        """`scores` is sets × rows × classes, and `sizes` counts each label in all the data."""
        scores = _centred(scores)
        scales, priors = scores.flatten(1).std(dim=1).clamp_min(1e-6), (sizes + 1.0).log()
        scores /= scales[:, None, None]
        if start is None:
            weights = torch.full_like(scales, 2 / len(scales))
            model = NoiseModel(weights, priors, _even(FIRST_RATE, torch.ones_like(priors)))
        else:
            model = replace(start, weights=start.weights * scales)
        for _ in range(ALTERNATIONS):
            model = _descend(model, scores, labels, priors)
            chances = _chances(scores, model.weights, model.biases)
            for _ in range(TRANSITION_STEPS):
                model = replace(model, transitions=_transitions(model.given(labels, chances), labels))
        return replace(model, weights=model.weights / scales)

    def chances(self, scores: Tensor) -> Tensor:
        """Of each true class, before the label is seen."""
        return _chances(_centred(scores), self.weights, self.biases)

    def given(self, labels: Tensor, chances: Tensor) -> Tensor:
        """Those `chances` once the labels are seen."""
        return _normalised(chances * self.transitions[labels])

    def beats_chance(self, chances: Tensor, labels: Tensor, sizes: Tensor) -> bool:
        """Whether the labels are likelier under this model than under their frequencies, by more than luck gives."""
        likelihoods = (chances * self.transitions[labels]).sum(dim=1)
        gain = float((likelihoods / (sizes / sizes.sum())[labels]).log().sum())
        return gain > min(LUCKY_GAIN, LUCKY_GAIN_A_ROW * len(labels))

    def muted(self) -> "NoiseModel":
        """For scores that do not beat chance: they still order the rows, but accuse none."""
        even = _even(PRIOR_WRONG / (PRIOR_WRONG + PRIOR_RIGHT), torch.ones_like(self.biases))
        return NoiseModel(self.weights / 100, self.biases / 100, even)

    def pattern(self, sizes: Tensor) -> float:
        """The share of the rows that the transitions move otherwise than noise that favours no class would."""
        return float((self.transitions - self._favouring_none(sizes)).abs().sum(dim=0) @ (sizes / sizes.sum())) / 2

    def sceptical(self, sizes: Tensor) -> Self:
        """Classes that merely look alike also leave a faint pattern, so a faint one is all but ignored."""
        trust = 1 - 1 / (1 + (self.pattern(sizes) / FAINT_PATTERN) ** 4)
        return replace(self, transitions=self.transitions**trust * self._favouring_none(sizes) ** (1 - trust))

    def _favouring_none(self, sizes: Tensor) -> Tensor:
        return _even(float(1 - self.transitions.diagonal() @ (sizes / sizes.sum())), torch.ones_like(self.biases))


def _descend(model: NoiseModel, scores: Tensor, labels: Tensor, priors: Tensor) -> NoiseModel:
    """Over the weights, which stay positive, the biases, and a factor on the odds of every wrong label. Sharper
    scores and more noise trade against each other, so they would take long to settle in turns."""
    from scipy.optimize import minimize  # slow to import

    sets, rows, classes = scores.shape
    penalties = torch.tensor([WEIGHT_PENALTY] * sets + [BIAS_PENALTY] * classes + [0])
    keeping = model.transitions.diagonal()
    typical, imagined = keeping.mean(), PRIOR_WRONG + PRIOR_RIGHT
    if_wrong, own = model.transitions[labels].scatter_(1, labels[:, None], 0), labels[:, None]

    def loss_and_gradient(flat: Any) -> tuple[float, Any]:
        point = torch.from_numpy(flat).float()
        chances, factor = _chances(scores, point[:sets], priors + point[sets:-1]), point[-1].exp()
        totals = keeping + factor * (1 - keeping)
        joint = (if_wrong * (factor / totals)).scatter_(1, own, (keeping / totals)[own]).mul_(chances)
        likelihoods = joint.sum(dim=1, keepdim=True)
        posteriors = joint.div_(likelihoods)
        right = typical / (typical + factor * (1 - typical))
        surplus = posteriors.gather(1, own).sum() - posteriors.sum(dim=0) @ (keeping / totals)
        surplus += PRIOR_RIGHT - imagined * right
        errors = chances.sub_(posteriors)
        gradient = torch.cat([scores.flatten(1) @ errors.flatten(), errors.sum(dim=0), surplus[None]])
        loss = penalties @ point.square() / 2 - likelihoods.log().sum()
        loss -= PRIOR_WRONG * point[-1] + imagined * right.log()
        return float(loss) / rows, (gradient + penalties * point).double().numpy() / rows

    first = torch.cat([model.weights, model.biases - priors, torch.zeros(1)]).double().numpy()
    bounds = [(0, np.inf)] * sets + [(-np.inf, np.inf)] * classes + [(-3, 3)]
    found = minimize(
        loss_and_gradient, first, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": DESCENT_STEPS}
    )
    weights, biases, log_factor = torch.from_numpy(found.x).float().tensor_split([sets, -1])
    transitions = torch.diagonal_scatter(model.transitions * log_factor.exp(), keeping)
    return NoiseModel(weights, priors + biases, transitions / transitions.sum(dim=0))


def _transitions(posteriors: Tensor, labels: Tensor) -> Tensor:
    """The expected counts, smoothed towards one rate of noise for all classes."""
    classes = posteriors.shape[1]
    counts = posteriors.new_zeros(classes, classes).index_add_(0, labels, posteriors)
    rate = 1 - (float(counts.trace()) + PRIOR_RIGHT) / (len(labels) + PRIOR_RIGHT + PRIOR_WRONG)
    rate = min(rate, 0.9 - 0.9 / classes)  # a class's own label stays its likeliest
    counts += PRIOR_ROWS * classes**0.5 * _even(rate, counts.sum(dim=1) - counts.diagonal() + PRIOR_ROWS)
    return counts / counts.sum(dim=0)


def _even(rate: float, pull: Tensor) -> Tensor:
    """Transitions in which every class loses that `rate` of its rows, to each other label by its `pull`."""
    return (rate * pull[:, None] / (pull.sum() - pull)).fill_diagonal_(1 - rate)


def _chances(scores: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    logits = (weights @ scores.flatten(1)).view(scores.shape[1:]).add_(biases)
    # The floor keeps subnormal numbers, which are slow, out of all that follows.
    return _normalised(logits.sub_(logits.amax(dim=1, keepdim=True)).clamp_min_(-60).exp_())


def _centred(scores: Tensor) -> Tensor:
    return scores - scores.mean(dim=2, keepdim=True)


def _normalised(values: Tensor) -> Tensor:
    return values.div_(values.sum(dim=1, keepdim=True))
