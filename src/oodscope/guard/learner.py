"""The one pass over the training data, which also keeps its rows apart from those that set thresholds."""

import numpy as np

from oodscope import detectors
from oodscope.arrays import Array
from oodscope.detectors import Detector
from oodscope.detectors.base import summariser_for
from oodscope.errors import OodscopeError
from oodscope.features import Features, Needs
from oodscope.guard.classes import Classes
from oodscope.guard.conformal import Promise
from oodscope.guard.holdout import Holdout, UsedRows, require_mostly_unseen
from oodscope.guard.scorer import Scorer, gaussian_classifier
from oodscope.stats.summary import MomentsOf

TUNING_SHARE, FEWEST_TUNING_ROWS, MOST_TUNING_ROWS = 0.2, 40, 500


class Learner:
    def __init__(
        self, detector: Detector, holdout: Holdout, classes: Classes, extra: Needs, open_classes: bool
    ) -> None:
        """`extra` is what a model adds to the features. With `open_classes` and no logits to fix their
        number, a new label is a new class."""
        parts = holdout.features.parts
        self.classes, self.used, self.rows = classes, UsedRows(), 0
        self._detector, self._holdout = detector, holdout
        self._style = detectors.detector("style") if Needs.LAYERS in parts else None
        self._detectors = [detector] if self._style is None else [detector, self._style]
        self._needs_classifier = Needs.EMBEDDING in parts and Needs.LOGITS not in parts
        self._open_classes = open_classes and Needs.LOGITS not in parts
        also = [MomentsOf()] if self._needs_classifier else []
        self._summariser = summariser_for(self._detectors, parts | extra, also)
        self._read = detector.needs_of(parts) | Needs.LOGITS | Needs.LAYERS
        if self._needs_classifier:
            self._read |= Needs.EMBEDDING
        self._held_hashes = np.unique(holdout.hashes)
        self._also_in_training = np.zeros(len(self._held_hashes), dtype=bool)

    def update(self, features: Features, labels: Array | None, hashes: Array) -> None:
        features = features.with_labels(None)
        if features.widths != self._holdout.features.widths:
            raise OodscopeError(
                f"The training features have the widths {features.widths}, but the holdout's have another "
                f"shape: {self._holdout.features.widths}. Take both from one model, in the same way."
            )
        if labels is not None:
            self.classes = self.classes.extended(labels) if self._open_classes else self.classes
            features = features.with_labels(self.classes.encode(labels, "training data"))
        self._summariser.update(features)
        self.rows += len(features)
        self.used.add_training(hashes)
        places = np.searchsorted(self._held_hashes, hashes).clip(max=len(self._held_hashes) - 1)
        self._also_in_training[places[self._held_hashes[places] == hashes]] = True

    def finish(self, promise: Promise) -> tuple[Scorer, Holdout]:
        """The fitted detectors, and the holdout rows that had no part in them."""
        self.used.set_aside = self._held_hashes[self._also_in_training]
        require_mostly_unseen(int(np.isin(self._holdout.hashes, self.used.set_aside).sum()), len(self._holdout))
        holdout = self.used.fresh(self._holdout, promise)
        summary = self._summariser.finish()
        for detector in self._detectors:
            detector.learn(summary)
        stand_in = None
        if self._needs_classifier and summary.example.labels is not None:
            stand_in = gaussian_classifier(summary.gaussians[MomentsOf()], len(self.classes.names))
        elif summary.example.logits is None:
            self.classes = Classes((), numbers_are_names=True)
        scorer = Scorer(self._detector, self._style, summary.example.only(self._read).widths, stand_in)
        return scorer, self._tune(holdout, promise)

    def _tune(self, holdout: Holdout, promise: Promise) -> Holdout:
        """Give the detector the rows that the thresholds can spare, and return the rest."""
        spare = min(int(TUNING_SHARE * len(holdout)), MOST_TUNING_ROWS)
        if type(self._detector).tune is Detector.tune or spare < FEWEST_TUNING_ROWS:
            return holdout
        # Chosen by hash: at random, whatever the order of the rows, and with duplicates together.
        tuning = holdout.hashes < np.partition(holdout.hashes, spare)[spare]
        rest = holdout.where(~tuning)
        if tuning.sum() < FEWEST_TUNING_ROWS or _fewest_rows(rest, promise) < promise.rows_needed:
            return holdout
        self._detector.tune(holdout.features[tuning])
        self.used.set_aside = np.union1d(self.used.set_aside, holdout.hashes[tuning])
        return rest


def _fewest_rows(holdout: Holdout, promise: Promise) -> int:
    """How many rows the least supported threshold would have."""
    logits = holdout.features.logits
    if promise.per_class and logits is not None:
        return int(logits.argmax(dim=1).unique(return_counts=True)[1].min())
    if promise.per_class and holdout.labels is not None:
        return int(np.unique(holdout.labels, return_counts=True)[1].min())
    return len(holdout)
