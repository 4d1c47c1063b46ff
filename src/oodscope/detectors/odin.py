from collections.abc import Sequence
from itertools import product
from typing import ClassVar

import torch
from torch import Tensor

from oodscope.detectors._rerunning import ModelDetector
from oodscope.detectors._shared import separation
from oodscope.detectors.base import Negatives
from oodscope.detectors.softmax_baseline import log_odds_against_top
from oodscope.features import Features
from oodscope.models.view import View, against_rivals, input_gradient, tracking

USUAL_TEMPERATURE, USUAL_STEP = 1000.0, 0.0014
TEMPERATURES = (1000.0, 100.0, 10.0, 1.0)
STEPS = (0, 0.0005, 0.001, 0.0014, 0.002, 0.0024, 0.005, 0.01, 0.05, 0.1, 0.2)  # shares of the inputs' range


class Odin(ModelDetector, name="odin"):
    """`msp` at a high temperature, after a step that raises it (Liang et al. 2018, arXiv:1706.02690)."""

    negatives: ClassVar[Negatives] = "optional"

    temperature: float | None = None
    """By default 1,000, or tuned if there are outliers."""
    step: float | None = None
    """In the units of the raw inputs, before `preprocess`. By default 0.0014 of their range, or tuned likewise."""

    def _check_options(self) -> None:
        self._require_number("temperature", 1e-6, 1e6)
        self._require_number("step", 0, 1e6)

    def tune_inputs(self, ordinary: Sequence[Tensor], negatives: Sequence[Tensor], model: View) -> None:
        temperatures = TEMPERATURES if self.temperature is None else [self.temperature]
        steps = [share * model.span for share in STEPS] if self.step is None else [self.step]
        known, novel = (
            torch.cat([_scores(batch, model, temperatures, steps) for batch in batches], dim=1)
            for batches in (ordinary, negatives)
        )
        areas = [separation(*scores) for scores in zip(known, novel, strict=True)]
        self.temperature, self.step = list(product(temperatures, steps))[areas.index(max(areas))]

    def score_inputs(self, inputs: Tensor, features: Features, model: View) -> Tensor:
        step = USUAL_STEP * model.span if self.step is None else self.step
        return _scores(inputs, model, [self.temperature or USUAL_TEMPERATURE], [step])[0]


def _scores(inputs: Tensor, model: View, temperatures: Sequence[float], steps: Sequence[float]) -> Tensor:
    """A row of scores for each temperature and, within it, each step."""
    with tracking(inputs) as start:
        logits = model.logits(start)
        top = logits.argmax(dim=1)
        uphill = [input_gradient(logits, against_rivals(logits / t, top), start, again=True) for t in temperatures]
    with torch.no_grad():
        return torch.stack(
            [
                log_odds_against_top((model.logits(inputs + step * gradient.sign()) if step else logits).double() / t)
                for (t, gradient), step in product(zip(temperatures, uphill, strict=True), steps)
            ]
        )
