"""Changed copies of ordinary images for `auto` to rehearse on: restyled ones to accept, and outliers to reject."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from oodscope import progress
from oodscope.data.batches import Inputs
from oodscope.data.items import Items
from oodscope.detectors.auto.lessons import Examples
from oodscope.features import Features
from oodscope.guard.holdout import Holdout
from oodscope.models.view import View
from oodscope.perturb.canvas import SMALLEST_SIDE, canvas_for
from oodscope.perturb.distortions import channels_first
from oodscope.perturb.outliers import OUTLIERS, synthetic_outliers
from oodscope.perturb.pictures import are_figures
from oodscope.perturb.styles import STYLES, restyle

FEWEST_COPIES, MOST_COPIES = 64, 1000  # of each of the two kinds
BATCH_ROWS = 64


def holds_images(holdout: Holdout) -> bool:
    """Pictures, or tensors of one shape: with at most four channels, or square without any."""
    if holdout.items:
        return holdout.items[0].kind == "image"
    if len({batch.shape[1:] for batch in holdout.inputs}) != 1:
        return False
    batch = holdout.inputs[0]
    planes = channels_first(batch).shape[1:]
    pictured = planes[0] <= 4 if len(planes) == 3 else len(planes) == 2 and planes[0] == planes[1]
    return pictured and min(planes[-2:]) >= SMALLEST_SIDE and (batch.is_floating_point() or batch.dtype == torch.uint8)


def changed_copies(
    raw: list[Any], answers: Tensor | None, model: View, rows_read: int, exclude: Collection[str]
) -> tuple[Examples, Examples]:
    """Of `raw` images, one an entry: restyled copies that keep the model's `answers`, and outliers, half restyled too.

    There are about as many in all as the `rows_read` for fitting, which bounds their cost.
    """
    random = torch.Generator().manual_seed(0)
    styles, kinds = ([name for name in exclude if name in known] for known in (STYLES, OUTLIERS))
    copies = min(MOST_COPIES, max(FEWEST_COPIES, rows_read // 2))
    sources = torch.arange(copies) % len(raw)
    batches = sources.tensor_split(math.ceil(copies / BATCH_ROWS))

    def inputs_of(rows: Tensor) -> Inputs:
        chosen = [raw[row] for row in rows.tolist()]
        return torch.stack(chosen) if isinstance(chosen[0], Tensor) else Items("image", chosen)

    first = inputs_of(batches[0])
    canvas = canvas_for(first, "`auto`")
    figures = are_figures(canvas.pixels(first))
    labels = torch.arange(len(raw)) if answers is None else answers.cpu()
    restyled, outliers = [], []
    for rows in progress.track(batches, "Rehearsing", len(sources)):
        pixels = canvas.pixels(inputs_of(rows))
        pixels = pixels if isinstance(first, Items) else pixels.to(model.device)
        made, half = synthetic_outliers(pixels, labels[rows], random, kinds, figures), len(rows) // 2
        made[half:] = restyle(made[half:], random, styles, figures=figures)
        restyled.append(_features(canvas.restored(restyle(pixels, random, styles, figures=figures), first), model))
        outliers.append(_features(canvas.restored(made, first), model))
    accepted, rejected = Features.concatenate(restyled), Features.concatenate(outliers)
    same = accepted.finite().cpu()
    if answers is not None and accepted.logits is not None:
        same &= accepted.logits.argmax(dim=1).cpu() == labels[sources]
    finite = rejected.finite().cpu()
    return Examples(accepted[same], sources[same]), Examples(rejected[finite], sources[finite])


def _features(inputs: Inputs, model: View) -> Features:
    parts = model.batches(inputs) if isinstance(inputs, Tensor) else [inputs]
    return Features.concatenate([model.features(part) for part in parts])
