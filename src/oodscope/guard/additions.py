"""Classes added to a fitted guard, as further class Gaussians over the frozen embedding (Lee et al. 2018).

The detector and its thresholds stay as they are. An added class can only vouch for inputs that the detector
would reject, so the other classes' false-alarm rate cannot rise.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from oodscope import storage
from oodscope.arrays import as_array, unit_rows
from oodscope.guard.conformal import Promise, Reference
from oodscope.stats.moments import Gaussians

SHRINKAGE = 0.1  # a new class varies in directions that the old ones hardly use
LENGTH_ALLOWANCE = math.log(2)
USUAL_SPREAD = 0.1  # of `_departures` within a class, assumed until it has rows enough to show its own
UNRELATED = 1.3  # near a right angle, where most other inputs lie in a wide embedding
EXAMPLES_KEPT, HELD_KEPT = 200, 1000


@dataclass(frozen=True, eq=False)
class Rows:
    """What the guard keeps of some inputs of an added class."""

    embedding: Tensor
    shift_scores: Tensor
    """Zeros where the guard has no style signal."""

    def __len__(self) -> int:
        return len(self.embedding)

    def followed_by(self, other: "Rows", most: int) -> "Rows":
        return Rows(*(torch.cat(pair)[:most] for pair in zip(vars(self).values(), vars(other).values(), strict=True)))


@dataclass(frozen=True, eq=False)
class AddedClass:
    name: str
    examples: Rows
    """Some of the rows that its Gaussian was fitted on."""
    held: Rows
    """Other rows, which set its threshold."""

    def is_covered(self, promise: Promise) -> bool:
        return len(self.held) >= promise.rows_needed


@dataclass(frozen=True, eq=False)
class Additions:
    gaussians: Gaussians
    """Of the training data's classes and then of the added ones, on the CPU."""
    classes: tuple[AddedClass, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.classes)

    @property
    def trained_labels(self) -> list[int]:
        """The classes that the training data had rows of."""
        return self.gaussians.labels[: self._first].tolist()

    @property
    def _first(self) -> int:
        """The position of the first added class among the Gaussians."""
        return len(self.gaussians.labels) - len(self.classes)

    def with_class(self, name: str, examples: Rows, held: Rows) -> Self:
        """A name that was added before gets these rows on top of its own."""
        classes, labels = {each.name: each for each in self.classes}, self.gaussians.labels
        label = labels[self._first + self.names.index(name)] if name in classes else labels[-1] + 1
        none = examples.followed_by(examples, 0)
        old = classes.get(name, AddedClass(name, none, none))
        classes[name] = AddedClass(
            name, old.examples.followed_by(examples, EXAMPLES_KEPT), old.held.followed_by(held, HELD_KEPT)
        )
        gaussians = self.gaussians.including(examples.embedding, label.expand(len(examples)))
        return replace(self, gaussians=gaussians, classes=tuple(classes.values()))

    def with_held(self, name: str, rows: Rows, keep_old: bool) -> Self:
        classes = {each.name: each for each in self.classes}
        held = classes[name].held.followed_by(rows, HELD_KEPT) if keep_old else rows
        return replace(self, classes=tuple((classes | {name: replace(classes[name], held=held)}).values()))

    def whitened(self, embedding: Tensor) -> Tensor:
        return (embedding.cpu().double() - self.gaussians.centre) @ self.gaussians.whitening(SHRINKAGE)

    def departures(self, points: Tensor) -> Tensor:
        """Of whitened points from each added class."""
        return _departures(points, self._means[self._first :], self._lengths)

    def squared_distances(self, points: Tensor) -> Tensor:
        """From whitened points to every class's mean; the added classes come last."""
        lengths = points.square().sum(dim=1, keepdim=True) + self._means.square().sum(dim=1)
        return lengths - 2 * points @ self._means.T

    @cached_property
    def _means(self) -> Tensor:
        return self.whitened(self.gaussians.means)

    @cached_property
    def _lengths(self) -> Tensor:
        """How far each added class's rows typically lie from the centre."""
        return torch.stack([self.whitened(each.examples.embedding).norm(dim=1).median() for each in self.classes])

    def references(self) -> list[Reference]:
        """Of each added class's `departures`."""
        references = []
        for place, (each, length) in enumerate(zip(self.classes, self._lengths, strict=True), start=self._first):
            held, examples = (self.whitened(rows.embedding) for rows in (each.held, each.examples))
            scores = _departures(held, self._means[place, None], length)[:, 0]
            left_out = _departures(*self._left_out(examples, place), length).diagonal()
            references.append(Reference(as_array(scores), as_array(left_out), USUAL_SPREAD, UNRELATED))
        return references

    def _left_out(self, examples: Tensor, place: int) -> tuple[Tensor, Tensor]:
        """Each whitened example and its class's mean, as they would be had that example not been fitted on.

        The mean moves away from it, and the covariance narrows along the line between them (Sherman–Morrison).
        """
        mean, count = self._means[place], self.gaussians.counts[place]
        residuals = examples - mean
        squares = residuals.square().sum(dim=1, keepdim=True)
        leverage = ((1 - SHRINKAGE) * count / (count - 1) * squares / self.gaussians.rows).clamp_max(0.9)
        stretch, line = (1 - leverage).rsqrt() - 1, unit_rows(residuals)
        points, means = (
            rows + stretch * (rows * line).sum(dim=1, keepdim=True) * line
            for rows in (examples, mean - residuals / (count - 1))
        )
        return points, means

    def export(self) -> tuple[storage.Json, storage.Tensors]:
        tensors = storage.nest("gaussians", self.gaussians.export())
        for index, each in enumerate(self.classes):
            tensors |= storage.nest(f"{index}.examples", vars(each.examples))
            tensors |= storage.nest(f"{index}.held", vars(each.held))
        return {"names": self.names}, tensors

    @classmethod
    def restore(cls, content: storage.Json, tensors: storage.Tensors) -> Self:
        classes = (
            AddedClass(name, *(Rows(**storage.unnest(f"{index}.{part}", tensors)) for part in ("examples", "held")))
            for index, name in enumerate(content["names"])
        )
        return cls(Gaussians.restore(storage.unnest("gaussians", tensors)), tuple(classes))


def _departures(points: Tensor, means: Tensor, lengths: Tensor) -> Tensor:
    """Points × classes: how far a point's direction is from the class's, and its length beyond a factor of two.

    A class that the model never learnt is far wider than the shared covariance says, and mostly in length, so
    the plain distance would have to take in other novel inputs too.
    """
    chords = 2 - 2 * unit_rows(points) @ unit_rows(means).T
    ratios = points.norm(dim=1, keepdim=True).clamp_min(1e-12) / lengths.clamp_min(1e-12)
    departures: Tensor = (chords + (ratios.log().abs() - LENGTH_ALLOWANCE).relu().square()).relu().sqrt()
    return departures
