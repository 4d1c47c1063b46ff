"""What must hold of a guard that has just been read from a file."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from oodscope import progress
from oodscope.errors import decoding
from oodscope.guard.calibration import ROW_ARRAYS, Calibration
from oodscope.soundness import rehearse, require, require_types
from oodscope.storage import PathLike

if TYPE_CHECKING:
    from oodscope.guard.guard import Guard


def inspect(guard: "Guard") -> None:
    """Before it meets its model."""
    require_types(guard)
    scorer, classes = guard.scorer, len(guard.class_order.names)
    require(classes == (scorer.widths.get("logits", 0) if scorer.head is None else len(scorer.head.weight)), "classes")
    require((scorer.style is None) == (guard.calibration.shift_scores is None), "style scores")
    require(guard.columns is None or guard.columns.inputs, "columns")
    require(guard.cut is None or 0 <= guard.cut.errors <= guard.cut.accepted <= guard.cut.rows > 0, "cut")
    require(all(each.ndim == 1 and each.dtype == np.int64 for each in vars(guard.used).values()), "row hashes")
    _inspect_calibration(guard.calibration, classes)
    _inspect_statistics(guard)
    if not scorer.reruns_model:
        rehearse(lambda features: guard.check(features).p_value, scorer.widths)
    elif scorer.style is not None:
        rehearse(scorer.style.score, scorer.widths)
    guard.describe()


def inspect_with_model(guard: "Guard", path: PathLike) -> None:
    """A detector that runs the model can be tried only now."""
    attachment = guard.attachment
    if (
        guard.scorer.reruns_model
        and attachment
        and attachment.probe.shape
        and attachment.response
        and attachment.extractor()
    ):
        probe = attachment.probe
        with decoding(f"{path} fails on a made-up input", "Fit the guard again."), progress.shown(False):
            guard.check(torch.full((2, *probe.shape), probe.high).to(getattr(torch, probe.dtype)))


def _inspect_statistics(guard: "Guard") -> None:
    tensors = list(guard.scorer.head or ())
    if (scaling := guard.scorer.scaling) is not None:
        require((scaling[1] > 0).all(), "column scales")
        tensors.append(scaling)
    if guard.additions is not None:
        gaussians = guard.additions.gaussians
        require(gaussians.labels.shape == gaussians.counts.shape == gaussians.means.shape[:1], "class means")
        tensors += guard.additions.export()[1].values()
    require(all(each.isfinite().all() and not each.is_complex() for each in tensors), "statistics")


def _inspect_calibration(calibration: Calibration, classes: int) -> None:
    rows, confidence = len(calibration.scores), calibration.confidence
    require(rows >= calibration.promise.rows_needed, "holdout")
    require(confidence is None or min(confidence.temperature, confidence.slope) > 0, "confidence")
    for name in ROW_ARRAYS:
        if (values := getattr(calibration, name)) is not None:
            require(values.shape == (rows,) and values.dtype.kind == ("f" if "scores" in name else "i"), name)
            require((np.isfinite(values) if "scores" in name else (values >= -1) & (values < classes)).all(), name)
