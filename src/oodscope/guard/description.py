"""The table that says what a fitted guard uses and what it promises."""

from typing import TYPE_CHECKING

import numpy as np

from oodscope.data.batches import Columns
from oodscope.data.classes import Classes
from oodscope.detectors import Detector
from oodscope.detectors.auto import Auto
from oodscope.errors import listing
from oodscope.guard.additions import Additions
from oodscope.guard.attachment import Attachment
from oodscope.guard.calibration import Calibration
from oodscope.guard.conformal import Promise
from oodscope.guard.scorer import Scorer
from oodscope.report.tables import Table

if TYPE_CHECKING:
    from oodscope.guard.guard import Guard


def describe(guard: "Guard") -> Table:
    scorer, calibration, classes, attachment = guard.scorer, guard.calibration, guard.class_order, guard.attachment
    columns, cut, additions = guard.columns, guard.cut, guard.additions
    anatomy = None if attachment is None else attachment.anatomy
    rows = {
        "Model": _model(attachment) + ("; a linear classifier was fitted on it" if scorer.own_head else ""),
        "Columns": "" if columns is None else _columns(columns),
        "Classes": f"{len(classes.names)}: {listing(classes.names)}" if classes.names else "none",
        "Added": "" if additions is None else _added(additions, calibration.promise),
        "Novelty": _detector(scorer.detector),
        "Tuned on": scorer.tuning,
        "Layers": listing(tap.name for tap in anatomy.layers) if anatomy else "",
        "Embedding": _signal(scorer, "embedding", anatomy and (anatomy.embedding or "the encoder's output"))
        or "not used",
        "Style": _signal(scorer, "layers", anatomy and anatomy.style)
        or "no style signal, so no input is ever called shifted",
        "Rows": f"{guard.training_rows:,} fitted the detector; {len(calibration.scores):,} others set the thresholds",
        "Promise": _promise(calibration),
        "Holdout": _holdout(calibration, classes),
        "Confidence": _confidence(calibration, classes),
        "Cut": "" if cut is None else f"accepts {cut.rule} ({cut.coverage:.1%} of ordinary ones); {cut.promise}",
        "File holds": _held(scorer, additions, is_table=attachment is None and columns is not None),
    }
    return Table("Guard", (), [(name, text) for name, text in rows.items() if text], text_columns=2)


def _model(attachment: Attachment | None) -> str:
    if attachment is None:
        return "none, the data is numbers already"
    named = f"{attachment.hub_name}, " if attachment.hub_name else ""
    shape = "×".join("any" if length is None else str(length) for length in attachment.input_shape)
    step = attachment.preprocess
    after = ", after Normalize" if isinstance(step, dict) else ", after a preprocessing function" if step else ""
    takes = "its own preprocessing" if step == "own" else f"inputs of {shape}{after}"
    return f"{named}fingerprint {attachment.weights[:12]}, with {takes}"


def _columns(columns: Columns) -> str:
    ignored = f"; ignored: {listing(columns.ignored)}" if columns.ignored else ""
    return f"input: {listing(columns.inputs)}; label: {columns.label or 'none'}{ignored}"


def _added(additions: Additions, promise: Promise) -> str:
    covered = [each.name for each in additions.classes if each.is_covered(promise)]
    short = [f"{each.name} ({len(each.held)})" for each in additions.classes if not each.is_covered(promise)]
    parts = [f"{listing(covered)}: covered by the promise for novel"] if covered else []
    if short:
        parts.append(
            f"{listing(short)}: NOT yet covered by the promise, which needs {promise.rows_needed} held-out rows of each"
        )
    return "; ".join([*parts, "their confidence is not calibrated"]) if parts else ""


def _detector(detector: Detector) -> str:
    if isinstance(detector, Auto):
        signals = ", ".join(f"{name} of {reads} ({weight})" for name, reads, weight, _ in detector.explain().rows)
        return f"auto, fusing {signals}" + ("; with an allowance for style" if len(detector.allowance) else "")
    options = ", ".join(f"{name}={_short(value)}" for name, value in detector.options.items() if value is not None)
    members = ", ".join(dict.fromkeys(_detector(member) for member in detector.members))
    return detector.name + (f" ({options})" if options else "") + (f", fusing {members}" if members else "")


def _short(value: object) -> object:
    return f"{value:.4g}" if isinstance(value, float) else value


def _signal(scorer: Scorer, part: str, place: object) -> str:
    widths = [width for name, width in scorer.widths.items() if name.startswith(part)]
    return f"{widths[0]} numbers from {place or 'the data'}" if widths else ""


def _promise(calibration: Calibration) -> str:
    from scipy.special import betaincinv  # slow to import, and not needed for checking

    promise, rows = calibration.promise, len(calibration.scores)
    scope = " within each predicted class" if promise.per_class else ""
    shifted = "" if calibration.shift_scores is None else ", and at most as many again shifted"
    text = f"at most {promise.false_alarm * 100:g}% of fresh ordinary inputs{scope} are called novel{shifted}"
    if promise.assurance is not None:
        return f"{text}, with {promise.assurance * 100:g}% confidence"
    if promise.per_class:
        return f"{text}, on average over holdouts"
    flagged = promise.ranks_flagged(rows)
    low, high = betaincinv(flagged, rows + 1 - flagged, [0.05, 0.95])
    return f"{text}, on average over holdouts; nine in ten holdouts of this size give {low:.1%} to {high:.1%}"


def _holdout(calibration: Calibration, classes: Classes) -> str:
    """The accuracy, and the class that is flagged most, which an overall rate can hide."""
    if calibration.truth is None:
        return ""
    _, _, verdicts = calibration.judge(calibration.scores, None, calibration.predictions)
    sizes = np.bincount(calibration.truth)
    flagged = np.bincount(calibration.truth, verdicts == "novel")
    worst = int(np.argmax(flagged / (sizes + 1)))
    accuracy = (calibration.truth == calibration.predictions).mean()
    return (
        f"accuracy {accuracy:.1%}; the class most often called novel is {classes.names[worst]} "
        f"({flagged[worst]:.0f} of {sizes[worst]})"
    )


def _confidence(calibration: Calibration, classes: Classes) -> str:
    if not classes.names:
        return "none: without logits or labels there are no predictions"
    if calibration.confidence is None:
        return "NOT calibrated (plain softmax), as the holdout had no labels"
    return f"calibrated on the holdout (temperature {calibration.confidence.temperature:.3g})"


def _held(scorer: Scorer, additions: Additions | None, is_table: bool) -> str:
    """`is_table` says that the features are the columns of the data itself."""
    rows = scorer.detector.rows_held()
    sample = f"a sample of {rows:,} training feature rows, " if rows else ""
    if added := sum(len(each.examples) + len(each.held) for each in (additions.classes if additions else ())):
        sample += f"{added:,} feature rows of added classes, "
    sample += f"{scorer.detector.also_holds}, " if scorer.detector.also_holds else ""
    if (is_table and (rows or added)) or (isinstance(scorer.detector, Auto) and scorer.detector.holds_inputs):
        return f"{sample}statistics, scores and row hashes; no paths or code, but ROWS OF THE DATA can be recovered"
    return f"{sample}statistics, scores and row hashes; no inputs, paths or code"
