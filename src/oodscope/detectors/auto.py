import torch
from torch import Tensor

from oodscope.detectors.base import Detector, Supplied, detector, fitted
from oodscope.features import Features, Needs
from oodscope.stats.summary import MomentsOf, Request, SampleOf, Summary

BANK_ROWS = 4096  # small enough to search in a fraction of one forward pass
NEIGHBOUR = 3
SCALING_ROWS = 2000
FLOOR = -2.0  # in deviations: one member's overconfidence must not veto the others


class Auto(Detector, name="auto", needs=Needs.LOGITS | Needs.EMBEDDING):
    """Mean of standardised `msp`, Mahalanobis and `knn` scores, as far as the features allow."""

    centres: Tensor = fitted()
    spreads: Tensor = fitted()

    def needs_of(self, available: Needs) -> Needs:
        return self.needs & available or self.needs

    def _candidates(self, available: Needs, rows: int = BANK_ROWS, classes: int = 2) -> list[Detector]:
        """Members that fail in different ways: the plain distance sees magnitude, the others direction."""
        members = [detector("msp")] if Needs.LOGITS in available else []
        if Needs.EMBEDDING in available:
            members += [detector("mahalanobis"), detector("mahalanobis++")]
            members += [detector("relative-mahalanobis++")] if classes > 1 else []
            members += [detector("knn", k=min(NEIGHBOUR, rows), bank_size=BANK_ROWS)]
        return members

    def requests(self, available: Needs) -> list[Request]:
        return [SampleOf(), *(r for member in self._candidates(available) for r in member.requests(available))]

    def _fit(self, summary: Summary) -> None:
        gaussians = summary.gaussians.get(MomentsOf())
        classes = 0 if gaussians is None else len(gaussians.labels)
        self.members = [m.learn(summary) for m in self._candidates(summary.example.parts, summary.rows, classes)]
        sample = summary.samples[SampleOf()]
        self.tune(sample[:: max(1, len(sample) // SCALING_ROWS)])

    def tune(self, unseen: Features) -> None:
        """Standardise each member by its median and its central 68%, which stray rows cannot move."""
        scores = torch.stack([member.score(unseen).double() for member in self.members], dim=1)
        low, median, high = scores.quantile(scores.new_tensor([0.16, 0.5, 0.84]), dim=0)
        # Where most scores are equal the central range is rounding noise, which must not be magnified.
        least = torch.maximum((scores - median).abs().mean(dim=0) / 10, 1e-4 * median.abs().clamp_min(1))
        like = next(iter(unseen.matrices().values())) if self.centres is None else self.centres
        self.centres, self.spreads = median.to(like), torch.maximum((high - low) / 2, least).to(like)

    def _score(self, features: Supplied) -> Tensor:
        scores = torch.stack([member._score(features) for member in self.members], dim=1)
        return ((scores - self.centres) / self.spreads).clamp_min(FLOOR).mean(dim=1)
