"""What `auto` learns from rows to accept and rows to reject."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from oodscope.detectors._shared import separation
from oodscope.detectors.auto.signals import probed
from oodscope.features import Features
from oodscope.stats.probe import fit_probe
from oodscope.stats.weighing import Weighing

FEWEST_EXAMPLES = 10
WRONG_WAY = 0.45  # an AUROC below this drops a signal
MOST_ERROR_RATIO, LEAST_ERROR = 2, 0.05  # below that error, signals count as equally good
TRUST_IN_SYNTHETIC = 0.35
MOST_TRUST, ROWS_FOR_HALF_TRUST = 0.9, 30  # in the user's own outliers
SHIFTED_KEPT, RESTYLED_KEPT, OUTLIERS_MISSED = 0.9, 0.995, 0.35


@dataclass(eq=False)
class Examples:
    features: Features
    sources: Tensor | None = None
    """For changed copies, the ordinary row that each was made from; None for real inputs."""

    @property
    def synthetic(self) -> bool:
        return self.sources is not None

    def __len__(self) -> int:
        return len(self.features)

    def placed(self, like: Tensor) -> Self:
        return replace(self, features=self.features.with_labels(None).to(like.device, like.dtype))


def probe_against(
    outliers: Examples, accepted: Sequence[Examples], every: Sequence[Examples]
) -> tuple[Tensor, list[Tensor]]:
    """A probe, and its scores on `every` set: cross-validated on those that it was fitted on."""
    taught = [*accepted, outliers]
    rows = torch.cat([probed(each.features) for each in taught])
    sources = torch.cat([torch.arange(len(each)) if each.sources is None else each.sources for each in taught])
    is_outlier = torch.arange(len(rows), device=rows.device) >= len(rows) - len(outliers)
    probe, held_out = (part.to(rows) for part in fit_probe(rows, is_outlier, sources.to(rows.device)))
    known = dict(zip(taught, held_out.split([len(each) for each in taught]), strict=True))
    return probe, [known[each] if each in known else probed(each.features) @ probe for each in every]


def reweighed(weights: Tensor, accepted: Tensor, rejected: Tensor, synthetic: bool) -> tuple[Tensor, Tensor]:
    """Weights moved towards a logistic regression's, as far as such outliers are trusted, and each signal's AUROC."""
    aurocs = weights.new_tensor([separation(*pair) for pair in zip(accepted.T, rejected.T, strict=True)])
    trust = TRUST_IN_SYNTHETIC if synthetic else MOST_TRUST * len(rejected) / (len(rejected) + ROWS_FOR_HALF_TRUST)
    learnt = Weighing.against(accepted, rejected, signed=False).weights.to(weights)
    blend = (1 - trust) * weights / weights.sum() + trust * learnt / learnt.sum()
    if (aurocs >= WRONG_WAY).any():
        blend *= aurocs >= WRONG_WAY
    return blend / blend.sum().clamp_min(1e-12), aurocs


def without_outclassed(weights: Tensor, aurocs: Tensor, rivals: Tensor) -> Tensor:
    """Drop those of the `rivals` that err far more often than the best of them."""
    errors = (1 - aurocs).clamp_min(LEAST_ERROR)
    weights = weights * ~(rivals & (errors > MOST_ERROR_RATIO * errors[rivals].min()))
    return weights / weights.sum().clamp_min(1e-12)


def limit_for(shifted: Examples, scores: Tensor, outlier_scores: Sequence[Tensor]) -> Tensor:
    """The highest score to allow. Restyled copies may be harsher than any real input, so they are let through only
    while most outliers are still rejected."""
    if not shifted.synthetic:
        return scores.quantile(SHIFTED_KEPT)
    rejecting = (each.quantile(OUTLIERS_MISSED) for each in outlier_scores)
    return torch.stack([scores.quantile(RESTYLED_KEPT), *rejecting]).min()
