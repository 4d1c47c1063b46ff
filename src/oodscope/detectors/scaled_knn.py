import torch
from torch import Tensor

from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.features import Needs
from oodscope.stats.neighbours import largest
from oodscope.stats.summary import Request, SampleOf, Summary

CHUNK_ROWS = 512


class ScaledNeighbours(Detector, name="scaled-knn", needs=Needs.EMBEDDING):
    """Mean distance to the k nearest training rows, with each column standardised; for tables and few dimensions."""

    k: int = 3
    bank_size: int = 4096
    """The most rows to keep, as a uniform sample."""

    centre: Tensor = fitted()
    scale: Tensor = fitted()
    bank: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("k", 1, 1000, whole=True)
        self._require_number("bank_size", 1, whole=True)

    def requests(self, available: Needs) -> list[Request]:
        return [SampleOf(self.bank_size, self.needs)]

    def _fit(self, summary: Summary) -> None:
        rows = summary.samples[SampleOf(self.bank_size, self.needs)].main.double()
        deviations, self.centre = torch.std_mean(rows, dim=0, correction=0)
        varies = deviations > 1e-6 * self.centre.abs()
        self.scale = deviations.where(varies, deviations[varies].mean() if varies.any() else 1)
        self.bank = (rows - self.centre) / self.scale

    def _derive(self) -> None:
        self._half_lengths = self.bank.square().sum(dim=1) / 2

    def _score(self, features: Supplied) -> Tensor:
        rows = (features.embedding - self.centre) / self.scale
        if torch.compiler.is_compiling():
            return self._mean_distance(rows)
        return torch.cat([self._mean_distance(chunk) for chunk in rows.split(CHUNK_ROWS)])

    def _mean_distance(self, rows: Tensor) -> Tensor:
        closeness = (rows @ self.bank.T).sub_(self._half_lengths)
        _, nearest = largest(closeness, min(self.k, len(self.bank)))
        distances: Tensor = torch.linalg.vector_norm(self.bank[nearest] - rows[:, None], dim=2)
        return distances.mean(dim=1)

    def rows_held(self) -> int:
        return len(self.bank)
