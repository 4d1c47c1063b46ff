"""One model on one benchmark: every detector's scores on every test set."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from oodscope import storage
from oodscope.arrays import Array, as_array
from oodscope.data.batches import Table
from oodscope.data.classes import Classes, choose_classes
from oodscope.data.hashing import row_hashes
from oodscope.data.opening import open_data
from oodscope.detectors import Detector, ModelDetector, detector, fit_together
from oodscope.errors import OodscopeError
from oodscope.evaluation.protocols import Protocol
from oodscope.features import Features
from oodscope.guard.attachment import Attachment
from oodscope.guard.conformal import Promise
from oodscope.guard.findings import Findings
from oodscope.guard.fitting import finished, fit
from oodscope.guard.guard import Guard
from oodscope.guard.holdout import Holdout
from oodscope.guard.learner import HEAD_SAMPLE, Learner
from oodscope.guard.scorer import scaled, scaling_of, with_head
from oodscope.guard.tuning import Tuning
from oodscope.models.layers import Layers
from oodscope.models.observing import observe
from oodscope.processes import Team
from oodscope.stats.classifiers import fit_head
from oodscope.stats.summary import MomentsOf, Summariser
from oodscope.studies.benchmarks.problem import KNOWN, Problem
from oodscope.studies.lab import Lab

Scores = dict[str, Array]
"""By test set."""

TRAIN, HOLDOUT = "training data", "holdout"


@dataclass
class Run:
    recipe: str
    seed: int
    pool: Sequence[str]
    accuracy: dict[str, float] = field(default_factory=dict)
    """On each labelled set of the pool."""
    scores: dict[str, Scores] = field(default_factory=dict)
    """By detector."""
    verdicts: dict[str, dict[str, float]] = field(default_factory=dict)
    """The default guard's shares of each set."""
    fitting_rows: dict[str, int] = field(default_factory=dict)
    """Of the training data and any holdout."""

    def protocol(self, detector: str, pool: Sequence[str] | None = None) -> Protocol:
        """Full-spectrum, unless `pool` names fewer sets."""
        scores = self.scores[detector]
        novel = {name: values for name, values in scores.items() if name not in self.pool}
        return Protocol.of([scores[name] for name in pool or self.pool], novel)

    def protocols(self, detector: str) -> dict[str, Protocol]:
        classic = {"classic": self.protocol(detector, [KNOWN])}
        return classic | ({"full-spectrum": self.protocol(detector)} if len(self.pool) > 1 else {})


def needs_guard(detector: Detector) -> bool:
    """Whether it runs the model again, to be scored or to be tuned."""
    return isinstance(detector, ModelDetector) or detector.negatives == "required"


