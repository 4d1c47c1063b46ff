"""Making labels mean what the model's outputs mean."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from oodscope.arrays import Array, as_labels
from oodscope.errors import OodscopeError, listing

WHOLE_NUMBER = re.compile(r"-?\d+")
ORDER_REMEDY = "Give the class names in the order of the model's outputs, with classes= or --classes."


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    """In the order of the outputs."""
    numbers_are_names: bool
    """Whether the label 3 means the class named "3", or else the fourth class."""
    aliases: tuple[str, ...] = ()
    """What the data calls the classes, where that differs."""
    added: int = 0
    """How many of the last were added to a guard. One of those that is named by a number is found by that alone."""

    @cached_property
    def _by_number(self) -> dict[int, int]:
        """What a whole number means, where the names are not numbers."""
        last = list(enumerate(self.names))[len(self.names) - self.added :]
        named = {int(name): position for position, name in last if WHOLE_NUMBER.fullmatch(name)}
        return {position: position for position in range(len(self.names)) if position not in named.values()} | named

    @cached_property
    def _positions(self) -> dict[str, int]:
        """By name; also by other spellings (letter case, "07" for "7", one of a list of synonyms), where only
        one name has them; and by number, where the names are not numbers."""
        loose: dict[str, int] = {}
        for position, name in enumerate(self.names):
            for spelling in {_loosely(part) for part in (name, *name.split(","))}:
                loose[spelling] = -1 if spelling in loose else position
        numbers = {} if self.numbers_are_names else {str(n): position for n, position in self._by_number.items()}
        exact = {name: position for names in (self.names, self.aliases) for position, name in enumerate(names)}
        return numbers | loose | exact

    @cached_property
    def _labels(self) -> Array:
        return np.array([*self.names, ""])

    def labels_of(self, indices: Array) -> Array:
        """The names of class indices; −1 gives the empty name."""
        return self._labels[indices]

    def find(self, labels: Array) -> Array:
        """Each label's class index, or −1."""
        positions = labels.dtype.kind == "i" and not self.numbers_are_names
        if positions and not self.added:
            return np.where((labels >= 0) & (labels < len(self.names)), labels, -1)
        distinct, inverse = np.unique(labels, return_inverse=True)
        if positions:
            return np.fromiter((self._by_number.get(number, -1) for number in distinct.tolist()), np.int64)[inverse]
        found = (self._positions.get(name, self._positions.get(_loosely(name), -1)) for name in _texts(distinct))
        return np.fromiter(found, np.int64)[inverse]

    def encode(self, labels: Array, what: str) -> Array:
        indices = self.find(labels)
        if (indices < 0).any():
            unknown = listing(map(repr, np.unique(labels[indices < 0]).tolist()))
            raise OodscopeError(
                f"The {what} has labels that are not classes of the model: {unknown}"
                f". Its classes are {listing(self.names)}. Relabel those rows, or fit with classes= or --classes "
                "naming every class in the order of the model's outputs. If the labels are for another task, give "
                "--no-labels, or --new-head to have a classifier fitted for them."
            )
        return indices

    def extended(self, labels: Array) -> "Classes":
        """With any new labels added at the end."""
        new = np.unique(labels[self.find(labels) < 0])
        if not len(new) or (new.dtype.kind == "i" and not self.numbers_are_names):
            return self
        return Classes((*self.names, *filter(None, _texts(new))), self.numbers_are_names)

    def with_added(self, names: Iterable[str]) -> "Classes":
        new = [name for name in names if name not in self.names]
        return replace(self, names=(*self.names, *new), added=len(new))


