import torch
from torch import Tensor

from oodscope.detectors.base import Detector, Supplied, detector, fitted
from oodscope.features import Features, Needs
from oodscope.stats.summary import MomentsOf, Request, SampleOf, Summary
from oodscope.stats.weighing import centres_and_spreads

BANK_ROWS = 2048  # small enough to search in a fraction of one forward pass
NEIGHBOUR = 3
NARROW = 256
SCALING_ROWS = 2000
FLOOR = -2.0  # in deviations: one member's overconfidence must not veto the others


class Auto(Detector, name="auto", needs=Needs.LOGITS | Needs.EMBEDDING):
    """Mean of standardised `msp`, Mahalanobis and `knn` scores, as far as the features allow."""

    centres: Tensor = fitted()
    spreads: Tensor = fitted()

    def needs_of(self, available: Needs) -> Needs:
        return self.needs & available or self.needs

    def requests(self, available: Needs) -> list[Request]:
        return [SampleOf(), *(r for member in _candidates(available, BANK_ROWS) for r in member.requests(available))]

    def _fit(self, summary: Summary) -> None:
        candidates = _candidates(summary.example.parts, summary.rows)
        self.members = [member.learn(summary) for member in candidates if _adds_something(member.name, summary)]
        sample = summary.samples[SampleOf()]
        self.tune(sample[:: max(1, len(sample) // SCALING_ROWS)])

    def tune(self, ordinary: Features, negatives: Features | None = None) -> None:
        scores = torch.stack([member.score(ordinary) for member in self.members], dim=1)
        like = ordinary.main if self.centres is None else self.centres
        self.centres, self.spreads = (part.to(like) for part in centres_and_spreads(scores))

    def _score(self, features: Supplied) -> Tensor:
        scores = torch.stack([member._score(features) for member in self.members], dim=1)
        return ((scores - self.centres) / self.spreads).clamp_min(FLOOR).mean(dim=1)


def _candidates(available: Needs, rows: int) -> list[Detector]:
    """Detectors that fail in different ways."""
    members = [detector("msp")] if Needs.LOGITS in available else []
    if Needs.EMBEDDING in available:
        members += [detector(name) for name in ("mahalanobis", "mahalanobis++", "relative-mahalanobis++")]
        members.append(detector("knn", k=min(NEIGHBOUR, rows), bank_size=BANK_ROWS))
    return members


def _adds_something(name: str, summary: Summary) -> bool:
    if name == "relative-mahalanobis++":
        return len(summary.gaussians[MomentsOf()].labels) > 1
    if name == "mahalanobis":
        # It alone sees the embedding's length: one number among many in a wide embedding, and one that a
        # style signal also follows.
        return summary.example.widths["embedding"] <= NARROW or not summary.example.layers
    return True
