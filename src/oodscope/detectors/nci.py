from torch import Tensor

from oodscope.detectors._shared import SHORTEST, head_of, is_signed, lengths
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.means import MeansOf
from oodscope.stats.ordering import top_places
from oodscope.stats.summary import Request, Summary


class CollapseInspired(Detector, name="nci", needs=Needs.LOGITS | Needs.EMBEDDING | Needs.HEAD):
    """Minus the predicted class's weight along the centred embedding, less α‖f‖₁ (Liu & Qin 2025, arXiv:2311.01479)."""

    alpha: float | None = None
    """By default 0.0001; or 0 for an embedding of both signs, whose length a LayerNorm has usually fixed."""

    centre: Tensor = fitted()
    weight: Tensor = fitted()
    length_weight: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("alpha", 0)

    def requests(self, available: Needs) -> list[Request]:
        return [MeansOf()]

    def _fit(self, summary: Summary) -> None:
        self.centre, self.weight = summary.means[MeansOf()].finish()[0][0], head_of(summary).weight.clone()
        usual = 0 if is_signed(summary) else 1e-4
        self.length_weight = self.centre.new_tensor(usual if self.alpha is None else self.alpha)

    def _score(self, features: Supplied) -> Tensor:
        centred = features.embedding - self.centre
        along = self.weight.index_select(0, top_places(features.logits)).mul_(centred).sum(dim=1)
        return -along / lengths(centred).clamp_min(SHORTEST) - self.length_weight * features.embedding.abs().sum(dim=1)
