"""`Guard`: verdicts for new inputs, new thresholds, and the guard's file."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from types import EllipsisType
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from oodscope import storage
from oodscope.arrays import as_array
from oodscope.data.batches import Reading
from oodscope.data.opening import open_data
from oodscope.detectors import Detector
from oodscope.errors import OodscopeError
from oodscope.guard.attachment import Attachment, reading_like
from oodscope.guard.calibration import Calibration, predictions_from
from oodscope.guard.classes import Classes
from oodscope.guard.confidence import Confidence
from oodscope.guard.description import describe
from oodscope.guard.findings import Findings
from oodscope.guard.holdout import Holdout, UsedRows
from oodscope.guard.scorer import Scorer
from oodscope.models.borrowing import unwrap
from oodscope.models.extractor import Extractor, Preprocess
from oodscope.models.observing import Observation, first_batch, observe
from oodscope.report.tables import Table


@dataclass(eq=False, repr=False)
class Guard:
    """Says of each input whether it is known, shifted or novel. Made by `oodscope.fit` or `oodscope.load`."""

    scorer: Scorer
    calibration: Calibration
    class_order: Classes
    attachment: Attachment | None
    """None for a guard on stored features."""
    used: UsedRows
    training_rows: int

    @property
    def classes(self) -> tuple[str, ...]:
        return self.class_order.names

    @property
    def detector(self) -> Detector:
        return self.scorer.detector

    @property
    def false_alarm(self) -> float:
        return self.calibration.promise.false_alarm

    def check(self, inputs: Any, *, batch_size: int | None = None) -> Findings:
        """The prediction, confidence, scores and verdict of each input. Labels in the data are ignored."""
        return Findings.concatenate([found for _, found in self.stream(inputs, batch_size=batch_size)])

    def stream(
        self, inputs: Any, *, batch_size: int | None = None, what: str = "data to check"
    ) -> Iterator[tuple[Observation, Findings]]:
        """`check` one batch at a time, each with its inputs and labels."""
        extractor = self._extractor()
        return ((seen, self._judge(seen, extractor)) for seen in self._observe(inputs, extractor, batch_size, what))

    def recalibrate(
        self,
        holdout: Any = None,
        false_alarm: float | None = None,
        *,
        assurance: float | EllipsisType | None = ...,
        per_class: bool | None = None,
        batch_size: int | None = None,
    ) -> Self:
        """Set new thresholds, without refitting, and return this guard. What is left out stays as it is.

        The options are those of `fit`. Rows that the guard recognises as having shaped its detector are
        left out of the new holdout.
        """
        old = self.calibration.promise
        promise = replace(
            old,
            false_alarm=old.false_alarm if false_alarm is None else false_alarm,
            assurance=old.assurance if isinstance(assurance, EllipsisType) else assurance,
            per_class=old.per_class if per_class is None else per_class,
        )
        if holdout is None:
            self.calibration = self.calibration.promising(promise, self.class_order)
            return self
        extractor = self._extractor()
        rows = Holdout.collect(self._observe(holdout, extractor, batch_size, "holdout"), self.scorer.reruns_model)
        fresh = self.used.fresh(rows, promise)
        confidence = self.calibration.confidence
        self.calibration = Calibration.on(fresh, self.scorer, extractor, self.class_order, promise, confidence)
        return self

    def describe(self) -> Table:
        """What the guard uses and what it promises. Printing the guard shows the same."""
        return describe(self.scorer, self.calibration, self.class_order, self.attachment, self.training_rows)

    def __str__(self) -> str:
        return str(self.describe())

    def __repr__(self) -> str:
        return f"Guard({self.detector.name!r}, false_alarm={self.false_alarm}, {len(self.classes)} classes)"

    def save(self, path: storage.PathLike) -> None:
        """Write one safetensors file. If this fails, a file already at `path` stays whole."""
        content: storage.Json = {"classes": asdict(self.class_order), "training_rows": self.training_rows}
        tensors = {f"used.{name}": torch.from_numpy(hashes) for name, hashes in vars(self.used).items()}
        parts = {"scorer": self.scorer.export(), "calibration": self.calibration.export()}
        if self.attachment is not None:
            parts["model"] = self.attachment.export(), self.attachment.response
        for name, (own_content, own_tensors) in parts.items():
            content[name] = own_content
            tensors |= storage.nest(name, own_tensors)
        storage.write_tensors(path, "guard", content, tensors)

    def _extractor(self) -> Extractor | None:
        extractor = None if self.attachment is None else self.attachment.extractor()
        if extractor is not None:
            self.scorer.to(extractor.device)
        return extractor

    def _observe(
        self, data: Any, extractor: Extractor | None, batch_size: int | None, what: str
    ) -> Iterator[Observation]:
        reading = Reading(batch_size)
        if self.attachment is not None:
            device = None if extractor is None else extractor.device.type
            reading = reading_like(self.attachment.probe.shape, device, batch_size)
        source = open_data(data, reading)
        raw = isinstance(first_batch(source, what).inputs, torch.Tensor)
        if raw and extractor is None and self.attachment is not None:
            raise OodscopeError(
                "This guard needs its model to check raw inputs. Open it with oodscope.load(path, model), "
                "or name the model with --model and --weights."
            )
        return observe(extractor, source, f"Reading the {what}")

    @torch.inference_mode()
    def _judge(self, seen: Observation, extractor: Extractor | None) -> Findings:
        calibration, rows = self.calibration, len(seen)
        logits = self.scorer.logits(seen.features)
        prediction = predictions_from(logits, rows)
        score = self.scorer.novelty(seen.features, seen.inputs, extractor)
        shift_score = self.scorer.shift(seen.features)
        p_value, shift_p_value, verdict = calibration.judge(score, shift_score, prediction)
        shift_score = np.full(rows, np.nan) if shift_score is None else shift_score
        softmax, confidence = np.full((2, rows), np.nan)
        if logits is not None:
            softmax = as_array(logits.softmax(dim=1).amax(dim=1)).astype(np.float64)
            confidence = as_array((calibration.confidence or Confidence())(logits))
        numbers = (confidence, softmax, score, p_value, shift_score, shift_p_value)
        reason = np.full(rows, "")
        if invalid := list(seen.invalid):
            reason = np.array([seen.invalid.get(row, "") for row in range(rows)])
            prediction[invalid], verdict[invalid] = -1, "invalid"
            for column in numbers:
                column[invalid] = np.nan
        return Findings(seen.names, prediction, self.class_order.labels_of(prediction), *numbers, verdict, reason)


def load(path: storage.PathLike, model: nn.Module | None = None, *, preprocess: Preprocess | None = None) -> Guard:
    """Open a saved guard for the model it was fitted on; any other is refused. The file runs no code.

    Args:
        path: the guard's file.
        model: leave it out for a guard on stored features, or to check only stored features.
        preprocess: the function that `fit` was given. `oodscope.Normalize` is saved, and needs no repeating.
    """
    with storage.reading_tensors(path, "guard") as (content, tensors):

        def saved(name: str) -> tuple[storage.Json, storage.Tensors]:
            return content[name], storage.unnest(name, tensors)

        guard = Guard(
            Scorer.restore(*saved("scorer")),
            Calibration.restore(*saved("calibration")),
            Classes(tuple(content["classes"]["names"]), content["classes"]["numbers_are_names"]),
            Attachment.restore(*saved("model")) if "model" in content else None,
            UsedRows(**{name: hashes.numpy() for name, hashes in storage.unnest("used", tensors).items()}),
            content["training_rows"],
        )
    if model is not None:
        if guard.attachment is None:
            raise OodscopeError(
                "This guard was fitted on stored features, with no model to compare this one with. "
                "Open it without a model, and check features."
            )
        guard.attachment.connect(unwrap(model), preprocess)
    return guard
