"""From the data of a new class to the rows that fit it and the rows that set its threshold."""

from collections.abc import Iterable

import numpy as np
import torch

from oodscope.data.classes import Classes
from oodscope.errors import OodscopeError, listing
from oodscope.guard.additions import HELD_KEPT, Additions, Rows
from oodscope.guard.conformal import Promise
from oodscope.guard.holdout import Holdout, UsedRows
from oodscope.guard.scorer import Scorer
from oodscope.models.observing import Observation


def checked_name(name: object, classes: Classes, additions: Additions) -> str:
    """The name, or the guard's spelling of it: a class may have been added before, or named but given no rows."""
    text = str(name).strip()
    if name is None or not text:
        raise OodscopeError("A new class needs a name. Give one that is not empty.")
    added, own = (int(each.find(np.array([text]))[0]) for each in (Classes(additions.names, True), classes))
    if own >= 0 and own in additions.trained_labels:
        raise OodscopeError(
            f"`{text}` already means the classifier's class `{classes.names[own]}`. Choose another name."
        )
    return additions.names[added] if added >= 0 else classes.names[own] if own >= 0 else text


def rows_of(name: str, observations: Iterable[Observation], what: str) -> Holdout:
    """The data's rows without repeats; of data with several labels, those labelled `name`."""
    rows = Holdout.join(Holdout.batches(observations, False, what))
    if rows.labels is not None and len(labels := np.unique(rows.labels)) > 1:
        own = Classes((name,), numbers_are_names=True).find(rows.labels) == 0
        if not own.any():
            raise OodscopeError(
                f"The {what} has several labels ({listing(labels)}), and none is `{name}`. Give the rows of that "
                "class alone, or no labels (--no-labels) if they all belong to it."
            )
        rows = rows.where(own)
    first = np.zeros(len(rows), dtype=bool)
    first[np.unique(rows.hashes, return_index=True)[1]] = True
    return rows.where(first)


def divided(name: str, rows: Holdout, held: Holdout | None, used: UsedRows, promise: Promise) -> tuple[Holdout, ...]:
    """The examples and the held-out rows, less any that the guard has seen. Given enough, half are held out."""
    seen = np.concatenate(list(vars(used).values()))
    examples = rows.where(~np.isin(rows.hashes, seen))
    if len(examples) < 2:
        raise OodscopeError(
            f"The class `{name}` has {len(examples)} distinct rows that the guard has not seen before, but needs "
            "at least 2 to tell how much it varies. Give more."
        )
    if held is not None:
        return examples, held.where(~np.isin(held.hashes, np.concatenate([seen, examples.hashes])))
    spare = len(examples) // 2 if len(examples) >= 2 * max(2, promise.rows_needed) else 0
    apart = examples.hashes.argsort().argsort() < min(spare, HELD_KEPT)
    return examples.where(~apart), examples.where(apart)


def kept(rows: Holdout, scorer: Scorer, most: int | None = None) -> Rows:
    """In the order of their hashes, so that the first few are a uniform sample."""
    features = scorer.complete(rows.features[rows.hashes.argsort()[:most]])
    assert features.embedding is not None
    shift_scores = scorer.shift(features) if len(features) else None
    styles = np.zeros(len(features)) if shift_scores is None else shift_scores
    return Rows(features.embedding.cpu(), torch.from_numpy(styles))


def apart_by_class(
    rows: Holdout, classes: Classes, added: tuple[str, ...], used: UsedRows
) -> tuple[Holdout, dict[str, Holdout]]:
    """A holdout's rows of the classifier's own classes, and those of each added class that did not fit it."""
    if not added:
        return rows, {}
    if rows.labels is None:
        raise OodscopeError(
            f"The holdout needs labels, as the guard has added classes ({listing(added)}): their rows would raise "
            "the other classes' threshold. Label the rows."
        )
    every = classes.with_added(added)
    names, fresh = every.labels_of(every.find(rows.labels)), ~np.isin(rows.hashes, used.set_aside)
    of_added = np.isin(names, added)
    if of_added.all() and not fresh.any():
        raise OodscopeError("The holdout's rows are the examples that the class was added from. Give other rows of it.")
    own = {name: rows.where(fresh & (names == name)) for name in added}
    return rows.where(~of_added), {name: each for name, each in own.items() if len(each)}


def with_held(
    additions: Additions, held: dict[str, Holdout], scorer: Scorer, used: UsedRows, promise: Promise
) -> Additions:
    """Rows that are enough for a threshold replace their class's; fewer join them, less any that it had."""
    for name, rows in held.items():
        few = len(rows) < promise.rows_needed
        fresh = rows.where(~np.isin(rows.hashes, used.calibration)) if few else rows
        additions = additions.with_held(name, kept(fresh, scorer, HELD_KEPT), keep_old=few)
    return additions
