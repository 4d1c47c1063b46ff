from torch import Tensor

from oodscope.detectors._shared import warn_of_empty_classes
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.means import MeansOf
from oodscope.stats.ordering import top_places
from oodscope.stats.summary import Request, Summary


class HopfieldEnergy(Detector, name="she", needs=Needs.LOGITS | Needs.EMBEDDING):
    """Minus the embedding's product with the mean correct one of its predicted class (Zhang et al., ICLR 2023)."""

    patterns: Tensor = fitted()

    def requests(self, available: Needs) -> list[Request]:
        return [MeansOf("correct")]

    def _fit(self, summary: Summary) -> None:
        self.patterns, counts = summary.means[MeansOf("correct")].finish()
        warn_of_empty_classes(self.name, counts)

    def _score(self, features: Supplied) -> Tensor:
        return -self.patterns.index_select(0, top_places(features.logits)).mul_(features.embedding).sum(dim=1)
