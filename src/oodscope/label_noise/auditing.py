"""`audit`: from a model or features, and labels of which some are wrong, to a ranked list of those."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import Array
from oodscope.data.opening import open_data
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.guard.attachment import Attachment
from oodscope.label_noise.classifier import RobustClassifier
from oodscope.label_noise.ensemble import Ensemble
from oodscope.label_noise.findings import Audit
from oodscope.label_noise.gathering import can_be_reread, gather, in_order
from oodscope.label_noise.labels import numbered, unlabelled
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
        classes: the names of the classes, in the order of their numbers. A label that is none of them is flagged.
        layers: those lower layers: "late", "stages", "none" or a list of module names.
        preprocess, embedding_layer, image_size, batch_size, device: as for `fit`.
    """
    data = in_order(train)
    options = Options(preprocess, embedding_layer, None, image_size, batch_size, device, classes, layers=layers)
    met = connect(model, data, options, "data")
    extractor, source = met.extractor, met.source
    if extractor is None and layers != "late":
        raise OodscopeError("layers names parts of a model. Pass one, or leave it out.")
    if extractor is not None and (unseen or (extractor.anatomy.output == "embedding" and layers == "late")):
        unseen, extractor.anatomy = True, replace(extractor.anatomy, layers=())
    rows = gather(observe(extractor, source, "Reading the data"), keep_raw=not unseen)
    levels = dict(list(rows.levels.items())[-1:]) if unseen else rows.levels
    attachment = None if extractor is None or met.probe is None else Attachment.of(extractor, met.probe)

    reasons = np.where((rows.reasons == "") & unlabelled(rows.labels, classes), "has no label", rows.reasons)
    _require_enough(rows.names, reasons)
    numbers = np.full(len(reasons), -1)
    order, numbers[reasons == ""], values = numbered(rows.labels[reasons == ""], classes, source.classes)
    known, stray = numbers >= 0, (numbers < 0) & (reasons == "")
    given = torch.from_numpy(numbers[known])
    voters = [*([] if rows.raw is None else [rows.raw]), *levels.values()]
    chance, rival, agreement = suspect([_where(each, known) for each in voters], given)

    @cache
    def classifier() -> RobustClassifier:
        mended = rival.where(chance > 0.5, given)
        ensemble = Ensemble.relabelled({name: _where(each, known) for name, each in levels.items()}, mended)
        labels = values[ensemble.classes.numpy()]
        return RobustClassifier(labels, order.labels_of(order.find(labels)), ensemble, attachment, source.columns)

    suspicion, alternative = np.where(stray, 1.0, np.nan), rows.labels.copy()
    suspicion[known], alternative[known] = chance.numpy(), values[rival.numpy()]
    if stray.any():
        strays = Features(layers={name: _where(each, stray) for name, each in levels.items()})
        alternative[stray] = values[classifier().ensemble.predict(strays).numpy()]
    reopen = partial(open_data, data, met.reading) if can_be_reread(data) else None
    return Audit(rows.names, rows.labels, suspicion, alternative, reasons, agreement, order, classifier, reopen)


def _where(rows: Tensor, chosen: Array) -> Tensor:
    return rows if chosen.all() else rows[torch.from_numpy(chosen)]


def _require_enough(names: Array, reasons: Array) -> None:
    invalid = np.flatnonzero(reasons != "")
    if (count := len(reasons) - len(invalid)) < FEWEST_ROWS:
        first = f" Input {names[invalid[0]]} {reasons[invalid[0]]}." if len(invalid) else ""
        raise OodscopeError(f"An audit needs at least {FEWEST_ROWS} valid rows with labels, not {count}.{first}")
