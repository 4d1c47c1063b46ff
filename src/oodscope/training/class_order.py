"""Which output each label trains. A trained model has an order already, and training must not scramble it."""

from collections.abc import Sequence

import numpy as np

from oodscope.arrays import as_array
from oodscope.data.classes import ORDER_REMEDY, Classes, choose_classes
from oodscope.errors import OodscopeError, listing
from oodscope.models.extractor import Extractor
from oodscope.training.rows import Rows

CONSULTED_ROWS = 256
SURE = 0.75  # a mean top probability, or an accuracy, that an untrained model does not reach


def class_order(
    extractor: Extractor, data: Rows, given: Sequence[object] | None, stated: tuple[str, ...] | None
) -> Classes:
    """The order `given`, or the model's own; or else the usual order that a trained model's answers agree with."""
    assert data.labels is not None
    own = extractor.adapter.classes if given is None else given
    settled = own is not None or (data.labels.dtype.kind == "i" and stated is None)
    inputs, labels = (data.example[:2], None) if settled else next(data.epoch(CONSULTED_ROWS, 0, 0, 1))[:2]
    logits = extractor(inputs).logits
    assert logits is not None
    if labels is None or logits.softmax(dim=1).amax(dim=1).mean() < SURE:
        return choose_classes(logits.shape[1], own, stated, [data.labels], None, None, aliased=given is None)
    answers = as_array(logits.argmax(dim=1))
    order = choose_classes(logits.shape[1], None, stated, [data.labels], labels, answers)
    truth = order.find(labels)
    usual = {int(label): int(np.bincount(answers[truth == label]).argmax()) for label in np.unique(truth)}
    knows_them = len(set(usual.values())) == len(usual) and np.mean([usual[y] for y in truth] == answers) >= SURE
    if knows_them and (moved := [f"{order.names[y]} as output {n}" for y, n in usual.items() if y != n]):
        raise OodscopeError(
            f"The model is trained already, with its classes in another order: it answers {listing(moved)}. "
            f"{ORDER_REMEDY}"
        )
    return order
