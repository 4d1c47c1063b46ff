from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oodscope.detectors.base import Supplied, fitted
from oodscope.detectors.weighted import Layered, Weighted
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.stats.summary import Request, SampleOf, Summary

USUAL_K = 20
NEIGHBOURS_TRIED = range(10, 100, 10)
NEAREST_RATIO = 1e-6  # a copy of a row in the bank is at no distance, whose logarithm is infinite


class LocalDimension(Layered, Weighted, name="lid"):
    """Local intrinsic dimensionality, −k / Σ log(rᵢ / rₖ), weighted over stages (Ma et al. 2018, arXiv:1801.02613)."""

    k: int | None = None
    """Tuned by default; 20 until then."""
    bank_size: int = 100
    """How many training rows the distances r are taken to."""

    bank: Tensor = fitted()
    """The levels of those rows, side by side."""

    def _check_options(self) -> None:
        super()._check_options()
        self._require_number("k", 2, whole=True)
        self._require_number("bank_size", 2, whole=True)

    def requests(self, available: Needs) -> list[Request]:
        return [SampleOf(self.bank_size), SampleOf()]

    def _fit(self, summary: Summary) -> None:
        self.bank = torch.cat(list(summary.samples[SampleOf(self.bank_size)].levels.values()), dim=1)
        if (self.k or 2) > len(self.bank):
            raise OodscopeError(
                f"`lid` has k={self.k or 2} but only {len(self.bank)} rows. Lower k, or give more rows."
            )
        self._weigh_equally(summary)

    def _candidates(self) -> Sequence[Mapping[str, int]]:
        return [{"k": k} for k in NEIGHBOURS_TRIED if k <= len(self.bank) and self.k is None] or [{}]

    def _signals(self, features: Supplied) -> Tensor:
        levels, k = list(features.levels.values()), self.k or min(USUAL_K, len(self.bank))
        banks = self.bank.split([rows.shape[1] for rows in levels], dim=1)
        return torch.stack([_dimension(rows, bank, k) for rows, bank in zip(levels, banks, strict=True)], dim=1)

    def rows_held(self) -> int:
        return len(self.bank)


def _dimension(rows: Tensor, bank: Tensor, k: int) -> Tensor:
    # By differences: the estimate turns on ratios near 1, which a product's rounding would swamp.
    if torch.compiler.is_compiling():  # ONNX has no cdist
        distances: Tensor = torch.linalg.vector_norm(rows[:, None] - bank, dim=2)
    else:
        distances = torch.cdist(rows, bank, compute_mode="donot_use_mm_for_euclid_dist")
    nearest = distances.topk(k, dim=1, largest=False).values.clamp_min(torch.finfo(rows.dtype).tiny)
    ratios = (nearest / nearest[:, -1:]).clamp_min(NEAREST_RATIO)
    return -1 / ratios.log().mean(dim=1).clamp_max(-NEAREST_RATIO)
