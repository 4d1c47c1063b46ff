"""`fit`: from a classifier and ordinary data to a guard.

The holdout is read first, so that a wrong label order or a small holdout fails before the long pass.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

from oodscope import detectors
from oodscope.arrays import Array, as_array, as_labels
from oodscope.data.batches import Source
from oodscope.data.classes import Classes, choose_classes, require_agreement
from oodscope.data.opening import open_data
from oodscope.detectors import Detector, ModelDetector
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.guard.attachment import Attachment
from oodscope.guard.calibration import Calibration
from oodscope.guard.conformal import Promise
from oodscope.guard.guard import Guard
from oodscope.guard.holdout import Holdout, require_mostly_unseen
from oodscope.guard.kinship import Groups
from oodscope.guard.learner import Learner
from oodscope.guard.scorer import Scorer
from oodscope.guard.sharding import Shard, agreed, agreed_connection, bare, in_order, own_part, pool_inputs_seen
from oodscope.guard.splitting import Spool, held_out
from oodscope.guard.tuning import Tuning
from oodscope.models.connecting import Connection, Options, connect
from oodscope.models.extractor import Extractor
from oodscope.models.observing import observe
from oodscope.processes import Team

HOLDOUT_SHARE = 0.5
HOLDOUT_SHARE_WITH_NEW_HEAD = 0.2  # the classifier's accuracy needs the other rows


def fit(
    model: Any,
    train: Any = None,
    holdout: Any = None,
    detector: str | Detector = "auto",
    false_alarm: float = 0.05,
    *,
    unseen: Any = None,
    groups: Any = None,
    outliers: Any = None,
    shifted: Any = None,
    exclude: Sequence[str] = (),
    classes: Sequence[object] | None = None,
    preprocess: Any = None,
    assurance: float | None = None,
    per_class: bool = False,
    embedding_layer: str | None = None,
    style_layer: str | None = None,
    image_size: int | tuple[int, int] | None = None,
    batch_size: int | None = None,
    new_head: bool = False,
    device: str | None = None,
    seed: int = 0,
    distributed: bool = False,
) -> Guard:
    """Fit a guard for a trained classifier, which is left as it was found.

    Data is an `(inputs, labels)` pair, inputs alone, a `Dataset`, an iterable of batches, `Features` or a path.

    Args:
        model: any classifier; a transformers, timm or sentence-transformers model, its hub name or its folder;
            or None, for stored features, a numeric table, or a default encoder for texts, images or sounds.
            Where there are labels but no classifier, a linear one is fitted.
        train: ordinary data to fit the detector on, read once as a stream. The model may have trained on it.
        holdout: ordinary data that the model was not trained on. It sets the thresholds.
        detector: a name, or a detector object, which is copied.
        false_alarm: the share of fresh ordinary inputs that may be called novel.
        unseen: in place of `train` and `holdout`, data that the model never saw, to be split in two.
        groups: a patient, speaker or the like for each row of `unseen`; a group stays on one side.
        outliers: inputs to reject, for a detector that is tuned; or the name of an attack, such as "fgsm", to
            tune it on attacked copies. Up to half of the holdout is then set aside for the tuning.
        shifted: inputs of the known classes in another style, which `auto` then learns to accept.
        exclude: style changes, such as colour, that would change the label and that `auto` must not learn to accept.
        classes: the class names, in the order of the model's outputs.
        preprocess: applied to each batch of raw inputs, on the model's device; or a transformers model's
            tokenizer or processor.
        assurance: 0.95 makes the rate hold with 95% confidence, not just on average over holdouts.
        per_class: keep the rate within each predicted class.
        embedding_layer: the module whose output is the embedding, if not the final linear layer's input.
        style_layer: the module whose output gives the style statistics, if not the first block.
        image_size: what to resize and crop image files to; by default the size of the training images.
        batch_size: rows for each forward pass, where the data is not in batches already.
        new_head: use the model as an encoder, and fit a classifier for the data's own classes.
        device: for a model that is opened by name; by default a GPU, if there is one.
        seed: for splitting `unseen`.
        distributed: divide the data among the processes of a `torchrun` or `accelerate launch` job, which must all
            call `fit` alike and all get the guard. Data wrapped in `Shard` is divided already, and implies this.
    """
    promise = Promise(false_alarm, assurance, per_class)
    chosen = copy.deepcopy(detector) if isinstance(detector, Detector) else detectors.detector(detector)
    _check_arguments(bare(train), bare(holdout), bare(unseen), groups, promise)
    reruns, needs_embedding = isinstance(chosen, ModelDetector), new_head or Needs.EMBEDDING in chosen.needs
    options = Options(
        preprocess, embedding_layer, style_layer, image_size, batch_size, device, classes, needs_embedding, reruns
    )
    options = replace(options, layers=chosen.layers_wanted())
    together = distributed or any(isinstance(data, Shard) for data in (train, holdout, unseen))

    with Team.launched() if together else Team() as team, ExitStack() as stack:
        met = connect(model, own_part(train if unseen is None else unseen, team), options, "training data")
        met = agreed_connection(met, (chosen, promise, classes, new_head, seed), team)
        source, extractor = met.source, met.extractor
        if new_head and extractor is not None:
            extractor.drop_head()
        tuning = Tuning.plan(chosen, outliers, met, shifted=shifted, exclude=exclude)
        if unseen is None:
            held_source = agreed(open_data(own_part(holdout, team), met.reading), team, "holdout")
            seen = observe(extractor, held_source, "Reading the holdout", raw_only=True)
            held_out_rows = Holdout.batches(seen, tuning.needs_inputs, "holdout")
            training, labels = _training_rows(extractor, source, reruns), source.labels
        else:
            seen, held_source = observe(extractor, source, "Reading the data"), source
            spool = Spool(Holdout.batches(seen, tuning.needs_inputs, "data"), tuning.inputs_wanted, source, team)
            stack.callback(spool.close)
            if groups is not None and isinstance(unseen, Shard):
                groups = np.concatenate(team.gather(as_labels(groups)))
            share = HOLDOUT_SHARE if spool.has_logits or spool.labels is None else HOLDOUT_SHARE_WITH_NEW_HEAD
            apart = held_out(spool.labels, spool.hashes, groups, promise, share, seed, spool.input_limit)
            tuning = tuning if groups is None else replace(tuning, groups=Groups.of(groups, spool.hashes))
            held_out_rows, training, labels = spool.rows(apart), spool.rows(~apart), spool.labels
        most = tuning.inputs_wanted
        held = Holdout.of_parts(in_order(Holdout.collect(held_out_rows, most), held_source, team), most)
        promise.require_rows(len(held))
        tuning.check(held, promise)
        pretrained = None if extractor is None else extractor.adapter.classes
        order = _class_order(held, labels, classes, source.classes or held_source.classes, pretrained)
        scale = extractor is None and source.columns is not None and source.columns.holding == "numbers"
        learner = Learner(chosen, held, order, stored=extractor is None, fixed_classes=classes is not None, scale=scale)
        learner.learn(training, team)
        stack.close()
        pool_inputs_seen(met, team)
        attachment = None if extractor is None or met.probe is None else Attachment.of(extractor, met.probe)
        guard = finished(learner, tuning, promise, met, attachment) if team.leads else None
        return _in_every_process(guard, attachment, team)


def finished(
    learner: Learner, tuning: Tuning, promise: Promise, met: Connection, attachment: Attachment | None
) -> Guard:
    scorer, held = learner.finish(promise)
    view = None if attachment is None else scorer.view(met.extractor, attachment.probe)
    learner.fit_inputs(view)
    held = tuning.run(scorer, held, view, learner.used, promise, learner.classes, learner.rows)
    calibration = Calibration.on(held, scorer, view, learner.classes, promise)
    learner.used.add_calibration(held.hashes)
    columns = met.source.columns
    return Guard(
        scorer, calibration, learner.classes, attachment, columns, learner.used, learner.rows, learner.additions
    )


def _in_every_process(guard: Guard | None, attachment: Attachment | None, team: Team) -> Guard:
    """The leader's guard, attached to each process's own model. The scorer travels as it is saved."""
    if guard is not None and team.size == 1:
        return guard
    others = [each.name for each in fields(Guard) if each.init and each.name not in ("scorer", "attachment")]
    own = None if guard is None else (guard.scorer.export(), {name: getattr(guard, name) for name in others})
    sent = team.broadcast(own)
    assert sent is not None
    return guard or Guard(Scorer.restore(*sent[0]), attachment=attachment, **sent[1])


def _check_arguments(train: Any, holdout: Any, unseen: Any, groups: Any, promise: Promise) -> None:
    if unseen is not None:
        if train is not None or holdout is not None:
            raise OodscopeError("Give either train and holdout, or unseen, which is split into both.")
        sampled = isinstance(unseen, DataLoader) and not isinstance(unseen.dataset, IterableDataset)
        if groups is not None and sampled and not isinstance(unseen.sampler, SequentialSampler):
            raise OodscopeError("groups follows the order of the rows, so the DataLoader must not shuffle them.")
        if groups is not None and promise.assurance is not None:
            raise OodscopeError(
                "assurance counts rows as independent, which the rows of a group are not. Leave it out, or "
                "recalibrate with it on one row from each of many new groups."
            )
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


def _training_rows(extractor: Extractor | None, source: Source, keep_inputs: bool) -> Iterator[Holdout]:
    """Reads the training data after the holdout, and refuses it if their inputs differ in shape."""
    held_shapes = set() if extractor is None else extractor.take_shapes()
    yield from Holdout.batches(observe(extractor, source, "Reading the training data"), keep_inputs, "training data")
    if extractor is not None:
        if len(held_shapes) == len(extractor.shapes_seen) == 1 and held_shapes != extractor.shapes_seen:
            raise OodscopeError(
                f"The training inputs have shape {extractor.shapes_seen.pop()} but the holdout's have shape "
                f"{held_shapes.pop()}. Prepare both in the same way."
            )
        extractor.shapes_seen |= held_shapes


def _class_order(
    held: Holdout,
    training_labels: Array | None,
    given: Sequence[object] | None,
    stated: tuple[str, ...] | None,
    pretrained: tuple[str, ...] | None,
) -> Classes:
    """`stated` is the order that the data states, and `pretrained` that of the model's configuration."""
    seen = [labels for labels in (training_labels, held.labels) if labels is not None]
    logits = held.features.logits
    if logits is None:
        return choose_classes(None, given, stated, seen, None, None)
    predictions, named = as_array(logits.argmax(dim=1)), pretrained if given is None else given
    order = choose_classes(logits.shape[1], named, stated, seen, held.labels, predictions, aliased=given is None)
    if held.labels is not None:
        require_agreement(order, order.find(held.labels), predictions)
    return order
