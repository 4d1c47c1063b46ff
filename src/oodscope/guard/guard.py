"""`Guard`: verdicts for new inputs, new thresholds, and the guard's file."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from types import EllipsisType
from typing import Any, Self

import numpy as np
import torch

from oodscope import storage
from oodscope.data.batches import Columns, Reading
from oodscope.data.classes import Classes
from oodscope.data.opening import open_data
from oodscope.detectors import Detector
from oodscope.errors import OodscopeError
from oodscope.features import Features
from oodscope.guard import adding, inspection
from oodscope.guard.additions import Additions
from oodscope.guard.attachment import Attachment
from oodscope.guard.calibration import Calibration
from oodscope.guard.cut import Cut
from oodscope.guard.description import describe
from oodscope.guard.exporting import export_onnx
from oodscope.guard.findings import Findings
from oodscope.guard.holdout import Holdout, UsedRows
from oodscope.guard.judging import Judge
from oodscope.guard.monitor import Monitor
from oodscope.guard.scorer import Scorer
from oodscope.models.borrowing import uncompiled
from oodscope.models.observing import Observation, first_batch, observe
from oodscope.models.view import View
from oodscope.report.tables import Table


@dataclass(eq=False, repr=False)
class Guard:
    """Says of each input whether it is known, shifted or novel. Made by `oodscope.fit` or `oodscope.load`."""

    scorer: Scorer
    calibration: Calibration
    class_order: Classes
    attachment: Attachment | None
    """None for a guard on stored features."""
    columns: Columns | None
    """Those that it was fitted on, if that was a table."""
    used: UsedRows
    training_rows: int
    additions: Additions | None
    """None for a guard that does not read the embedding."""
    cut: Cut | None = None
    """Set by `choose_cut`."""
    _judge: Judge | None = field(default=None, init=False)

    @property
    def all_classes(self) -> Classes:
        """The classifier's own, which are `class_order`, and then those added."""
        return self.judge.classes

    @property
    def classes(self) -> tuple[str, ...]:
        return self.all_classes.names

    @property
    def added_classes(self) -> tuple[str, ...]:
        return () if self.additions is None else self.additions.names

    @property
    def detector(self) -> Detector:
        return self.scorer.detector

    @property
    def false_alarm(self) -> float:
        return self.calibration.promise.false_alarm

    @property
    def judge(self) -> Judge:
        """Made anew only when a part has been replaced."""
        judge, parts = self._judge, (self.scorer, self.calibration, self.class_order, self.additions)
        if judge is None or parts != (judge.scorer, judge.calibration, judge.class_order, judge.additions):
            judge = self._judge = Judge(*parts)
        return judge

    @uncompiled
    def check(self, inputs: Any, *, batch_size: int | None = None) -> Findings:
        """The prediction, confidence, scores and verdict of each input. Labels in the data are ignored."""
        return Findings.concatenate([found for _, found in self._judged(inputs, batch_size, False, "data to check")])

    @uncompiled
    def stream(
        self, inputs: Any, *, batch_size: int | None = None, labels: bool = False, what: str = "data to check"
    ) -> Iterator[tuple[Observation, Findings]]:
        """`check` one batch at a time, each with its inputs and features, and if asked its labels."""
        batches = self._judged(inputs, batch_size, labels, what)
        # Each step is shielded too, as it runs in the caller's loop.
        return iter(uncompiled(partial(next, batches, None)), None)

    def recalibrate(
        self,
        holdout: Any = None,
        false_alarm: float | None = None,
        *,
        assurance: float | EllipsisType | None = ...,
        per_class: bool | None = None,
        batch_size: int | None = None,
    ) -> Self:
        """Set new thresholds, without refitting, and return this guard. What is left out stays as it is.

        The options are those of `fit`. Rows that the guard recognises as having shaped its detector are
        left out of the new holdout. Rows labelled as an added class set that class's threshold: on their own
        if there are enough, or else with those it has. A cut is dropped, as it was certified for the old thresholds.
        """
        old = self.calibration.promise
        promise = replace(
            old,
            false_alarm=old.false_alarm if false_alarm is None else false_alarm,
            assurance=old.assurance if isinstance(assurance, EllipsisType) else assurance,
            per_class=old.per_class if per_class is None else per_class,
        )
        if holdout is None:
            self.calibration, self.cut = self.calibration.promising(promise, self.class_order), None
            return self
        model = self.view()
        seen = self._observe(holdout, model, batch_size, True, "holdout", raw_only=True)
        rows = Holdout.join(Holdout.batches(seen, self.scorer.reruns_model, "holdout"))
        rows, added = adding.apart_by_class(rows, self.class_order, self.added_classes, self.used)
        additions = self.additions and adding.with_held(self.additions, added, self.scorer, self.used, promise)
        if added and not len(rows):
            self.calibration = self.calibration.promising(promise, self.class_order)
        else:
            rows, confidence = self.used.fresh(rows, promise), self.calibration.confidence
            self.calibration = Calibration.on(rows, self.scorer, model, self.class_order, promise, confidence)
        self.used.add_calibration(np.concatenate([each.hashes for each in (rows, *added.values())]))
        self.additions, self.cut = additions, None
        return self

    def add_class(self, name: object, examples: Any, holdout: Any = None, *, batch_size: int | None = None) -> Self:
        """Teach the guard a class that the classifier lacks, without training, and return this guard.

        Inputs of the class then get `name` as their `label` and are no longer novel; `prediction` stays the
        classifier's. Adding the same name again gives the class more rows. A cut is dropped.

        Args:
            name: what to call the class.
            examples: two or more of its inputs. Of data with several labels, the rows labelled `name`.
            holdout: others, to set its threshold. By default half of the examples, if that is enough for the
                false-alarm rate. Until it has enough, the promise does not cover it, as the guard's table says.
        """
        if self.additions is None:
            raise OodscopeError(
                "This guard keeps no class Gaussians to add to: its detector reads no embedding, or an earlier "
                "oodscope saved it. Fit it again, with a detector that reads the embedding."
            )
        text, model = adding.checked_name(name, self.class_order, self.additions), self.view()

        def read(data: Any, what: str) -> Holdout:
            return adding.rows_of(text, self._observe(data, model, batch_size, True, what, raw_only=True), what)

        rows = read(examples, f"class `{text}`")
        others = None if holdout is None else read(holdout, f"holdout of `{text}`")
        rows, held = adding.divided(text, rows, others, self.used, self.calibration.promise)
        self.additions = self.additions.with_class(text, *(adding.kept(part, self.scorer) for part in (rows, held)))
        self.used.set_aside = np.union1d(self.used.set_aside, rows.hashes)
        self.used.add_calibration(held.hashes)
        self.cut = None
        return self

    def choose_cut(
        self,
        data: Any,
        error_rate: float,
        *,
        assurance: float = 0.95,
        known_only: bool = True,
        batch_size: int | None = None,
    ) -> Cut:
        """Find the lowest confidence that is certified to keep errors among accepted inputs within `error_rate`.

        The cut is returned, kept as `cut` and saved with the guard; `cut.accepts(found)` applies it.

        Args:
            data: labelled ordinary rows, independent of each other, that neither the model nor the guard has seen.
            error_rate: the share of accepted inputs that may be misclassified.
            assurance: the chance, over the draw of `data`, that the rate holds.
            known_only: False lets the confidence alone decide, also for shifted and novel inputs.
        """
        batches = self._judged(data, batch_size, True, "data for the cut", raw_only=True)
        self.cut = Cut.choose(batches, self.all_classes, self.used, error_rate, assurance, known_only)
        return self.cut

    def monitor(self, false_alarm: float = 0.05) -> Monitor:
        """An alarm for a stream of findings in arrival order.

        `false_alarm` bounds the chance that it ever rings on ordinary inputs.
        """
        return Monitor(self.calibration, false_alarm, self.class_order.names)

    def describe(self) -> Table:
        """What the guard uses and what it promises. Printing the guard shows the same."""
        return describe(self)

    def __str__(self) -> str:
        return str(self.describe())

    def __repr__(self) -> str:
        return f"Guard({self.detector.name!r}, false_alarm={self.false_alarm}, {len(self.classes)} classes)"

    def save(self, path: storage.PathLike) -> None:
        """Write one safetensors file. If this fails, a file already at `path` stays whole."""
        content: storage.Json = {"classes": asdict(self.class_order), "training_rows": self.training_rows}
        content["columns"] = self.columns and asdict(self.columns)
        content["cut"] = self.cut and asdict(self.cut)
        tensors = {f"used.{name}": torch.from_numpy(hashes) for name, hashes in vars(self.used).items()}
        parts = {"scorer": self.scorer.export(), "calibration": self.calibration.export()}
        if self.attachment is not None:
            parts["model"] = self.attachment.export(), self.attachment.response
        if self.additions is not None:
            parts["additions"] = self.additions.export()
        for name, (own_content, own_tensors) in parts.items():
            content[name] = own_content
            tensors |= storage.nest(name, own_tensors)
        storage.write_tensors(path, "guard", content, tensors)

    def export_onnx(self, path: storage.PathLike, example_inputs: Any) -> None:
        """Write the model, its preprocessing and this guard as one ONNX graph that takes batches of any size.

        The outputs are `prediction`, `confidence`, `score`, `p_value`, `shift_p_value` and `verdict`, which is 0 for
        known, 1 for shifted, 2 for novel and 3 for invalid. The file is kept only if ONNX Runtime agrees with `check`.

        Args:
            path: the file to write. If this fails, one already there stays whole.
            example_inputs: anything that `check` takes. Up to 32 of them set the graph's input types and test it.
        """
        export_onnx(self, path, example_inputs)

    def view(self) -> View | None:
        """The model with its preprocessing, for attacks; None if the guard has none, or was opened without it."""
        return None if self.attachment is None else self.scorer.view(self.attachment.extractor(), self.attachment.probe)

    def _observe(
        self,
        data: Any,
        model: View | None,
        batch_size: int | None,
        labels: bool,
        what: str,
        raw_only: bool = False,
        screen: bool = True,
    ) -> Iterator[Observation]:
        extractor = None if model is None else model.extractor
        reading = Reading(batch_size, labels=labels, classes=self.classes, columns=self.columns)
        source = open_data(data, reading if self.attachment is None else self.attachment.reading(reading))
        stored = isinstance(first_batch(source, what).inputs, Features)
        if self.attachment is not None and stored and raw_only:
            raise OodscopeError(
                f"The {what} must be raw inputs, not features: this guard was fitted on a model's inputs, and could "
                "not tell which rows it has seen."
            )
        if self.attachment is not None and not stored and extractor is None:
            raise OodscopeError(
                "This guard needs its model to check raw inputs. Open it with oodscope.load(path, model), "
                "or name the model with --model."
            )
        return observe(extractor, source, f"Reading the {what}", screen=screen)

    def _judged(
        self, data: Any, batch_size: int | None, labels: bool, what: str, raw_only: bool = False
    ) -> Iterator[tuple[Observation, Findings]]:
        model = self.view()
        observed = self._observe(data, model, batch_size, labels, what, raw_only, screen=False)
        return ((seen, self.judge(seen, model)) for seen in observed)


