"""From one batch's features to its findings."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from oodscope.arrays import as_array
from oodscope.data.batches import Inputs
from oodscope.data.classes import Classes
from oodscope.features import Features
from oodscope.guard.additions import Additions
from oodscope.guard.calibration import Calibration
from oodscope.guard.confidence import Confidence
from oodscope.guard.findings import NUMBERS, Findings
from oodscope.guard.scorer import Scorer, bounded
from oodscope.guard.vouching import Vouching
from oodscope.models.observing import Observation
from oodscope.models.view import View
from oodscope.storage import Tensors

SCORES = ("score", "shift_score")


@dataclass(frozen=True, eq=False)
class Judge:
    """The parts of a guard as they were at one moment, so that a batch is never judged by half of a change."""

    scorer: Scorer
    calibration: Calibration
    class_order: Classes
    additions: Additions | None

    @cached_property
    def classes(self) -> Classes:
        return self.class_order.with_added(() if self.additions is None else self.additions.names)

    @cached_property
    def vouching(self) -> Vouching | None:
        if self.additions is None or not self.additions.classes:
            return None
        return Vouching(self.additions, self.calibration, self.classes.names)

    def measure(self, features: Features, inputs: Inputs | None, model: View | None) -> Tensors:
        """The columns that come straight from completed features, on their device. ONNX export traces this."""
        columns = {"score": self.scorer.raw_novelty(features, inputs, model)}
        if self.scorer.style is not None:
            columns["shift_score"] = self.scorer.style.score(features)
        if (logits := features.logits) is not None:
            columns["softmax"], columns["prediction"] = logits.softmax(dim=1).amax(dim=1), logits.argmax(dim=1)
            columns["confidence"] = (self.calibration.confidence or Confidence())(logits)
        return columns

    @torch.inference_mode()
    def __call__(self, seen: Observation, model: View | None) -> Findings:
        """`seen` need not be screened yet: a GPU is waited for once, for the columns and the test for NaN alike."""
        features = self.scorer.complete(seen.features)
        measured = self.measure(features, seen.inputs, model)
        sums = [] if seen.screened else [part.sum(dim=1) for part in seen.features.matrices().values()]
        fetched = as_array(torch.stack([*measured.values(), *sums])).astype(np.float64, copy=False)
        if not np.isfinite(fetched[len(measured) :]).all():
            return self(seen.screen(), model)
        found = dict(zip(NUMBERS, np.full((len(NUMBERS), len(seen)), np.nan), strict=True))
        found |= {name: bounded(row) if name in SCORES else row for name, row in zip(measured, fetched, strict=False)}
        found["prediction"] = found.get("prediction", np.full(len(seen), -1)).astype(np.int64)
        found["p_value"], found["shift_p_value"] = self.calibration.p_values(
            found["score"], found["shift_score"], found["prediction"]
        )
        if self.vouching is not None and features.embedding is not None:
            vouched = self.vouching(features.embedding, {name: torch.from_numpy(row) for name, row in found.items()})
            found = {name: column.numpy() for name, column in vouched.items()}
        label = self.classes.labels_of(found.pop("label", found["prediction"]))
        verdict = self.calibration.promise.verdicts(found["p_value"], found["shift_p_value"])
        findings = Findings(seen.names, label=label, verdict=verdict, reason=np.full(len(seen), ""), **found)
        return findings.with_invalid(seen.invalid)
