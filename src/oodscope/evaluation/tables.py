"""An evaluation's results as tables."""

import numpy as np

from oodscope.evaluation.protocols import Protocol
from oodscope.evaluation.results import Results
from oodscope.evaluation.sets import Outcome
from oodscope.guard.findings import VERDICTS
from oodscope.metrics.intervals import wilson
from oodscope.report.tables import Table, percent, with_interval

OUTCOME_COLUMNS = ("Rows", *VERDICTS, "Accuracy", "if known", "if shifted", "if novel")
RANKING_COLUMNS = {
    "auroc": "AUROC",
    "aupr_in": "AUPR-In",
    "aupr_out": "AUPR-Out",
    "fpr95_id_positive": "FPR95 (ID positive)",
    "fpr95_ood_positive": "FPR95 (OOD positive)",
    "detection_accuracy": "Detection accuracy",
}
MISTAKE_COLUMNS = {
    "auroc": "AUROC",
    "aupr_succ": "AUPR-Succ",
    "aupr_err": "AUPR-Err",
    "aurc": "AURC",
    "e_aurc": "E-AURC",
    "ece": "ECE",
    "rms_calibration_error": "RMS calibration",
}


def verdicts(results: Results) -> Table:
    rows = [(name, each.role, *_outcome_cells(each.outcome, interval=True)) for name, each in results.sets.items()]
    note = "Percent given each verdict, with a 95% interval for novel; then accuracy, overall and by verdict."
    return Table("Verdicts per set", ("Set", "Role", *OUTCOME_COLUMNS), rows, note, text_columns=2)


def verdicts_per_class(results: Results) -> list[Table]:
    rows = [
        (name, label, *_outcome_cells(outcome, interval=False))
        for name, each in results.sets.items()
        for label, outcome in each.by_class.items()
    ]
    note = "By true class. A novel set's classes are its own."
    return [Table("Verdicts per class", ("Set", "Class", *OUTCOME_COLUMNS), rows, note, text_columns=2)] if rows else []


def _outcome_cells(outcome: Outcome, interval: bool) -> list[str]:
    bounds = {"novel": wilson(outcome.counts["novel"], outcome.rows)} if interval else {}
    shares = (with_interval(outcome.counts[verdict] / outcome.rows, bounds.get(verdict)) for verdict in VERDICTS)
    return [f"{outcome.rows:,}", *shares, *(percent(outcome.accuracy[under]) for under in ("all", *VERDICTS[:3]))]


def protocols(results: Results) -> list[Table]:
    if not results.with_role("novel"):
        return []
    tables = [_protocol("Classic: the known set against each novel set", results.classic, results)]
    if results.with_role("shifted"):
        title = "Full-spectrum: known and shifted sets, pooled, against each novel set"
        by_set = results.by_shifted_set
        rows = [
            (name, *(with_interval(each[name].auroc, each[name].auroc_interval) for each in by_set.values()))
            for name in results.classic.sets
        ]
        note = "Below 50, the shifted set looks more novel than the novel one."
        breakdown = Table("AUROC of each shifted set alone against each novel set", ("Novel set", *by_set), rows, note)
        tables += [_protocol(title, results.full_spectrum, results), breakdown]
    return tables


def _protocol(title: str, protocol: Protocol, results: Results) -> Table:
    rows = [
        (
            name,
            f"{ranking.n_id:,} / {ranking.n_ood:,}",
            *(with_interval(getattr(ranking, metric), ranking.intervals[metric]) for metric in RANKING_COLUMNS),
            f"{percent(ranking.chance['aupr_in'])} / {percent(ranking.chance['aupr_out'])}",
        )
        for name, ranking in protocol.sets.items()
    ]
    if len(rows) > 1:
        for group, means in protocol.means.items():
            rows.append((f"mean of {group}", "", *(percent(means[metric]) for metric in RANKING_COLUMNS), ""))
    estimator = "the trapezoid area" if results.trapezoid else "average precision"
    note = (
        f"Percent, with 95% intervals. AUPR is {estimator}. Chance is 50 for AUROC and detection accuracy, and 95 "
        "for FPR95. ID positive: novel inputs let through when 95% of the rest are; OOD positive: the rest "
        "rejected when 95% of novel inputs are."
    ) + (" Misclassified inputs are left out." if results.correct_only else "")
    return Table(title, ("Novel set", "Rows in / out", *RANKING_COLUMNS.values(), "Chance AUPR In / Out"), rows, note)


def mistakes(results: Results) -> list[Table]:
    rows = [
        (
            name,
            f"{found.n - found.n_errors:,} / {found.n_errors:,}",
            *(with_interval(getattr(found, metric), found.intervals.get(metric)) for metric in MISTAKE_COLUMNS),
            f"{percent(found.chance['aupr_succ'])} / {percent(found.chance['aupr_err'])}",
        )
        for name, found in results.mistakes.items()
    ]
    note = "Percent, with 95% intervals. Chance is 50 for AUROC, and the error rate for AURC."
    if results.open_risk is not None:
        note += (
            " Over all sets, ranked by the novelty score with every novel input an error, "
            f"AURC is {percent(results.open_risk.mean())} (chance {percent(results.open_risk[-1])})."
        )
    columns = ("Set", "Right / wrong", *MISTAKE_COLUMNS.values(), "Chance AUPR Succ / Err")
    return [Table("Succ/Err: does confidence tell right answers from wrong?", columns, rows, note)] if rows else []


def certainty(results: Results) -> list[Table]:
    """The softmax ranks well while being far too high as a probability; this shows by how much."""
    rows = []
    for name, each in results.sets.items():
        wrong = each.valid if each.correct is None else each.valid & ~each.correct
        if (each.role == "novel" or each.correct is not None) and wrong.any():
            softmax, confidence = each.found.softmax[wrong].mean(), each.found.confidence[wrong].mean()
            if not np.isnan(softmax):
                rows.append((name, f"{wrong.sum():,}", percent(softmax), percent(confidence)))
    columns = ("Set", "Wrong answers", "Mean softmax", "Mean confidence")
    note = "Every answer on a novel set is wrong. Confidence is calibrated for known inputs only."
    return [Table("How sure the wrong answers are", columns, rows, note)] if rows else []
