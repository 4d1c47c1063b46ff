from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from oodscope.detectors.base import Supplied, fitted
from oodscope.detectors.softmax_baseline import log_odds_against_top
from oodscope.detectors.weighted import Weighted
from oodscope.features import Needs
from oodscope.stats.products import product
from oodscope.stats.summary import Request, SampleOf, Summary

USUAL_BANDWIDTH = 0.5
BANDWIDTHS = (0.1, 0.25, 0.5, 0.75, 1.0)
PAIRS = 2**22  # of an input and a row of the bank, held at once


class KernelDensity(Weighted, name="kd-pu", needs=Needs.LOGITS | Needs.EMBEDDING):
    """−log kernel density in the predicted class, weighted with `msp` (Feinman et al. 2017, arXiv:1703.00410)."""

    bandwidth: float | None = None
    """In units of a training row's typical distance from its class mean. Tuned by default; 0.5 until then."""

    centre: Tensor = fitted()
    unit: Tensor = fitted()
    bank: Tensor = fitted()
    """Training embeddings, less `centre` and in that unit."""
    answers: Tensor = fitted()
    """The class predicted for each."""

    def _check_options(self) -> None:
        super()._check_options()
        self._require_number("bandwidth", 1e-3, 1e3)

    def requests(self, available: Needs) -> list[Request]:
        return [SampleOf()]

    def _fit(self, summary: Summary) -> None:
        sample = summary.samples[SampleOf()]
        assert sample.embedding is not None and sample.logits is not None
        self.centre, answers = sample.embedding.mean(dim=0), sample.logits.argmax(dim=1)
        rows = sample.embedding - self.centre
        sums = rows.new_zeros(sample.logits.shape[1], rows.shape[1]).index_add_(0, answers, rows)
        within = (rows - sums[answers] / answers.bincount()[answers, None]).square().sum(dim=1).mean().sqrt()
        self.unit = torch.maximum(within, 1e-4 * sample.embedding.norm(dim=1).mean()).clamp_min(1e-12)
        self.bank, self.answers = rows / self.unit, answers.to(rows)
        self._weigh_equally(summary)

    def _candidates(self) -> Sequence[Mapping[str, float]]:
        return [{"bandwidth": bandwidth} for bandwidth in BANDWIDTHS] if self.bandwidth is None else [{}]

    def _signals(self, features: Supplied) -> Tensor:
        step = max(1, PAIRS // len(self.bank))
        rows, answers = (features.embedding - self.centre) / self.unit, features.logits.argmax(dim=1)
        density = torch.cat(list(map(self._log_density, rows.split(step), answers.split(step))))
        return torch.stack([-density, log_odds_against_top(features.logits)], dim=1)

    def _log_density(self, rows: Tensor, answers: Tensor) -> Tensor:
        same = answers[:, None] == self.answers
        same |= ~same.any(dim=1, keepdim=True)  # a class that was never predicted is compared with all rows
        squares = rows.square().sum(dim=1)[:, None] - 2 * product(rows, self.bank.T) + self.bank.square().sum(dim=1)
        exponents = squares.div_(-((self.bandwidth or USUAL_BANDWIDTH) ** 2)).masked_fill_(~same, -torch.inf)
        return exponents.logsumexp(dim=1) - same.sum(dim=1).log()

    def rows_held(self) -> int:
        return len(self.bank)
