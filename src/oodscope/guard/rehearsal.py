"""Changed copies of ordinary inputs for `auto` to rehearse on: restyled ones to accept, and outliers to reject."""

import math
import warnings
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from oodscope import progress
from oodscope.data.batches import Inputs
from oodscope.data.items import Items
from oodscope.detectors.auto.lessons import FEWEST_EXAMPLES, Examples
from oodscope.features import Features
from oodscope.guard.holdout import Holdout
from oodscope.models.fingerprint import Probe
from oodscope.models.view import View
from oodscope.perturb.canvas import SMALLEST_SIDE, canvas_for
from oodscope.perturb.distortions import channels_first
from oodscope.perturb.outliers import OUTLIERS, synthetic_outliers
from oodscope.perturb.pictures import are_figures
from oodscope.perturb.sounds import SOUND_OUTLIERS, SOUND_STYLES, restyle_sounds, sound_outliers
from oodscope.perturb.styles import STYLES, restyle

CHANGES = list(dict.fromkeys([*STYLES, *OUTLIERS, *SOUND_STYLES, *SOUND_OUTLIERS]))
FEWEST_COPIES, MOST_COPIES = 64, 1000  # of each of the two kinds
BATCH_ROWS = 64
VALUES_KEPT, VALUES_COPIED, VALUES_AT_ONCE = 2**27, 2**28, 2**24  # which bound the cost of large images
MOST_OBLONG = 8  # a longer tensor is a recording rather than an image

Changer: TypeAlias = Callable[[list[Any], Tensor], tuple[Inputs, Inputs]]
"""From inputs, one an entry, and their labels: restyled copies, and outliers of which half are restyled too."""


def rows_to_keep(probe: Probe | None) -> int:
    """How many raw inputs like these to keep at most; none if they cannot be changed."""
    if probe is None or probe.kind != "tensor":
        return MOST_COPIES if probe is not None and probe.kind in ("image", "audio") else 0
    example = torch.empty(1, *probe.shape, dtype=getattr(torch, probe.dtype), device="meta")
    return max(FEWEST_COPIES, VALUES_KEPT // example.numel()) if _are_images(example) else 0


def can_be_changed(holdout: Holdout) -> bool:
    """Of inputs that were worth keeping, only tensors of several shapes cannot."""
    one_shape = len({batch.shape[1:] for batch in holdout.inputs}) == 1
    return bool(holdout.items) or (one_shape and _are_images(holdout.inputs[0]))


def _are_images(batch: Tensor) -> bool:
    """With at most four channels, or square without any."""
    planes = channels_first(batch).shape[1:]
    if not (planes[0] <= 4 if len(planes) == 3 else len(planes) == 2 and planes[0] == planes[1]):
        return False
    short, long = sorted(planes[-2:])
    return short >= max(SMALLEST_SIDE, long / MOST_OBLONG) and (batch.is_floating_point() or batch.dtype == torch.uint8)


def changed_copies(
    ordinary: Holdout, logits: Tensor | None, model: View, rows_read: int, exclude: Collection[str]
) -> tuple[list[Examples], list[Examples]]:
    """The restyled copies that keep the answers in `logits`, and the outliers: one set of each, or none.

    There are about as many in all as the `rows_read` for fitting, which bounds their cost.
    """
    raw = [row for batch in ordinary.raw() for row in (batch.values if isinstance(batch, Items) else batch)]
    values = raw[0].numel() if isinstance(raw[0], Tensor) else 1
    copies = max(FEWEST_COPIES, min(MOST_COPIES, rows_read // 2, VALUES_COPIED // values))
    turns = torch.arange(copies) % len(raw)
    sources = torch.from_numpy(np.argsort(ordinary.hashes, kind="stable"))[turns]  # whatever the data's own order
    batches = sources.tensor_split(math.ceil(copies / min(BATCH_ROWS, max(4, VALUES_AT_ONCE // values))))
    labels = torch.arange(len(raw)) if logits is None else logits.argmax(dim=1).cpu()
    if ordinary.items and ordinary.items[0].kind == "audio":
        change, restyles = _sound_changer(exclude)
    else:
        change, restyles = _image_changer([raw[row] for row in batches[0].tolist()], model.device, exclude)
    if change is None:  # without outliers to bound it, an allowance for style would let anything pass
        return [], []
    made, at_once = [], max(map(len, ordinary.inputs), default=BATCH_ROWS)  # as many as the user let the model take
    for rows in progress.track(batches, "Rehearsing", copies):
        changed = change([raw[row] for row in rows.tolist()], labels[rows])
        try:
            made.append([_features(inputs, model, at_once) for inputs in changed])
        except Exception as error:  # the user's code may refuse made-up inputs in any way
            warnings.warn(f"`auto` does without a rehearsal, as changed inputs were refused: {error}", stacklevel=2)
            return [], []
    restyled, outliers = (Features.concatenate(each) for each in zip(*made, strict=True))
    same, finite = restyled.finite().cpu(), outliers.finite().cpu()
    if logits is not None and restyled.logits is not None:
        same &= restyled.logits.argmax(dim=1).cpu() == labels[sources]
    if finite.sum() < FEWEST_EXAMPLES:
        return [], []
    accepted = [Examples(restyled[same], turns[same])] if restyles and same.sum() >= FEWEST_EXAMPLES else []
    return accepted, [Examples(outliers[finite], turns[finite])]


def _image_changer(sample: list[Any], device: torch.device, exclude: Collection[str]) -> tuple[Changer | None, bool]:
    """None if no kind of outlier that suits the images is left; and whether any style is."""

    def joined(images: list[Any]) -> Inputs:
        return torch.stack(images).to(device) if isinstance(images[0], Tensor) else Items("image", images)

    like, random = joined(sample), torch.Generator().manual_seed(0)
    canvas = canvas_for(like, "`auto`")
    figures = are_figures(canvas.pixels(like))
    styles, kinds = ([name for name in exclude if name in known] for known in (STYLES, OUTLIERS))

    def any_left(changes: dict[str, Any]) -> bool:
        return any(e.of_figures if figures else e.of_scenes for name, e in changes.items() if name not in exclude)

    def change(images: list[Any], labels: Tensor) -> tuple[Inputs, Inputs]:
        pixels, half = canvas.pixels(joined(images)), len(images) // 2
        outliers = synthetic_outliers(pixels, labels, random, kinds, figures)
        outliers[half:] = restyle(outliers[half:], random, styles, figures=figures)
        return canvas.restored(restyle(pixels, random, styles, figures=figures), like), canvas.restored(outliers, like)

    return change if any_left(OUTLIERS) else None, any_left(STYLES)


def _sound_changer(exclude: Collection[str]) -> tuple[Changer | None, bool]:
    random = np.random.default_rng(0)

    def change(clips: list[Any], labels: Tensor) -> tuple[Inputs, Inputs]:
        outliers, half = sound_outliers(clips, random, exclude), len(clips) // 2
        outliers[half:] = restyle_sounds(outliers[half:], random, exclude)
        return Items("audio", restyle_sounds(clips, random, exclude)), Items("audio", outliers)

    return change if SOUND_OUTLIERS.keys() - exclude else None, bool(SOUND_STYLES.keys() - exclude)


def _features(inputs: Inputs, model: View, at_once: int) -> Features:
    parts = inputs.split(at_once) if isinstance(inputs, Tensor) else [inputs]
    return Features.concatenate([model.features(part) for part in parts])
