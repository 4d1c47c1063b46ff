"""Changed copies of ordinary inputs for `auto` to rehearse on: restyled ones to accept, and outliers to reject."""

import math
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np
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
from oodscope.perturb.sounds import SOUND_STYLES, restyle_sounds, sound_outliers
from oodscope.perturb.styles import STYLES, restyle

CHANGES = list(dict.fromkeys([*STYLES, *OUTLIERS, *SOUND_STYLES]))
FEWEST_COPIES, MOST_COPIES = 64, 1000  # of each of the two kinds
BATCH_ROWS = 64

Changer: TypeAlias = Callable[[list[Any], Tensor], tuple[Inputs, Inputs]]
"""From inputs, one an entry, and their labels: restyled copies, and outliers of which half are restyled too."""


def can_be_changed(holdout: Holdout) -> bool:
    """Pictures and sounds; and tensors of one shape, with at most four channels or square without any."""
    if holdout.items:
        return holdout.items[0].kind in ("image", "audio")
    if len({batch.shape[1:] for batch in holdout.inputs}) != 1:
        return False
    batch = holdout.inputs[0]
    planes = channels_first(batch).shape[1:]
    pictured = planes[0] <= 4 if len(planes) == 3 else len(planes) == 2 and planes[0] == planes[1]
    return pictured and min(planes[-2:]) >= SMALLEST_SIDE and (batch.is_floating_point() or batch.dtype == torch.uint8)


def changed_copies(
    ordinary: Holdout, answers: Tensor | None, model: View, rows_read: int, exclude: Collection[str]
) -> tuple[Examples, Examples]:
    """The restyled copies that keep the model's `answers`, and the outliers.

    There are about as many in all as the `rows_read` for fitting, which bounds their cost.
    """
    raw = [row for batch in ordinary.raw() for row in (batch.values if isinstance(batch, Items) else batch)]
    copies = min(MOST_COPIES, max(FEWEST_COPIES, rows_read // 2))
    turns = torch.arange(copies) % len(raw)
    sources = torch.from_numpy(np.argsort(ordinary.hashes, kind="stable"))[turns]  # whatever the data's own order
    batches = sources.tensor_split(math.ceil(copies / BATCH_ROWS))
    labels = torch.arange(len(raw)) if answers is None else answers.cpu()
    if ordinary.items and ordinary.items[0].kind == "audio":
        change = _sound_changer(exclude)
    else:
        change = _image_changer([raw[row] for row in batches[0].tolist()], model.device, exclude)
    made = [
        [_features(inputs, model) for inputs in change([raw[row] for row in rows.tolist()], labels[rows])]
        for rows in progress.track(batches, "Rehearsing", copies)
    ]
    restyled, outliers = (Features.concatenate(each) for each in zip(*made, strict=True))
    same, finite = restyled.finite().cpu(), outliers.finite().cpu()
    if answers is not None and restyled.logits is not None:
        same &= restyled.logits.argmax(dim=1).cpu() == labels[sources]
    return Examples(restyled[same], turns[same]), Examples(outliers[finite], turns[finite])


def _image_changer(sample: list[Any], device: torch.device, exclude: Collection[str]) -> Changer:
    def joined(images: list[Any]) -> Inputs:
        return torch.stack(images).to(device) if isinstance(images[0], Tensor) else Items("image", images)

    like, random = joined(sample), torch.Generator().manual_seed(0)
    canvas = canvas_for(like, "`auto`")
    figures = are_figures(canvas.pixels(like))
    styles, kinds = ([name for name in exclude if name in known] for known in (STYLES, OUTLIERS))

    def change(images: list[Any], labels: Tensor) -> tuple[Inputs, Inputs]:
        pixels, half = canvas.pixels(joined(images)), len(images) // 2
        outliers = synthetic_outliers(pixels, labels, random, kinds, figures)
        outliers[half:] = restyle(outliers[half:], random, styles, figures=figures)
        return canvas.restored(restyle(pixels, random, styles, figures=figures), like), canvas.restored(outliers, like)

    return change


def _sound_changer(exclude: Collection[str]) -> Changer:
    random = np.random.default_rng(0)

    def change(clips: list[Any], labels: Tensor) -> tuple[Inputs, Inputs]:
        outliers, half = sound_outliers(clips, random), len(clips) // 2
        outliers[half:] = restyle_sounds(outliers[half:], random, exclude)
        return Items("audio", restyle_sounds(clips, random, exclude)), Items("audio", outliers)

    return change


def _features(inputs: Inputs, model: View) -> Features:
    parts = model.batches(inputs) if isinstance(inputs, Tensor) else [inputs]
    return Features.concatenate([model.features(part) for part in parts])
