"""The one pass over the training data, which also keeps its rows apart from those that set thresholds."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import torch

from oodscope import detectors
from oodscope.arrays import full_precision
from oodscope.data.classes import Classes
from oodscope.detectors import Detector, ModelDetector
from oodscope.detectors.base import summariser_for
from oodscope.errors import OodscopeError
from oodscope.features import Features, Head, Needs
from oodscope.guard.additions import Additions
from oodscope.guard.conformal import Promise
from oodscope.guard.holdout import Holdout, Sampler, UsedRows, require_mostly_unseen, require_no_near_copies
from oodscope.guard.scorer import Scorer, scaled, scaling_of, with_head
from oodscope.models.view import View
from oodscope.processes import Team
from oodscope.stats.classifiers import fit_head
from oodscope.stats.summary import MomentsOf, Request, SampleOf, Summariser, Summary

HEAD_SAMPLE = SampleOf(50_000, Needs.EMBEDDING)
WIDEST_GAUSSIANS = 4096  # beyond this, a covariance kept only for adding classes would outweigh the guard


class Learner:
    def __init__(
        self, detector: Detector, holdout: Holdout, classes: Classes, *, stored: bool, fixed_classes: bool, scale: bool
    ) -> None:
        """`stored` says that there is no model. With no logits and no `fixed_classes`, a new label is a new class.
        `scale` standardises the embedding, whose columns are then a table's, each in its own unit."""
        self.classes, self.used, self.rows = classes, UsedRows(), 0
        self._detector, self._holdout, self._stored, self._scale = detector, holdout, stored, scale
        self._parts = holdout.features.parts
        self._style = detectors.detector("style") if Needs.LAYERS in self._parts else None
        self._detectors = [detector] if self._style is None else [detector, self._style]
        self._open_classes = not fixed_classes and Needs.LOGITS not in self._parts
        self._held_hashes = np.unique(holdout.hashes)
        self._also_in_training = np.zeros(len(self._held_hashes), dtype=bool)
        self._summariser: Summariser
        self._scaling: torch.Tensor | None = None
        self.additions: Additions | None = None
        wanted = detector.inputs_wanted(holdout.inputs[0][0]) if isinstance(detector, ModelDetector) else 0
        self._sampler = Sampler(wanted) if wanted else None

    def learn(self, batches: Iterable[Holdout], team: Team) -> None:
        """Go through this process's rows. The team's leader then has what all have learnt, and alone may finish."""
        remaining = filter(len, batches)
        first = list(islice(remaining, 1))
        starts = team.gather([(rows.labels is not None, self._scaling_from(rows.features)) for rows in first])
        labelled, self._scaling = next(chain(*starts), (False, None))
        if any(other != labelled for other, _ in chain(*starts)):
            raise OodscopeError("Only some shards of the training data have labels. Label all of them, or none.")
        self._start(labelled)
        for rows in chain(first, remaining):
            self._update(rows)
        state = self.classes, self._summariser, self._sampler, self.rows, self.used.training, self._also_in_training
        for classes, summariser, sampler, count, hashes, also_in_training in team.of_others(state):
            if classes != self.classes:  # each shard adds the classes that it meets
                self.classes = self.classes.extended(np.array(classes.names))
                summariser.relabel(torch.from_numpy(self.classes.find(np.array(classes.names))))
            self._summariser.merge(summariser)
            if self._sampler is not None and sampler is not None and count:
                self._sampler.update(sampler.finish())
            self.rows += count
            self.used.add_training(hashes)
            self._also_in_training |= also_in_training

    def _scaling_from(self, first: Features) -> torch.Tensor | None:
        return scaling_of(first.embedding) if self._scale and first.embedding is not None else None

    def _start(self, labelled: bool) -> None:
        self._fits_head = labelled and self._parts & (Needs.EMBEDDING | Needs.LOGITS) == Needs.EMBEDDING
        also: list[Request] = [SampleOf()] if self._stored else []
        if self._fits_head:
            self._parts |= Needs.LOGITS | Needs.HEAD
            also += [MomentsOf(), HEAD_SAMPLE]
        narrow = self._holdout.features.main.shape[1] <= WIDEST_GAUSSIANS
        if narrow and Needs.EMBEDDING in self._detector.needs_of(self._parts):
            also.append(MomentsOf())
        gradients = Needs.NOTHING if self._stored else Needs.GRADIENTS
        self._summariser = summariser_for(self._detectors, self._parts | gradients, also)

    def _update(self, rows: Holdout) -> None:
        features, labels, hashes = rows.features, rows.labels, rows.hashes
        if features.widths != self._holdout.features.widths:
            raise OodscopeError(
                f"The training features have the widths {features.widths}, but the holdout's have another "
                f"shape: {self._holdout.features.widths}. Take both from one model, in the same way."
            )
        if labels is not None:
            self.classes = self.classes.extended(labels) if self._open_classes else self.classes
            features = features.with_labels(self.classes.encode(labels, "training data"))
        self._summariser.update(scaled(features, self._scaling), torch.from_numpy(hashes))
        if self._sampler is not None:
            self._sampler.update(rows)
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
        if self._stored:
            require_no_near_copies(scaled(holdout.features, self._scaling), summary.samples[SampleOf()], self.rows)
        head = summary.example.head if self._stored and summary.example.embedding is not None else None
        if self._fits_head:
            with full_precision():
                head = fit_head(summary.gaussians[MomentsOf()], summary.samples[HEAD_SAMPLE], len(self.classes.names))
            summary = _with_logits(summary, head)
        elif summary.example.logits is None:
            self.classes = Classes((), numbers_are_names=True)
        if MomentsOf() in summary.gaussians:
            self.additions = Additions(summary.gaussians[MomentsOf()].cpu())
        for detector in self._detectors:
            detector.learn(summary)
        read = self._detector.needs_of(self._parts) | Needs.LOGITS | Needs.LAYERS
        if Needs.EMBEDDING not in read and not self._fits_head:
            head = None
        widths = summary.example.only(read if head is None else read | Needs.EMBEDDING).widths
        return Scorer(self._detector, self._style, widths, head, self._fits_head, self._scaling), holdout

    def fit_inputs(self, model: View | None) -> None:
        """Give the detector the sample of raw inputs that it asked for."""
        if self._sampler is None or model is None or not isinstance(self._detector, ModelDetector):
            return
        sample = self._sampler.finish()
        if len({batch.shape[1:] for batch in sample.inputs}) > 1:
            raise OodscopeError(f"`{self._detector.name}` needs inputs of one shape. Resize, crop or pad them.")
        self._detector.fit_inputs(torch.cat(sample.inputs), model)


def _with_logits(summary: Summary, head: Head) -> Summary:
    samples = {
        request: with_head(sample, head) if Needs.LOGITS in request.parts else sample
        for request, sample in summary.samples.items()
    }
    means = {
        request: request.of(with_head(summary.samples[HEAD_SAMPLE], head)) if request.reads_logits else streamed
        for request, streamed in summary.means.items()
    }
    return replace(summary, example=with_head(summary.example, head), samples=samples, means=means)
