import warnings

from torch import Tensor

from oodscope.detectors._shared import true_outputs
from oodscope.detectors.base import Detector, Supplied, fitted
from oodscope.detectors.softmax_baseline import log_odds_against_top
from oodscope.features import Features, Needs
from oodscope.stats.summary import Request, SampleOf, Summary
from oodscope.stats.temperature import fit_temperature


class TemperatureScaling(Detector, name="temperature", needs=Needs.LOGITS):
    """`msp` at the temperature that calibrates the softmax (Guo et al. 2017, arXiv:1706.04599).

    Fit it on labelled rows that the model was not trained on. A guard uses part of its holdout.
    """

    temperature: Tensor = fitted()

    def requests(self, available: Needs) -> list[Request]:
        return [SampleOf()]

    def _fit(self, summary: Summary) -> None:
        sample = summary.samples[SampleOf()]
        if sample.labels is None:
            warnings.warn("`temperature` has no labels to fit on, so it starts as `msp`.", stacklevel=2)
        self.temperature = sample.main.new_ones(())
        self.tune(sample)

    def tune(self, ordinary: Features, negatives: Features | None = None) -> None:
        if ordinary.labels is not None and ordinary.logits is not None:
            self.temperature = self.temperature.new_tensor(fit_temperature(ordinary.logits, true_outputs(ordinary)))

    def _score(self, features: Supplied) -> Tensor:
        return log_odds_against_top(features.logits / self.temperature)
