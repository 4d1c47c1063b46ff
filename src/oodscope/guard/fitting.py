"""`fit`: from a classifier and ordinary data to a guard.

The holdout is read first, so that a wrong label order or a small holdout fails before the long pass.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from oodscope import detectors
from oodscope.arrays import Array, as_array
from oodscope.data.batches import Source
from oodscope.data.opening import open_data
from oodscope.detectors import Detector, ModelDetector
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.guard.attachment import Attachment, reading_like
from oodscope.guard.calibration import Calibration
from oodscope.guard.classes import Classes, choose_classes, require_agreement
from oodscope.guard.conformal import Promise
from oodscope.guard.guard import Guard
from oodscope.guard.holdout import Holdout, Rows, hashes_of, require_mostly_unseen
from oodscope.guard.learner import Learner
from oodscope.models.borrowing import unwrap
from oodscope.models.extractor import Extractor, Preprocess, example_inputs
from oodscope.models.fingerprint import Probe
from oodscope.models.observing import first_batch, first_reading, observe


def fit(
    model: nn.Module | None,
    train: Any = None,
    holdout: Any = None,
    detector: str | Detector = "auto",
    false_alarm: float = 0.05,
    *,
    unseen: Any = None,
    groups: Any = None,
    classes: Sequence[object] | None = None,
    preprocess: Preprocess | None = None,
    assurance: float | None = None,
    per_class: bool = False,
    embedding_layer: str | None = None,
    style_layer: str | None = None,
    image_size: int | tuple[int, int] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
) -> Guard:
    """Fit a guard for a trained classifier, which is left as it was found.

    Data is an `(inputs, labels)` pair, inputs alone, a `Dataset`, an iterable of batches, `Features` or a path.

    Args:
        model: any classifier, or None if the data is stored features.
        train: ordinary data to fit the detector on, read once as a stream. The model may have trained on it.
        holdout: ordinary data that the model was not trained on. It sets the thresholds.
        detector: a name, or a detector object, which is copied.
        false_alarm: the share of fresh ordinary inputs that may be called novel.
        unseen: in place of `train` and `holdout`, data that the model never saw, to be split in two.
        groups: a patient, speaker or the like for each row of `unseen`; a group stays on one side.
        classes: the class names, in the order of the model's outputs.
        preprocess: applied to each batch of raw inputs, on the model's device.
        assurance: 0.95 makes the rate hold with 95% confidence, not just on average over holdouts.
        per_class: keep the rate within each predicted class.
        embedding_layer: the module whose output is the embedding, if not the final linear layer's input.
        style_layer: the module whose output gives the style statistics, if not the first block.
        image_size: what to resize and crop image files to; by default the size of the training images.
        batch_size: rows for each forward pass, where the data is not in batches already.
        seed: for splitting `unseen`.
    """
    promise = Promise(false_alarm, assurance, per_class)
    chosen = copy.deepcopy(detector) if isinstance(detector, Detector) else detectors.detector(detector)
    _check_arguments(train, holdout, unseen, groups)
    if model is None and (preprocess, embedding_layer, style_layer) != (None, None, None):
        raise OodscopeError("Preprocessing and layer names need a model. Pass one, or leave them out.")
    model = None if model is None else unwrap(model)
    reading = first_reading(model, preprocess, image_size, batch_size)
    source = open_data(train if unseen is None else unseen, reading)
    first = first_batch(source, "training data")
    extractor = probe = None
    if model is not None:
        needs_embedding = Needs.EMBEDDING in chosen.needs
        extractor = Extractor.examining(model, preprocess, first, embedding_layer, style_layer, needs_embedding)
        probe = Probe.like(example_inputs(first))
        reading = reading_like(probe.shape, reading.model_device, batch_size)
    del first

    held_source = source if unseen is not None else open_data(holdout, reading)
    what = "holdout" if unseen is None else "unseen data"
    reruns = isinstance(chosen, ModelDetector)
    held = Holdout.collect(observe(extractor, held_source, f"Reading the {what}"), reruns, what)
    if unseen is None:
        training, labels = _training_rows(extractor, source), source.labels
    else:
        fitting, held = _split(held, groups, promise, seed)
        training, labels = fitting.in_batches(), fitting.labels
    promise.require_rows(len(held))
    order = _class_order(held, labels, classes, source.classes or held_source.classes)

    gradients = Needs.NOTHING if extractor is None else Needs.GRADIENTS
    learner = Learner(chosen, held, order, gradients, open_classes=classes is None)
    for rows in training:
        learner.update(*rows)
    scorer, held = learner.finish(promise)
    attachment = None if extractor is None or probe is None else Attachment.of(extractor, probe)
    calibration = Calibration.on(held, scorer, extractor, learner.classes, promise)
    return Guard(scorer, calibration, learner.classes, attachment, learner.used, learner.rows)


def _check_arguments(train: Any, holdout: Any, unseen: Any, groups: Any) -> None:
    if unseen is not None:
        if train is not None or holdout is not None:
            raise OodscopeError("Give either train and holdout, or unseen, which is split into both.")
        return
    if train is None or holdout is None:
        raise OodscopeError(
            "A guard needs training data and a holdout that the model was not trained on: thresholds set on "
            "training data break the false-alarm rate. If the model saw none of the data, pass it as unseen=."
        )
    if groups is not None:
        raise OodscopeError("groups guides the split of unseen data. With your own holdout, leave it out.")
    if train is holdout:
        require_mostly_unseen(trained=1, rows=1)


def _training_rows(extractor: Extractor | None, source: Source) -> Iterator[Rows]:
    """Reads the training data after the holdout, and refuses it if their inputs differ in shape."""
    held_shapes = set() if extractor is None else extractor.take_shapes()
    for seen in observe(extractor, source, "Reading the training data"):
        seen.require_valid("training data")
        yield seen.features, seen.labels, hashes_of(seen)
    if extractor is not None:
        if len(held_shapes) == len(extractor.shapes_seen) == 1 and held_shapes != extractor.shapes_seen:
            raise OodscopeError(
                f"The training inputs have shape {extractor.shapes_seen.pop()} but the holdout's have shape "
                f"{held_shapes.pop()}. Prepare both in the same way."
            )
        extractor.shapes_seen |= held_shapes


def _split(rows: Holdout, groups: Any, promise: Promise, seed: int) -> tuple[Holdout, Holdout]:
    if len(rows) < 2 * promise.rows_needed:
        raise OodscopeError(
            f"The unseen data is too small: it has {len(rows)} rows, but {promise} needs at least "
            f"{2 * promise.rows_needed}, half of them ({promise.rows_needed}) for the holdout. "
            "Give more rows, or allow a higher rate."
        )
    return rows.split(groups, promise.rows_needed, seed)


def _class_order(
    held: Holdout, training_labels: Array | None, given: Sequence[object] | None, stated: tuple[str, ...] | None
) -> Classes:
    seen = [labels for labels in (training_labels, held.labels) if labels is not None]
    logits = held.features.logits
    if logits is None:
        return choose_classes(None, given, stated, seen, None, None)
    predictions = as_array(logits.argmax(dim=1))
    order = choose_classes(logits.shape[1], given, stated, seen, held.labels, predictions)
    if held.labels is not None:
        require_agreement(order, order.find(held.labels), predictions)
    return order
