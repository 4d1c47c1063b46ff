"""From the labels as the data has them to class numbers, for the rows whose label names a class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from oodscope.arrays import Array
from oodscope.data.classes import Classes, choose_classes
from oodscope.errors import OodscopeError, listing


class Numbering(NamedTuple):
    order: Classes
    numbers: Array
    """Each row's, from 0 with none left out; −1 for a label that is none of the classes that the user named."""
    values: Array
    """For each number, the label in the spelling that the data uses most."""


def unlabelled(labels: Array, classes: Sequence[object] | None) -> Array:
    """Empty labels, and −1 unless that is a class: one that is named, or one of a scale such as −1, 0, 1."""
    present = {str(label) for label in np.unique(labels).tolist()} - {""}
    scale = present <= {"-1", "0", "1"} or sum(label.startswith("-") for label in present) > 1
    is_class = scale if classes is None else "-1" in map(str, classes)
    if labels.dtype.kind == "U":
        return np.isin(labels, [""] if is_class else ["", "-1"])
    return np.isin(labels, [] if is_class else [-1])


def numbered(labels: Array, classes: Sequence[object] | None, stated: tuple[str, ...] | None) -> Numbering:
    spellings, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    try:
        order = choose_classes(None, classes, stated, [spellings], None, None)
    except OodscopeError:  # a label outside `classes` is a finding, not a fault
        order = choose_classes(None, classes, stated, [], None, None)
    places = order.find(spellings)
    if counts[places < 0].sum() > len(labels) / 2:
        raise OodscopeError(
            f"Most labels ({listing(spellings[places < 0])}) are not among the classes ({listing(order.names)}). "
            "Name the classes as the data does, or leave them out."
        )
    commonest = np.flatnonzero(places >= 0)[np.argsort(-counts[places >= 0], kind="stable")]
    present, first = np.unique(places[commonest], return_index=True)
    if len(present) < 2:
        raise OodscopeError(f"Every row has the label {spellings[commonest[0]]}. An audit needs at least two classes.")
    if len(present) > len(labels) / 2:
        raise OodscopeError(
            f"The {len(labels)} rows have {len(present)} different labels ({listing(spellings)}), so few have "
            "another of their class to be compared with. Check that these are the class labels."
        )
    numbers = np.where(places < 0, -1, np.searchsorted(present, places))
    return Numbering(order, numbers[inverse], spellings[commonest[first]])
