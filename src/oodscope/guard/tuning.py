"""Tuning a detector on holdout rows that are set aside, against the user's examples or changed copies."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from oodscope import options, progress
from oodscope.arrays import Array
from oodscope.data.batches import Reading, Source, Table
from oodscope.data.classes import Classes
from oodscope.data.opening import open_data
from oodscope.detectors import REGISTRY, Detector, ModelDetector
from oodscope.detectors.auto import Auto
from oodscope.detectors.auto.lessons import FEWEST_EXAMPLES, Examples
from oodscope.errors import OodscopeError, listing
from oodscope.features import Features
from oodscope.guard.conformal import Promise
from oodscope.guard.holdout import Holdout, Sampler, UsedRows
from oodscope.guard.kinship import Groups, keys_of_near_copies
from oodscope.guard.rehearsal import CHANGES, can_be_changed, changed_copies, rows_to_keep
from oodscope.guard.scorer import Scorer
from oodscope.models.connecting import Connection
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


@dataclass(frozen=True)
class Tuning:
    detector: Detector
    negatives: Source | Attack | None
    against: str = ""
    """The negatives, in words."""
    shifted: Source | None = None
    exclude: Sequence[str] = ()
    """Changes that `auto` must not rehearse with."""
    room: int = 0
    """For how many raw inputs that `auto` can change there is memory."""
    groups: Groups | None = None

    @classmethod
    def plan(cls, detector: Detector, outliers: Any, met: Connection, shifted: Any = None, exclude: Any = ()) -> Self:
        """Opens the examples, so that a mistake in them shows before the long pass."""
        tuning, names = cls._against(detector, outliers, met.reading), _excluded(exclude)
        if (shifted is not None or names) and not isinstance(detector, Auto):
            raise OodscopeError(f"Only `auto` uses shifted examples and exclusions, not `{detector.name}`. Drop them.")
        source = None if shifted is None else _opened(shifted, met.reading, "set of shifted examples")
        room = rows_to_keep(met.probe) if isinstance(detector, Auto) else 0
        return replace(tuning, shifted=source, exclude=names, room=room)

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
        return self._takes_gradients or self.room > 0

    @property
    def inputs_wanted(self) -> int | None:
        """Of how many holdout rows, those of the smallest hashes, the raw inputs are read; None for all."""
        if self._takes_gradients:
            return None
        return min(self.room, (AGAINST_NEGATIVES if self._has_examples else REHEARSING).most)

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
        copying = self.room > 0 and can_be_changed(holdout)
        budget = AGAINST_NEGATIVES if self._has_examples else REHEARSING if copying else SCALING
        tuning, aside = self._divided(holdout, scorer, budget, copying)
        rest = holdout.where(~aside)
        short = _short_classes(rest, scorer, promise, classes)
        if tuning.sum() < budget.fewest or len(rest) < promise.rows_needed or short:
            if not self._has_examples:
                return holdout
            raise self._too_small(promise, f" These classes have fewer: {listing(short)}." if short else "")
        ordinary = holdout.where(tuning)
        negatives = self._negatives(ordinary, holdout, scorer, model)
        against = [self.against] if self.against else []
        if isinstance(self.detector, ModelDetector):
            assert model is not None
            parts = ordinary.inputs, [] if negatives is None else negatives.inputs
            batches = ([batch.to(model.device) for batch in part] for part in parts)
            self.detector.tune_inputs(next(batches), next(batches), model)
        elif isinstance(self.detector, Auto):
            shifted, outliers = list[Examples](), list[Examples]()
            if copying and model is not None:
                logits, rows_read = scorer.complete(ordinary.features).logits, training_rows + len(holdout)
                shifted, outliers = changed_copies(ordinary, logits, model, rows_read, self.exclude)
            against = ["synthetic outliers made from them"] * len(outliers) + against
            if self.shifted is not None:
                given = self._sampled(self.shifted, holdout, model, "shifted examples")
                shifted.append(Examples(_by_hash(given, scorer)))
                used.set_aside = np.union1d(used.set_aside, given.hashes)
            outliers += [] if negatives is None else [Examples(_by_hash(negatives, scorer))]
            self.detector.rehearse(_by_hash(ordinary, scorer), shifted, outliers, scorer.style)
        else:
            known = scorer.complete(ordinary.features)
            if ordinary.labels is not None and known.logits is not None:
                known = known.with_labels(classes.encode(ordinary.labels, "holdout"))
            self.detector.tune(known, None if negatives is None else scorer.complete(negatives.features))
        scorer.tuning = f"{len(ordinary):,} holdout rows, against {' and '.join(against)}" if against else ""
        scorer.tuning += "" if self.shifted is None else f"{'; ' if against else ''}the shifted examples given"
        used.set_aside = np.union1d(used.set_aside, holdout.hashes[aside])
        return rest

    def _divided(self, holdout: Holdout, scorer: Scorer, budget: Budget, copying: bool) -> tuple[Array, Array]:
        """The rows to tune on, and those that may then set no threshold.

        They are chosen by hash: at random, whatever the order of the rows, and with duplicates together. Other kin
        matter to `auto` alone, as other detectors tune too few numbers to remember a row.
        """
        spare = min(int(budget.share * len(holdout)), budget.most)
        usable = holdout.has_inputs if copying else np.ones(len(holdout), dtype=bool)
        tuning = usable & _least(holdout.hashes, spare)
        if not isinstance(self.detector, Auto):
            return tuning, tuning
        keys = None if self.groups is None else self.groups.keys_of(holdout.hashes)
        if keys is None and (copying or self.negatives is not None):
            keys = keys_of_near_copies(self.detector, scorer.complete(holdout.features), holdout.hashes, tuning)
        aside = tuning if keys is None else _least(keys, spare)
        return aside & usable, aside

    def _negatives(self, ordinary: Holdout, holdout: Holdout, scorer: Scorer, model: View | None) -> Holdout | None:
        """The user's outliers, or attacked copies under the hashes of their originals."""
        if self.negatives is None:
            return None
        if isinstance(self.negatives, Source):
            return self._sampled(self.negatives, holdout, model, "outliers")
        assert model is not None
        if (logits := scorer.complete(ordinary.features).logits) is None:
            raise OodscopeError("An attack needs a classifier. Give labels, or outliers= (--outliers).")
        require_gradients(model, ordinary.inputs[0])
        answers = iter(logits.argmax(dim=1).split([len(batch) for batch in ordinary.inputs]))
        batches = progress.track(ordinary.inputs, "Attacking", len(ordinary))
        copies = [self.negatives(model, batch.to(model.device), next(answers)) for batch in batches]
        return Holdout(Features.concatenate([*map(model.features, copies)]), None, ordinary.hashes, copies)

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
            f"{detail} Give more {'groups' if self.groups else 'rows'}, or choose a detector that is not tuned."
        )


