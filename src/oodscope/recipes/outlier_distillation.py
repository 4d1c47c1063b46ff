"""Outlier distillation (Lee & Cheon, arXiv:2007.03212)."""

import copy
import math
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor, nn

from oodscope import options, progress
from oodscope.models.pretrained.base import Pretrained
from oodscope.recipes.distillation import Distillation
from oodscope.recipes.outlier_exposure import OutlierExposure
from oodscope.training import loop
from oodscope.training.objective import Objective, Outputs, Step, Training
from oodscope.training.settings import USUAL_RATES

GENTLER = 5  # times below the usual rate, as the teacher is trained already


class OutlierDistillation(Distillation, name="outlier-distillation"):
    """Exposes a copy of the teacher to the outliers, then distils it on the labelled data alone."""

    takes: ClassVar[tuple[str, ...]] = ("outliers", "teacher")

    weight: float = OutlierExposure.weight
    ratio: float = OutlierExposure.ratio
    """Both are those of `outlier-exposure`."""
    exposure_epochs: int | None = None
    """By default half of the student's, and at most 10."""
    exposure_rate: float | None = None
    """By default a fifth of the optimiser's usual rate, and for a pretrained teacher the usual fortieth."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exposure = OutlierExposure(weight=self.weight, ratio=self.ratio)
        if self.exposure_epochs is not None:
            options.whole_number(self.exposure_epochs, "exposure_epochs", 1)
        if self.exposure_rate is not None:
            options.number(self.exposure_rate, "exposure_rate", 1e-12)

    def begin(self, training: Training) -> None:
        """The exposure is seeded, so a resumed run repeats it and gets the same teacher."""
        assert training.teacher is not None
        self._teacher = copy.deepcopy(training.teacher)
        extractor, settings = self._teacher.extractor, training.settings
        extractor.model.float().requires_grad_()  # teachers are often kept frozen, or in half precision
        gentle = None if isinstance(extractor.adapter, Pretrained) else USUAL_RATES[settings.optimiser] / GENTLER
        epochs = self.exposure_epochs or min(10, math.ceil(settings.epochs / 2))
        settings = replace(settings, epochs=epochs, rate=self.exposure_rate or gentle)
        exposure = Training(extractor, training.data, training.classes, settings, training.augment, training.outliers)
        progress.say("Exposing a copy of the teacher to the outliers")
        loop.run(exposure, [_ReorderedLabels(self._teacher.columns), self._exposure])


@dataclass
class _ReorderedLabels(Objective):
    """The labels' cross-entropy, for a model whose outputs may be in another order than the classes."""

    columns: Tensor

    @property
    def label_weight(self) -> float:
        return 0.0

    def loss(self, step: Step, outputs: Outputs, extra: Outputs) -> Tensor:
        return nn.functional.cross_entropy(outputs.logits[:, self.columns], step.labels)
