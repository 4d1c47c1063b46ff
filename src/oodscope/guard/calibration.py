"""The calibrated half of a guard: from scores to p-values, confidence and verdicts."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import Array, as_array
from oodscope.data.classes import Classes, require_agreement
from oodscope.guard.confidence import Confidence
from oodscope.guard.conformal import Conformal, Promise
from oodscope.guard.holdout import Holdout
from oodscope.guard.scorer import Scorer
from oodscope.models.view import View
from oodscope.storage import Json, Tensors

ROW_ARRAYS = ("scores", "shift_scores", "predictions", "truth")


@dataclass(frozen=True, eq=False)
class Calibration:
    """What the guard saw on each holdout row that sets its thresholds."""

    promise: Promise
    confidence: Confidence | None
    """None until the guard has seen a holdout with labels."""
    scores: Array
    shift_scores: Array | None
    predictions: Array
    truth: Array | None

    @classmethod
    def on(
        cls,
        holdout: Holdout,
        scorer: Scorer,
        model: View | None,
        classes: Classes,
        promise: Promise,
        confidence: Confidence | None = None,
    ) -> Self:
        """A holdout without labels keeps the `confidence` given."""
        features = scorer.complete(holdout.features)
        logits = features.logits
        predictions = np.full(len(holdout), -1) if logits is None else as_array(logits.argmax(dim=1))
        truth = None
        if logits is not None and holdout.labels is not None:
            truth = classes.encode(holdout.labels, "holdout")
            if not scorer.own_head:
                require_agreement(classes, truth, predictions)
            confidence = Confidence.fit(logits, torch.from_numpy(truth))
        scores, shift_scores = scorer.holdout_novelty(features, holdout.inputs, model), scorer.shift(features)
        return cls(promise, confidence, scores, shift_scores, predictions, truth).promising(promise, classes)

    def promising(self, promise: Promise, classes: Classes) -> Self:
        """The same rows under another promise, if there are enough of them."""
        promise.require_rows(len(self.scores))
        answered = self.predictions[self.predictions >= 0]
        counts = np.bincount(answered, minlength=len(classes.names))
        present = np.unique(answered if self.truth is None else self.truth)
        promise.require_rows_per_class({classes.names[index]: int(counts[index]) for index in present})
        return replace(self, promise=promise)

    @cached_property
    def _novelty(self) -> Conformal:
        return Conformal(self.scores, self.predictions, self.promise)

    @cached_property
    def _shift(self) -> Conformal | None:
        return None if self.shift_scores is None else Conformal(self.shift_scores, self.predictions, self.promise)

    @property
    def thresholds(self) -> tuple[float | None, float | None]:
        """Of the novelty score and of the style score, where there is a single one."""
        return self._novelty.threshold, None if self._shift is None else self._shift.threshold

    def p_values(self, scores: Array, shift_scores: Array | None, predictions: Array) -> tuple[Array, Array]:
        """For novelty and for style."""
        p_values = self._novelty.p_values(scores, predictions)
        if self._shift is None or shift_scores is None:
            return p_values, np.full(len(scores), np.nan)
        return p_values, self._shift.p_values(shift_scores, predictions)

    def judge(self, scores: Array, shift_scores: Array | None, predictions: Array) -> tuple[Array, Array, Array]:
        """Both p-values, and the verdicts."""
        p_values = self.p_values(scores, shift_scores, predictions)
        return *p_values, self.promise.verdicts(*p_values)

    def lookups(self, classes: int) -> list[Callable[[Tensor, Tensor], Tensor]]:
        """The functions behind `p_values`, on tensors. The one for style is there only if that signal is."""
        return [each.on_tensors(classes) for each in (self._novelty, self._shift) if each is not None]

    def export(self) -> tuple[Json, Tensors]:
        arrays = {name: getattr(self, name) for name in ROW_ARRAYS}
        content = {"promise": asdict(self.promise), "confidence": self.confidence and asdict(self.confidence)}
        return content, {name: torch.from_numpy(rows) for name, rows in arrays.items() if rows is not None}

    @classmethod
    def restore(cls, content: Json, tensors: Tensors) -> Self:
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        return cls(
            Promise(**content["promise"]),
            content["confidence"] and Confidence(**content["confidence"]),
            arrays["scores"],
            arrays.get("shift_scores"),
            arrays["predictions"],
            arrays.get("truth"),
        )