def choose_classes(
    outputs: int | None,
    given: Sequence[object] | None,
    stated: tuple[str, ...] | None,
    seen: Sequence[Array],
    labels: Array | None,
    predictions: Array | None,
    aliased: bool = False,
) -> Classes:
    """Of the usual ways to order the labels `seen`, the one under which the holdout's predictions are best.

    With `aliased`, the names `given` are a pretrained model's, which the data need not share.
    """
    distinct = [np.unique(part[part != ""] if part.dtype.kind == "U" else part) for part in seen]
    met = Classes((), numbers_are_names=True)
    for part in distinct:
        met = met.extended(part)
    names = sorted(met.names)
    if given is not None:
        own = _given_names(given, outputs)
        readings = list(_readings(own))
        if not set(map(_loosely, names)) & set(map(_loosely, own)):  # the data has other names for the classes
            stated_order = [stated] if stated and len(stated) == len(own) else []
            orders = _orders(len(own), stated, names) if aliased else stated_order
            readings += [Classes(own, all(map(WHOLE_NUMBER.fullmatch, order)), order) for order in orders]
    else:
        readings = [reading for order in _orders(outputs, stated, names) for reading in _readings(order)]
    fitting = [reading for reading in readings if all((reading.find(part) >= 0).all() for part in distinct)]
    if not fitting and given is not None:
        for part in distinct:
            readings[0].encode(part, "data")
    if not fitting:
        raise OodscopeError(
            f"The model has {outputs} outputs, but the data has {len(names)} labels ({listing(names)}), so it "
            f"is unclear which label is which output. {ORDER_REMEDY}"
        )
    if labels is None or predictions is None:
        return fitting[0]
    return max(fitting, key=lambda reading: int((reading.find(labels) == predictions).sum()))


def require_agreement(classes: Classes, truth: Array, predictions: Array, what: str = "holdout") -> None:
    """Refuse labels that the model does not predict better than chance, or that it predicts as each other."""
    count = len(classes.names)
    present, sizes = np.unique(truth, return_counts=True)
    accuracy, chance = float((truth == predictions).mean()), 1 / (len(present) if len(present) > 1 else count)
    margin = min(3 * math.sqrt(chance * (1 - chance) / len(truth)), (1 - chance) / 2)
    # With unbalanced classes, answers that ignore the input can be right far more often than that.
    blind = float(sizes @ np.bincount(predictions, minlength=count)[present]) / len(truth) ** 2
    if len(truth) - sizes.max() >= 20 and blind > chance + margin:
        chance, margin = blind, (1 - blind) / 20
    if accuracy <= chance + margin:
        raise OodscopeError(
            f"The model's accuracy on the {what} is {accuracy:.1%}, near chance ({chance:.1%}). Check that "
            f"its weights are loaded and its preprocessing is applied. If so, the labels are out of order. "
            f"{ORDER_REMEDY}"
        )
    pairs, counts = np.unique(truth * count + predictions, return_counts=True)
    size = sizes[np.searchsorted(present, pairs // count)]
    dominant = (divmod(int(pair), count) for pair in pairs[(counts >= 0.75 * size) & (size >= 8)])
    mistaken = {label: answer for label, answer in dominant if label != answer}
    if swapped := [f"{classes.names[a]} as {classes.names[b]}" for a, b in mistaken.items() if b in mistaken]:
        raise OodscopeError(
            f"The labels look out of order: the model nearly always predicts {listing(swapped)}. {ORDER_REMEDY}"
        )


def _given_names(given: Sequence[object], outputs: int | None) -> tuple[str, ...]:
    names = tuple(_texts(as_labels(given)))
    if outputs not in (None, len(names)):
        raise OodscopeError(f"The model has {outputs} outputs, but classes has {len(names)} names. {ORDER_REMEDY}")
    return names


def _orders(outputs: int | None, stated: tuple[str, ...] | None, names: list[str]) -> Iterator[tuple[str, ...]]:
    orders = [] if stated is None else [stated]
    if all(WHOLE_NUMBER.fullmatch(name) for name in names):
        if outputs is not None:
            orders.append(tuple(str(position) for position in range(outputs)))
        orders.append(tuple(sorted(names, key=int)))
    orders += [tuple(names), tuple(sorted(names, key=str.casefold))]
    return (order for order in orders if outputs in (None, len(order)))


def _readings(names: tuple[str, ...]) -> Iterator[Classes]:
    if all(WHOLE_NUMBER.fullmatch(name) for name in names):
        yield Classes(names, numbers_are_names=True)
    yield Classes(names, numbers_are_names=False)


def _texts(labels: Array) -> list[str]:
    return [str(label) for label in labels.tolist()]


def _loosely(name: str) -> str:
    name = unicodedata.normalize("NFC", name.strip())  # macOS spells an accent as a character of its own
    return str(int(name)) if WHOLE_NUMBER.fullmatch(name) else name.casefold()
