"""`audit`: from a model or features, and labels of which some are wrong, to a ranked list of those."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from oodscope.arrays import Array
from oodscope.data.classes import choose_classes
from oodscope.data.opening import open_data
from oodscope.errors import OodscopeError, listing
from oodscope.guard.attachment import Attachment
from oodscope.label_noise.classifier import RobustClassifier
from oodscope.label_noise.ensemble import Ensemble
from oodscope.label_noise.findings import Audit
from oodscope.label_noise.gathering import Gathered, can_be_reread, gather, in_order
from oodscope.label_noise.suspicion import suspect
from oodscope.models.connecting import Options, connect
from oodscope.models.layers import Layers
from oodscope.models.observing import observe

FEWEST_ROWS = 10


def audit(
    model: Any,
    train: Any,
    *,
    unseen: bool = False,
    classes: Sequence[object] | None = None,
    preprocess: Any = None,
    layers: Layers = "late",
    embedding_layer: str | None = None,
    image_size: int | tuple[int, int] | None = None,
    batch_size: int | None = None,
    device: str | None = None,
) -> Audit:
    """Find the labels that are probably wrong, and fit a classifier that they do not mislead.

    Only the model's features are used, not its answers, so its classes need not be the data's.

    Args:
        model: as for `fit`: any classifier or encoder; or None, for stored features, a table or a default encoder.
        train: labelled data, in any form that `fit` takes.
        unseen: the model was not trained on these labels, so its embedding alone is the best guide. Otherwise
            lower layers vote too, as the embedding may have memorised the labels. An encoder counts as unseen.
        classes: the names of the class numbers.
        layers: those lower layers: "late", "stages", "none" or a list of module names.
        preprocess, embedding_layer, image_size, batch_size, device: as for `fit`.
    """
    data = in_order(train)
    options = Options(preprocess, embedding_layer, None, image_size, batch_size, device, classes, layers=layers)
    met = connect(model, data, options, "data")
    extractor, source = met.extractor, met.source
    if extractor is not None and (unseen or (extractor.anatomy.output == "embedding" and layers == "late")):
        unseen, extractor.anatomy = True, replace(extractor.anatomy, layers=())
    rows = gather(observe(extractor, source, "Reading the data"), keep_raw=not unseen)
    levels = dict(list(rows.levels.items())[-1:]) if unseen else rows.levels

    valid = rows.reasons == ""
    values, numbers = np.unique(rows.labels[valid], return_inverse=True)
    _require_enough(rows, values)
    order = choose_classes(None, classes, source.classes, [values], None, None)
    given = torch.from_numpy(numbers)
    chance, rival, agreement = suspect([*([] if rows.raw is None else [rows.raw]), *levels.values()], given)
    attachment = None if extractor is None or met.probe is None else Attachment.of(extractor, met.probe)

    def classifier() -> RobustClassifier:
        ensemble = Ensemble.relabelled(levels, rival.where(chance > 0.5, given))
        return RobustClassifier(values[ensemble.classes.numpy()], ensemble, attachment, source.columns)

    suspicion, alternative = np.full(len(valid), np.nan), rows.labels.copy()
    suspicion[valid], alternative[valid] = chance.numpy(), values[rival.numpy()]
    reopen = partial(open_data, data, met.reading) if can_be_reread(data) else None
    return Audit(rows.names, rows.labels, suspicion, alternative, rows.reasons, agreement, order, classifier, reopen)


def _require_enough(rows: Gathered, values: Array) -> None:
    invalid = np.flatnonzero(rows.reasons != "")
    if (count := len(rows.reasons) - len(invalid)) < FEWEST_ROWS:
        first = f" Input {rows.names[invalid[0]]} {rows.reasons[invalid[0]]}." if len(invalid) else ""
        raise OodscopeError(f"An audit needs at least {FEWEST_ROWS} valid rows with labels, not {count}.{first}")
    if len(values) < 2:
        raise OodscopeError(f"Every row has the label {values[0]}. An audit needs at least two classes.")
    if len(values) > count / 2:
        raise OodscopeError(
            f"The {count} rows have {len(values)} different labels ({listing(values)}), so few have another of "
            "their class to be compared with. Check that these are the class labels."
        )
