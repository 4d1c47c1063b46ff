"""Tuning a detector on holdout rows that are set aside, against the user's examples or changed copies."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from oodscope import options, progress
from oodscope.data.batches import Reading, Source, Table
from oodscope.data.classes import Classes
from oodscope.data.opening import open_data
from oodscope.detectors import REGISTRY, Detector, ModelDetector
from oodscope.detectors.auto import Auto
from oodscope.detectors.auto.lessons import Examples
from oodscope.errors import OodscopeError, listing
from oodscope.features import Features
from oodscope.guard.conformal import Promise
from oodscope.guard.holdout import Holdout, Sampler, UsedRows
from oodscope.guard.rehearsal import CHANGES, can_be_changed, changed_copies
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


SCALING, REHEARSING, AGAINST_NEGATIVES = Budget(0.2, 40, 500), Budget(0.2, 12, 500), Budget(0.5, 20, 1000)
FEWEST_EXAMPLES = 10


@dataclass(frozen=True)
class Tuning:
    detector: Detector
    negatives: Source | Attack | None
    against: str = ""
    """The negatives, in words."""
    shifted: Source | None = None
    exclude: Sequence[str] = ()
    """Changes that `auto` must not rehearse with."""

    @classmethod
    def plan(
        cls, detector: Detector, outliers: Any, reading: Reading, shifted: Any = None, exclude: Sequence[str] = ()
    ) -> Self:
        """Opens the examples, so that a mistake in them shows before the long pass."""
        tuning, exclude = cls._against(detector, outliers, reading), [exclude] if isinstance(exclude, str) else exclude
        if (shifted is not None or exclude) and not isinstance(detector, Auto):
            raise OodscopeError(f"Only `auto` uses shifted examples and exclusions, not `{detector.name}`. Drop them.")
        names = [options.choice(str(name).lower(), "An excluded change", CHANGES) for name in exclude]
        source = None if shifted is None else _opened(shifted, reading, "set of shifted examples")
        return replace(tuning, shifted=source, exclude=names)

    @classmethod
    def _against(cls, detector: Detector, outliers: Any, reading: Reading) -> Self:
        if outliers is None:
            return cls._attacking(detector, "fgsm") if detector.negatives == "required" else cls(detector, None)
        if detector.negatives == "unused":
            tuned = ", ".join(sorted(name for name, kind in REGISTRY.items() if kind.negatives != "unused"))
            raise OodscopeError(f"`{detector.name}` has no use for outliers. Leave them out, or choose from: {tuned}.")
        data = outliers.data if isinstance(outliers, Table) else outliers
        if isinstance(data, str | os.PathLike) and not os.path.exists(os.path.expanduser(text := str(data))):
            if text.partition(",")[0].lower() in ATTACKS:
                return cls._attacking(detector, text)
            if text != "-":
                raise OodscopeError(
                    f"The outliers `{text}` are neither a file or folder nor one of {listing(ATTACKS)}."
                )
        return cls(detector, _opened(outliers, reading, "set of outliers"), "the outliers given")

    @classmethod
    def _attacking(cls, detector: Detector, text: str) -> Self:
        name, settings = options.parse(text)
        return cls(detector, named_attack(name, **settings), f"their `{text}` copies")

    @property
    def _takes_gradients(self) -> bool:
        return isinstance(self.detector, ModelDetector) or callable(self.negatives)

    @property
    def _has_examples(self) -> bool:
        return self.negatives is not None or self.shifted is not None

    @property
    def needs_inputs(self) -> bool:
        """Whether raw inputs of the holdout must be kept."""
        return self._takes_gradients or isinstance(self.detector, Auto)

    @property
    def inputs_wanted(self) -> int | None:
        """Of how many holdout rows, those of the smallest hashes, the raw inputs are read; None for all."""
        if self._takes_gradients:
            return None
        return (AGAINST_NEGATIVES if self._has_examples else REHEARSING).most if self.needs_inputs else 0

    def check(self, holdout: Holdout, promise: Promise) -> None:
        """Refuse what would fail only after the training data has been read."""
        if self._takes_gradients and not holdout.inputs:
            cause = (
                "runs the model again on changed inputs. Choose another detector"
                if isinstance(self.detector, ModelDetector)
                else "is to be tuned on attacked copies. Give outliers= (--outliers)"
            )
            raise OodscopeError(f"Input gradients need a model that takes tensors, and `{self.detector.name}` {cause}.")
        if self._has_examples and len(holdout) < 2 * max(AGAINST_NEGATIVES.fewest, promise.rows_needed):
            raise self._too_small(promise)

    def run(
        self,
        scorer: Scorer,
        holdout: Holdout,
        model: View | None,
        used: UsedRows,
        promise: Promise,
        classes: Classes,
        training_rows: int,
    ) -> Holdout:
        """Give the detector the rows that the thresholds can spare, and return the rest."""
        if not self._has_examples and not self.detector.tunes_without_negatives:
            return holdout
        copying = isinstance(self.detector, Auto) and model is not None and can_be_changed(holdout)
        budget = AGAINST_NEGATIVES if self._has_examples else REHEARSING if copying else SCALING
        spare = min(int(budget.share * len(holdout)), budget.most)
        # Chosen by hash: at random, whatever the order of the rows, and with duplicates together.
        tuning = holdout.hashes < np.partition(holdout.hashes, spare)[spare]
        tuning = tuning & holdout.has_inputs if copying else tuning
        rest = holdout.where(~tuning)
        short = _short_classes(rest, scorer, promise, classes)
        if tuning.sum() < budget.fewest or len(rest) < promise.rows_needed or short:
            if not self._has_examples:
                return holdout
            raise self._too_small(promise, f" These classes have fewer: {listing(short)}." if short else "")
        ordinary = holdout.where(tuning)
        features, inputs = self._negatives(ordinary, holdout, scorer, model)
        features = features and scorer.complete(features)
        against = [self.against] if self.against else []
        if isinstance(self.detector, ModelDetector):
            assert model is not None
            batches = ([batch.to(model.device) for batch in part] for part in (ordinary.inputs, inputs))
            self.detector.tune_inputs(next(batches), next(batches), model)
        elif isinstance(self.detector, Auto):
            copies = training_rows + len(holdout) if copying else 0
            against = self._rehearse(self.detector, ordinary, features, holdout, scorer, model, copies) + against
        else:
            known = scorer.complete(ordinary.features)
            if ordinary.labels is not None and known.logits is not None:
                known = known.with_labels(classes.encode(ordinary.labels, "holdout"))
            self.detector.tune(known, features)
        scorer.tuning = f"{len(ordinary):,} holdout rows, against {' and '.join(against)}" if against else ""
        scorer.tuning += "" if self.shifted is None else f"{'; ' if against else ''}the shifted examples given"
        used.set_aside = np.union1d(used.set_aside, ordinary.hashes)
        return rest

    def _rehearse(
        self,
        auto: Auto,
        ordinary: Holdout,
        negatives: Features | None,
        holdout: Holdout,
        scorer: Scorer,
        model: View | None,
        copies: int,
    ) -> list[str]:
        """Returns any outliers that were made up, in words."""
        order = np.argsort(ordinary.hashes, kind="stable")  # so that the data's own order does not matter
        known = scorer.complete(ordinary.features[order])
        shifted, outliers = list[Examples](), list[Examples]()
        if copies and model is not None:
            logits = scorer.complete(ordinary.features).logits
            made = changed_copies(
                ordinary, None if logits is None else logits.argmax(dim=1), model, copies, self.exclude
            )
            shifted, outliers = ([each] if len(each) >= FEWEST_EXAMPLES else [] for each in made)
        words = ["synthetic outliers made from them"] * len(outliers)
        if self.shifted is not None:
            given = self._sampled(self.shifted, holdout, model, "shifted examples")
            shifted.append(Examples(scorer.complete(given.features)))
        auto.rehearse(known, shifted, outliers + ([] if negatives is None else [Examples(negatives)]), scorer.style)
        return words

    def _negatives(
        self, ordinary: Holdout, holdout: Holdout, scorer: Scorer, model: View | None
    ) -> tuple[Features | None, list[Tensor]]:
        if self.negatives is None:
            return None, []
        if isinstance(self.negatives, Source):
            outliers = self._sampled(self.negatives, holdout, model, "outliers")
            return outliers.features, outliers.inputs
        assert model is not None
        if (logits := scorer.complete(ordinary.features).logits) is None:
            raise OodscopeError("An attack needs a classifier. Give labels, or outliers= (--outliers).")
        require_gradients(model, ordinary.inputs[0])
        answers = iter(logits.argmax(dim=1).split([len(batch) for batch in ordinary.inputs]))
        batches = progress.track(ordinary.inputs, "Attacking", len(ordinary))
        copies = [self.negatives(model, batch.to(model.device), next(answers)) for batch in batches]
        return Features.concatenate([model.features(batch) for batch in copies]), copies

    def _sampled(self, source: Source, holdout: Holdout, model: View | None, what: str) -> Holdout:
        sampler, reruns = Sampler(AGAINST_NEGATIVES.most), isinstance(self.detector, ModelDetector)
        seen = observe(None if model is None else model.extractor, source, f"Reading the {what}", raw_only=reruns)
        for batch in Holdout.batches(seen, reruns, what):
            sampler.update(batch)
        examples = sampler.finish()
        examples = examples.where(~np.isin(examples.hashes, holdout.hashes))
        if len(examples) < FEWEST_EXAMPLES:
            raise OodscopeError(
                f"There are {len(examples)} {what} that are not also in the holdout, but tuning needs at least "
                f"{FEWEST_EXAMPLES}. Give more."
            )
        return examples

    def _too_small(self, promise: Promise, detail: str = "") -> OodscopeError:
        return OodscopeError(
            f"The holdout is too small: `{self.detector.name}` is tuned on half of it, which needs "
            f"{AGAINST_NEGATIVES.fewest} rows, and the other half needs {promise.rows_needed} for each threshold."
            f"{detail} Give more rows, or choose a detector that is not tuned."
        )


def _opened(examples: Any, reading: Reading, what: str) -> Source:
    source = open_data(replace(examples if isinstance(examples, Table) else Table(examples), label=False), reading)
    first_batch(source, what)
    return source


def _short_classes(holdout: Holdout, scorer: Scorer, promise: Promise, classes: Classes) -> list[str]:
    """Those that are predicted too seldom for a threshold of their own, where each needs one."""
    logits = scorer.complete(holdout.features).logits if promise.per_class else None
    counts = [] if logits is None else logits.argmax(dim=1).bincount().tolist()
    return [f"{classes.names[index]} ({rows})" for index, rows in enumerate(counts) if 0 < rows < promise.rows_needed]
