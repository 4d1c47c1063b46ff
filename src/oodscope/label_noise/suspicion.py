"""The chance that each label is wrong, from one or more levels of features."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from oodscope.arrays import full_precision
from oodscope.label_noise.noise_model import NoiseModel
from oodscope.label_noise.spaces import LeftOut, spaces_of

BLOCK_VALUES = 2**21
FEWEST_SAMPLED, MOST_SAMPLED = 1000, 6000
SURE = 0.8  # a label is changed for the second fit only if its rival is this likely
WORTH_REFITTING = 0.1  # of the rows; with less noise, a second fit mostly confirms the first one's mistakes
DOUBT = 0.01  # added to every chance when levels are pooled, so that no level has a veto


class Suspicion(NamedTuple):
    chance: Tensor
    """That the label is wrong, in float64."""
    rival: Tensor
    """The likeliest of the other classes."""
    agreement: float
    """The share of labels that the features predict without having seen them."""


@torch.no_grad()
@full_precision()
def suspect(levels: Sequence[Tensor], labels: Tensor) -> Suspicion:
    """`labels` run from 0 with none left out.

    A level that has memorised the labels sides with all of them, and so would win any contest of likelihood.
    Levels therefore get equal votes on the order of the rows. How many labels are wrong, and in what pattern, is
    taken from the level that is most decided about them: memorising ones and weak ones both are vague.
    """
    judges = [_Judge(rows, labels) for rows in levels]
    lead = max(judges, key=lambda judge: judge.decisiveness)
    noise = lead.noise.sceptical(lead.sizes)
    own_odds, pooled_odds, rivals = [], [], []
    for rows in lead.blocks:
        chances = [judge.chances(rows) for judge in judges]
        own = chances[judges.index(lead)]
        pooled = own if len(judges) == 1 else torch.stack(chances).add_(DOUBT).log_().mean(dim=0).exp_()
        odds, rival = _against(labels[rows], noise.given(labels[rows], pooled))
        own_odds.append(odds if pooled is own else _against(labels[rows], noise.given(labels[rows], own))[0])
        pooled_odds.append(odds)
        rivals.append(rival)
    ascending = torch.cat(own_odds).sort().values
    odds = torch.empty_like(ascending).index_put_((torch.cat(pooled_odds).argsort(stable=True),), ascending)
    return Suspicion(_as_chance(odds), torch.cat(rivals), lead.agreement)


class _Judge:
    """One level's view of every row. It fits the given labels, and if many are wrong, the mended ones."""

    def __init__(self, rows: Tensor, labels: Tensor) -> None:
        self.sizes = labels.bincount()
        step = max(1, BLOCK_VALUES // max(len(self.sizes), rows.shape[1]))
        self.blocks = [slice(start, start + step) for start in range(0, len(rows), step)]
        sampled = min(max(BLOCK_VALUES // len(self.sizes), FEWEST_SAMPLED), MOST_SAMPLED)
        sample = torch.randperm(len(rows), generator=torch.Generator().manual_seed(1))[:sampled]
        spaces = spaces_of(rows)

        def scores_under(believed: Tensor) -> Tensor:
            self._discriminants = [LeftOut(space, believed, len(self.sizes)) for space in spaces]
            return torch.stack([each.scores(sample) for each in self._discriminants])

        scores, given = scores_under(labels), labels[sample]
        self.noise = NoiseModel.fit(scores, given, self.sizes)
        chances = self.noise.chances(scores)
        # A label reaches its own second score by way of other rows' labels, so only the first can show a signal.
        self.agreement = float((chances.argmax(dim=1) == given).double().mean())
        changed = float((self._mended(given, chances) != given).double().mean())
        informed = self.noise.beats_chance(chances, given, self.sizes)
        if not informed:
            self.noise = self.noise.muted()
        elif max(changed, self.noise.pattern(self.sizes)) > WORTH_REFITTING:
            scores = scores_under(torch.cat([self._mended(labels[rows], self.chances(rows)) for rows in self.blocks]))
            self.noise = NoiseModel.fit(scores, given, self.sizes, self.noise)
        wrong = _against(given, self.noise.given(given, self.noise.chances(scores)))[0].sigmoid()
        self.decisiveness = float(wrong.square().sum() / wrong.sum()) if informed else 0.0

    def chances(self, rows: slice) -> Tensor:
        used = self.noise.weights > 0
        used[self.noise.weights.argmax()] = True
        scores = torch.stack([each.scores(rows) for each in compress(self._discriminants, used.tolist())])
        return replace(self.noise, weights=self.noise.weights[used]).chances(scores)

    def _mended(self, labels: Tensor, chances: Tensor) -> Tensor:
        sureness, best = self.noise.given(labels, chances).max(dim=1)
        return best.where(sureness > SURE, labels)


def _against(labels: Tensor, posteriors: Tensor) -> tuple[Tensor, Tensor]:
    """The log-odds against each label, which unlike 1 − p keep their digits; and the likeliest other class."""
    own, others = posteriors.gather(1, labels[:, None])[:, 0], posteriors.scatter(1, labels[:, None], 0)
    return others.sum(dim=1).double().log() - own.double().log(), others.argmax(dim=1)


def _as_chance(log_odds: Tensor) -> Tensor:
    """The logistic function, slowed where it would round to 1 and so lose the order of the surest rows."""
    return (log_odds.clamp_max(20) + (log_odds - 20).clamp_min(0).log1p()).sigmoid()
