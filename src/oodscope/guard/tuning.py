"""Tuning a detector on holdout rows that are set aside, against the user's outliers or attacked copies."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from oodscope import options, progress
from oodscope.data.batches import Reading, Source, Table
from oodscope.data.classes import Classes
from oodscope.data.opening import open_data
from oodscope.detectors import REGISTRY, Detector, ModelDetector
from oodscope.errors import OodscopeError, listing
from oodscope.features import Features
from oodscope.guard.conformal import Promise
from oodscope.guard.holdout import Holdout, Sampler, UsedRows
from oodscope.guard.scorer import Scorer
from oodscope.models.observing import first_batch, observe
from oodscope.models.view import View
from oodscope.perturb.attacks import ATTACKS, Attack, named_attack, require_gradients


@dataclass(frozen=True)
class Budget:
    """How much of the holdout may be set aside."""

    share: float
    fewest: int
    most: int


SCALING, AGAINST_NEGATIVES = Budget(0.2, 40, 500), Budget(0.5, 20, 1000)
FEWEST_OUTLIERS = 10


@dataclass(frozen=True)
class Tuning:
    detector: Detector
    negatives: Source | Attack | None
    against: str = ""
    """The negatives, in words."""

    @classmethod
    def plan(cls, detector: Detector, outliers: Any, reading: Reading) -> Self:
        """Opens the outliers, so that a mistake in them shows before the long pass."""
        if outliers is None:
            return cls._attacking(detector, "fgsm") if detector.negatives == "required" else cls(detector, None)
        if detector.negatives == "unused":
            tuned = ", ".join(sorted(name for name, kind in REGISTRY.items() if kind.negatives != "unused"))
            raise OodscopeError(f"`{detector.name}` has no use for outliers. Leave them out, or choose from: {tuned}.")
        table = outliers if isinstance(outliers, Table) else Table(outliers)
        if isinstance(table.data, str | os.PathLike) and not os.path.exists(
            os.path.expanduser(text := str(table.data))
        ):
            if text.partition(",")[0].lower() in ATTACKS:
                return cls._attacking(detector, text)
            if text != "-":
                raise OodscopeError(
                    f"The outliers `{text}` are neither a file or folder nor one of {listing(ATTACKS)}."
                )
        source = open_data(replace(table, label=False), reading)
        first_batch(source, "set of outliers")
        return cls(detector, source, "the outliers given")

    @classmethod
    def _attacking(cls, detector: Detector, text: str) -> Self:
        name, settings = options.parse(text)
        return cls(detector, named_attack(name, **settings), f"their `{text}` copies")

    @property
    def needs_inputs(self) -> bool:
        """Whether the holdout's raw inputs must be kept."""
        return isinstance(self.detector, ModelDetector) or callable(self.negatives)

    def check(self, holdout: Holdout, promise: Promise) -> None:
        """Refuse what would fail only after the training data has been read."""
        if self.needs_inputs and not holdout.inputs:
            cause = (
                "runs the model again on changed inputs. Choose another detector"
                if isinstance(self.detector, ModelDetector)
                else "is tuned on attacked copies unless it has outliers. Give outliers= (--outliers)"
            )
            raise OodscopeError(f"Input gradients need a model that takes tensors, and `{self.detector.name}` {cause}.")
        if self.negatives is not None and len(holdout) < 2 * max(AGAINST_NEGATIVES.fewest, promise.rows_needed):
            raise self._too_small(promise)

    def run(
        self, scorer: Scorer, holdout: Holdout, model: View | None, used: UsedRows, promise: Promise, classes: Classes
    ) -> Holdout:
        """Give the detector the rows that the thresholds can spare, and return the rest."""
        if self.negatives is None and not self.detector.tunes_without_negatives:
            return holdout
        budget = SCALING if self.negatives is None else AGAINST_NEGATIVES
        spare = min(int(budget.share * len(holdout)), budget.most)
        # Chosen by hash: at random, whatever the order of the rows, and with duplicates together.
        tuning = holdout.hashes < np.partition(holdout.hashes, spare)[spare]
        rest = holdout.where(~tuning)
        short = _short_classes(rest, scorer, promise, classes)
        if tuning.sum() < budget.fewest or len(rest) < promise.rows_needed or short:
            if self.negatives is None:
                return holdout
            raise self._too_small(promise, f" These classes have fewer: {listing(short)}." if short else "")
        ordinary = holdout.where(tuning)
        features, inputs = self._negatives(ordinary, holdout, scorer, model)
        if isinstance(self.detector, ModelDetector):
            assert model is not None
            batches = ([batch.to(model.device) for batch in part] for part in (ordinary.inputs, inputs))
            self.detector.tune_inputs(next(batches), next(batches), model)
        else:
            self.detector.tune(scorer.complete(ordinary.features), features and scorer.complete(features))
        scorer.tuning = self.against and f"{len(ordinary):,} holdout rows, against {self.against}"
        used.set_aside = np.union1d(used.set_aside, ordinary.hashes)
        return rest

    def _negatives(
        self, ordinary: Holdout, holdout: Holdout, scorer: Scorer, model: View | None
    ) -> tuple[Features | None, list[Tensor]]:
        if self.negatives is None:
            return None, []
        if isinstance(self.negatives, Source):
            outliers = self._sampled(self.negatives, holdout, model)
            return outliers.features, outliers.inputs
        assert model is not None
        if (logits := scorer.complete(ordinary.features).logits) is None:
            raise OodscopeError("An attack needs a classifier. Give labels, or outliers= (--outliers).")
        require_gradients(model, ordinary.inputs[0])
        answers = iter(logits.argmax(dim=1).split([len(batch) for batch in ordinary.inputs]))
        batches = progress.track(ordinary.inputs, "Attacking", len(ordinary))
        copies = [self.negatives(model, batch.to(model.device), next(answers)) for batch in batches]
        return Features.concatenate([model.features(batch) for batch in copies]), copies

    def _sampled(self, source: Source, holdout: Holdout, model: View | None) -> Holdout:
        sampler, reruns = Sampler(AGAINST_NEGATIVES.most), isinstance(self.detector, ModelDetector)
        seen = observe(None if model is None else model.extractor, source, "Reading the outliers", raw_only=reruns)
        for batch in Holdout.batches(seen, reruns, "outliers"):
            sampler.update(batch)
        outliers = sampler.finish()
        outliers = outliers.where(~np.isin(outliers.hashes, holdout.hashes))
        if len(outliers) < FEWEST_OUTLIERS:
            raise OodscopeError(
                f"There are {len(outliers)} outliers that are not also in the holdout, but tuning needs at least "
                f"{FEWEST_OUTLIERS}. Give more."
            )
        return outliers

    def _too_small(self, promise: Promise, detail: str = "") -> OodscopeError:
        return OodscopeError(
            f"The holdout is too small: `{self.detector.name}` is tuned on half of it, which needs "
            f"{AGAINST_NEGATIVES.fewest} rows, and the other half needs {promise.rows_needed} for each threshold."
            f"{detail} Give more rows, or choose a detector that is not tuned."
        )


def _short_classes(holdout: Holdout, scorer: Scorer, promise: Promise, classes: Classes) -> list[str]:
    """Those that are predicted too seldom for a threshold of their own, where each needs one."""
    logits = scorer.complete(holdout.features).logits if promise.per_class else None
    counts = [] if logits is None else logits.argmax(dim=1).bincount().tolist()
    return [f"{classes.names[index]} ({rows})" for index, rows in enumerate(counts) if 0 < rows < promise.rows_needed]
