import warnings

from torch import Tensor

from oodscope.arrays import unit_rows
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.stats.neighbours import Neighbours
from oodscope.stats.summary import Request, SampleOf, Summary

USUAL_K = 50
USUAL_BANK = 100_000


class NearestNeighbour(Detector, name="knn", needs=Needs.EMBEDDING):
    """Distance to the k-th nearest training embedding, all of unit length (Sun et al. 2022, arXiv:2204.06507)."""

    k: int | None = None
    """By default 50, or half the median class if that is less."""
    bank_size: int | None = None
    """The most rows to keep, as a uniform sample. By default 100,000, with a warning if there are more."""

    bank: Tensor = fitted()
    rank: Tensor = fitted()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._search: Neighbours | None = None  # keeps what it derives from the bank between calls

    def _check_options(self) -> None:
        self._require_number("k", 1, whole=True)
        self._require_number("bank_size", 1, whole=True)

    @property
    def _sample(self) -> SampleOf:
        return SampleOf(self.bank_size or USUAL_BANK, Needs.EMBEDDING)

    def requests(self, available: Needs) -> list[Request]:
        return [self._sample]

    def _fit(self, summary: Summary) -> None:
        sample = summary.samples[self._sample]
        assert sample.embedding is not None
        if self.bank_size is None and summary.rows > len(sample):
            message = f"`knn` keeps {len(sample):,} of {summary.rows:,} rows. Set bank_size to choose how many."
            warnings.warn(message, stacklevel=2)
        if self.k is not None and self.k > len(sample):
            raise OodscopeError(f"`knn` has k={self.k} but only {len(sample)} rows. Lower k, or give more rows.")
        class_rows = len(sample) if sample.labels is None else sample.labels.unique(return_counts=True)[1].median()
        self.bank = unit_rows(sample.embedding)
        self.rank = self.bank.new_tensor(self.k or max(1, min(USUAL_K, int(class_rows) // 2)))

    def _score(self, features: Supplied) -> Tensor:
        if self._search is None or self._search.bank is not self.bank:
            self._search = Neighbours(self.bank)
        return self._search.kth_distance(features.unit_embedding, int(self.rank))

    def rows_held(self) -> int:
        return len(self.bank)