class Bench:
    def __init__(self, lab: Lab, problem: Problem, model: Any, layers: Layers = ()) -> None:
        self.lab, self.problem, self.model, self._layers = lab, problem, model, layers
        self.tests = {**problem.pool, **problem.novel}
        self._reader = lab.reader(model, problem.train, layers=layers, **problem.extraction)

    @cached_property
    def features(self) -> dict[str, Features]:
        """Of the training data, any holdout, and each test set. Without a classifier, a linear one is fitted."""
        sets = {TRAIN: self.problem.train, HOLDOUT: self.problem.holdout, **self.tests}
        found = {
            name: self._reader(data, name if name in (TRAIN, HOLDOUT) else f"set {name}")
            for name, data in sets.items()
            if data is not None
        }
        if (
            (columns := self._reader.met.reading.columns) is not None
            and columns.holding == "numbers"
            and self.model is None
        ):
            scaling = scaling_of(found[TRAIN].main)
            found = {name: scaled(each, scaling).with_labels(each.label_values()) for name, each in found.items()}
        classes = self._class_order(found[TRAIN])
        for name in (TRAIN, HOLDOUT, *self.problem.pool):
            if name in found and (labels := found[name].label_values()) is not None and classes is not None:
                found[name] = found[name].with_labels(classes.encode(labels, name))
        if found[TRAIN].logits is not None or classes is None:
            return found
        summariser = Summariser([MomentsOf(), HEAD_SAMPLE])
        summariser.update(found[TRAIN])
        summary = summariser.finish()
        head = fit_head(summary.gaussians[MomentsOf()], summary.samples[HEAD_SAMPLE], len(classes.names))
        return {name: with_head(each, head) for name, each in found.items()}

    def _class_order(self, train: Features) -> Classes | None:
        labels, logits = train.label_values(), train.logits
        if labels is None:
            return None
        if logits is None:
            return choose_classes(None, None, train.classes, [labels], None, None)
        extractor, predictions = self._reader.met.extractor, as_array(logits.argmax(dim=1))
        own = None if extractor is None else extractor.adapter.classes
        return choose_classes(logits.shape[1], own, train.classes, [labels], labels, predictions, aliased=True)

    @property
    def takes_gradients(self) -> bool:
        probe, extractor = self._reader.met.probe, self._reader.met.extractor
        classifies = extractor is not None and not extractor.adapter.is_encoder
        return classifies and probe is not None and probe.kind == "tensor" and "float" in probe.dtype

    def accuracy(self) -> dict[str, float]:
        """Without training labels, it is not known which label is which output."""
        pool = {name: self.features[name] for name in self.problem.pool if self.features[TRAIN].labels is not None}
        if self.problem.whole_known is not None:
            whole = self._reader(self.problem.whole_known, "whole known set")
            pool[f"all {len(whole):,} known"] = whole
        return {
            name: float((each.logits.argmax(dim=1) == each.labels).double().mean())
            for name, each in pool.items()
            if each.logits is not None and each.labels is not None
        }

    @cached_property
    def findings(self) -> dict[str, Findings]:
        """The default guard's, on every test set."""
        layers = detector("auto").layers_wanted()
        if self._layers != layers and self._reader.met.extractor is not None:
            return Bench(self.lab, self.problem, self.model, layers).findings
        guard = self._default_guard()
        return {name: guard.check(self.features[name]) for name in self.tests}

    def _default_guard(self) -> Guard:
        """As `fit` makes it, but from the cached training features. The holdout is read without its labels, since
        a guard would refuse a model near chance, whose figures a benchmark should show."""
        met, train = self._reader.met, self.features[TRAIN]
        if met.extractor is None or met.probe is None or met.probe.kind == "text":
            return fit(None, train, self.features[HOLDOUT].with_labels(None))  # texts are not rehearsed on
        auto = detector("auto")
        tuning, source = Tuning.plan(auto, None, met), open_data(self._unlabelled_holdout, met.reading)
        seen = observe(met.extractor, source, "Reading the holdout")
        held = Holdout.join(Holdout.batches(seen, tuning.needs_inputs, HOLDOUT), tuning.inputs_wanted)
        names = tuple(map(str, range(train.widths.get("logits", 0))))
        learner = Learner(auto, held, Classes(names, True), stored=False, fixed_classes=True, scale=False)
        labels, train = train.label_values(), train.matching(held.features.widths, "model")
        train.head = held.features.head
        learner.learn([Holdout(train, labels, row_hashes(train.main), [])], Team())
        return finished(learner, tuning, Promise(0.05), met, Attachment.of(met.extractor, met.probe))

    @property
    def _unlabelled_holdout(self) -> Table:
        holdout = self.problem.holdout
        return replace(holdout if isinstance(holdout, Table) else Table(holdout), label=False)

    def verdicts(self) -> dict[str, dict[str, float]]:
        counts = {name: found.counts() for name, found in self.findings.items()}
        return {name: {verdict: n / sum(each.values()) for verdict, n in each.items()} for name, each in counts.items()}

    def scores(self, detectors: Mapping[str, Detector]) -> dict[str, Scores]:
        """Those that read features alone are fitted together, on the cached features."""
        held = self.features.get(HOLDOUT)
        default = {label for label, each in detectors.items() if each.name == "auto" and held is not None}
        guarded = {label for label, each in detectors.items() if needs_guard(each)}
        plain = {label: copy.deepcopy(each) for label, each in detectors.items() if label not in default | guarded}
        fit_together(list(plain.values()), self.features[TRAIN])
        for each in plain.values():
            if each.tunes_without_negatives and held is not None:
                each.tune(held)
        found = {label: {name: each.score for name, each in self.findings.items()} for label in default}
        found |= {label: self._guarded_scores(detectors[label]) for label in guarded}
        for label, each in plain.items():
            found[label] = {name: as_array(each.score(self.features[name])) for name in self.tests}
        return {label: found[label] for label in detectors}

    def _guarded_scores(self, detector: Detector) -> Scores:
        problem = self.problem
        if problem.holdout is None:
            raise OodscopeError(f"`{detector.name}` is used through a guard, which needs a holdout. Add one.")
        outliers = None if detector.negatives == "unused" else problem.outliers
        holdout = self._unlabelled_holdout
        data = [problem.train, problem.holdout, outliers, self.tests]
        code = inspect.getsource(inspect.getmodule(detector) or type(detector))
        with self.lab.cache.slot("scores", self._reader.key(data), detector, code) as path:
            if not path.exists():
                guard = fit(self.model, problem.train, holdout, detector, outliers=outliers, **problem.extraction)
                scores = {name: torch.from_numpy(guard.check(inputs).score) for name, inputs in self.tests.items()}
                storage.write_tensors(path, "scores", {}, scores)
            with storage.reading_tensors(path, "scores") as (_, saved):
                return {name: np.asarray(saved[name]) for name in self.tests}