def _excluded(names: Any) -> list[str]:
    """From a list, or from text such as `colour/turn`."""
    text = names if isinstance(names, str) else " ".join(map(str, () if names is None else names))
    return [options.choice(name, "An excluded change", CHANGES) for name in re.findall(r"[^\s,+/]+", text.lower())]


def _least(keys: Array, count: int) -> Array:
    """Which are the least, up to `count` of them, without parting equal ones."""
    least: Array = keys < np.partition(keys, count)[count]
    return least


def _by_hash(rows: Holdout, scorer: Scorer) -> Features:
    """So that the data's own order does not matter."""
    return scorer.complete(rows.features[np.argsort(rows.hashes, kind="stable")])


def _opened(examples: Any, reading: Reading, what: str) -> Source:
    source = open_data(replace(examples if isinstance(examples, Table) else Table(examples), label=False), reading)
    first_batch(source, what)
    return source


def _short_classes(holdout: Holdout, scorer: Scorer, promise: Promise, classes: Classes) -> list[str]:
    """Those that are predicted too seldom for a threshold of their own, where each needs one."""
    logits = scorer.complete(holdout.features).logits if promise.per_class else None
    counts = [] if logits is None else logits.argmax(dim=1).bincount().tolist()
    return [f"{classes.names[index]} ({rows})" for index, rows in enumerate(counts) if 0 < rows < promise.rows_needed]
