import warnings
from typing import ClassVar

from torch import Tensor

from oodscope.arrays import unit_rows
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.errors import OodscopeError
from oodscope.features import Features, Needs
from oodscope.stats.neighbours import Neighbours
from oodscope.stats.summary import Request, SampleOf, Summary

USUAL_BANK = 100_000


class NearestNeighbour(Detector, name="knn", needs=Needs.EMBEDDING):
    """Distance to the k-th nearest training embedding, all of unit length (Sun et al. 2022, arXiv:2204.06507)."""

    usual_k: ClassVar[int] = 50

    k: int | None = None
    """By default `usual_k`, or half the median class if that is less."""
    bank_size: int | None = None
    """The most rows to keep, as a uniform sample. By default 100,000, with a warning if there are more."""

    bank: Tensor = fitted()
    rank: Tensor = fitted()

    def _check_options(self) -> None:
        self._require_number("k", 1, whole=True)
        self._require_number("bank_size", 1, whole=True)

    @property
    def _sample(self) -> SampleOf:
        return SampleOf(self.bank_size or USUAL_BANK, self.needs)

    def requests(self, available: Needs) -> list[Request]:
        return [self._sample]

    def _fit(self, summary: Summary) -> None:
        sample = summary.samples[self._sample]
        if self.bank_size is None and summary.rows > len(sample):
            message = f"`{self.name}` keeps {len(sample):,} of {summary.rows:,} rows. Set bank_size to choose how many."
            warnings.warn(message, stacklevel=2)
        if self.k is not None and self.k > len(sample):
            raise OodscopeError(
                f"`{self.name}` has k={self.k} but only {len(sample)} rows. Lower k, or give more rows."
            )
        class_rows = len(sample) if sample.labels is None else sample.labels.unique(return_counts=True)[1].median()
        self.bank = self._bank(sample)
        self.rank = self.bank.new_tensor(self.k or max(1, min(self.usual_k, int(class_rows) // 2)))

    def _bank(self, sample: Features) -> Tensor:
        return unit_rows(sample.main)

    def _derive(self) -> None:
        self._search = Neighbours(self.bank, int(self.rank))

    def _score(self, features: Supplied) -> Tensor:
        return self._search.kth_distance(features.unit_embedding)

    def rows_held(self) -> int:
        return len(self.bank)
