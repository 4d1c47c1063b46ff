"""The chance that each label is wrong, from one or more levels of features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from oodscope.arrays import full_precision
from oodscope.label_noise.noise_model import NoiseModel
from oodscope.label_noise.spaces import Beliefs, left_out, spaces_of

BLOCK_VALUES = 2**21
FEWEST_SAMPLED, MOST_SAMPLED = 1000, 6000
BELIEFS_KEPT = 4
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
    """One level's view of every row. It fits the given labels, and then again those that the first fit believes."""

    def __init__(self, rows: Tensor, labels: Tensor) -> None:
        self.sizes = labels.bincount()
        step = max(1, BLOCK_VALUES // max(len(self.sizes), rows.shape[1]))
        self.blocks = [slice(start, start + step) for start in range(0, len(rows), step)]
        sampled = min(max(BLOCK_VALUES // len(self.sizes), FEWEST_SAMPLED), MOST_SAMPLED)
        sample = torch.randperm(len(rows), generator=torch.Generator().manual_seed(1))[:sampled]
        spaces = spaces_of(rows)

        self._beliefs = Beliefs(labels[:, None], torch.ones(len(labels), 1))
        self._discriminants = left_out(spaces, self._beliefs, len(self.sizes))
        self.noise = NoiseModel.fit(self._scores(sample), labels[sample], self.sizes)

        self._beliefs = self._revised(labels)
        self._discriminants = left_out(spaces, self._beliefs, len(self.sizes))
        scores = self._scores(sample)
        self.noise = NoiseModel.fit(scores, labels[sample], self.sizes, self.noise)

        chances = self.noise.chances(scores)
        self.agreement = float((chances.argmax(dim=1) == labels[sample]).double().mean())
        wrong = _against(labels[sample], self.noise.given(labels[sample], chances))[0].sigmoid()
        self.decisiveness = float(wrong.square().sum() / wrong.sum())

    def chances(self, rows: slice) -> Tensor:
        return self.noise.chances(self._scores(rows))

    def _scores(self, rows: slice | Tensor) -> Tensor:
        beliefs = self._beliefs.dense(rows, len(self.sizes))
        return torch.stack([each.scores(rows, beliefs) for each in self._discriminants])

    def _revised(self, labels: Tensor) -> Beliefs:
        kept = min(BELIEFS_KEPT, len(self.sizes))
        tops = [self.noise.given(labels[rows], self.chances(rows)).topk(kept) for rows in self.blocks]
        chances = torch.cat([top.values for top in tops])
        chances = chances.where(chances > 1e-6, 0)
        return Beliefs(torch.cat([top.indices for top in tops]), chances / chances.sum(dim=1, keepdim=True))


def _against(labels: Tensor, posteriors: Tensor) -> tuple[Tensor, Tensor]:
    """The log-odds against each label, which unlike 1 − p keep their digits; and the likeliest other class."""
    own, others = posteriors.gather(1, labels[:, None])[:, 0], posteriors.scatter(1, labels[:, None], 0)
    return others.sum(dim=1).double().log() - own.double().log(), others.argmax(dim=1)


def _as_chance(log_odds: Tensor) -> Tensor:
    """The logistic function, slowed where it would round to 1 and so lose the order of the surest rows."""
    return (log_odds.clamp_max(20) + (log_odds - 20).clamp_min(0).log1p()).sigmoid()