def load(path: storage.PathLike, model: Any = None, *, preprocess: Any = None, device: str | None = None) -> Guard:
    """Open a saved guard for the model it was fitted on; any other is refused. The file runs no code.

    Args:
        path: the guard's file.
        model: as for `fit`. Leave it out if that was given None or a hub name, or to check only stored features.
        preprocess: the function that `fit` was given. `oodscope.Normalize` is saved, and needs no repeating.
        device: for a model that is opened by name; by default a GPU, if there is one.
    """
    with storage.reading_tensors(path, "guard") as (content, tensors):

        def saved(name: str) -> tuple[storage.Json, storage.Tensors]:
            return content[name], storage.unnest(name, tensors)

        classes = content["classes"]
        guard = Guard(
            Scorer.restore(*saved("scorer")),
            Calibration.restore(*saved("calibration")),
            Classes(tuple(classes["names"]), classes["numbers_are_names"], tuple(classes["aliases"])),
            Attachment.restore(*saved("model")) if "model" in content else None,
            content["columns"] and Columns(**content["columns"]),
            UsedRows(**{name: hashes.numpy() for name, hashes in storage.unnest("used", tensors).items()}),
            content["training_rows"],
            Additions.restore(*saved("additions")) if "additions" in content else None,
            Cut(**cut) if (cut := content.get("cut")) else None,
        )
        inspection.inspect(guard)
    if guard.attachment is not None:
        guard.attachment.connect(model, preprocess, device)
        inspection.inspect_with_model(guard, path)
    elif model is not None:
        raise OodscopeError(
            "This guard was fitted on stored features, with no model to compare this one with. "
            "Open it without a model, and check features."
        )
    return guard
