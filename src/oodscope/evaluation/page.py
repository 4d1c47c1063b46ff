"""An evaluation's results as the sections of the HTML report."""

from collections.abc import Iterator

import numpy as np

from oodscope import storage
from oodscope.arrays import Array
from oodscope.evaluation import tables
from oodscope.evaluation.previews import Preview
from oodscope.evaluation.results import Results
from oodscope.evaluation.sets import CheckedSet, Example
from oodscope.metrics.calibration import equal_width_bins
from oodscope.metrics.risk import risk_curve
from oodscope.report.page import Gallery, Picture, Section, write_page
from oodscope.report.plots import Chart, Curve, Plotter, thumbnail


def write_report(results: Results, path: storage.PathLike) -> None:
    plotter = Plotter(list(results.sets))
    galleries = [Gallery(name, [_picture(s, e) for e in s.most_novel]) for name, s in results.sets.items()]
    mistakes = [*tables.mistakes(results), *tables.certainty(results)]
    sections = [
        Section(
            "Verdicts",
            [tables.verdicts(results), *tables.verdicts_per_class(results)],
            list(_histograms(results, plotter)),
        ),
        Section("Most novel inputs", galleries=galleries),
        Section("Detection", tables.protocols(results), list(_detection_curves(results, plotter))),
        Section("Confidence", mistakes, list(_confidence_curves(results, plotter))),
        Section("The guard", [results.guard]),
    ]
    filled = [section for section in sections if section.tables or section.galleries]
    write_page(path, "oodscope report", _summary(results), filled)


def _summary(results: Results) -> str:
    shares = []
    for role in ("known", "shifted", "novel"):
        if sets := results.with_role(role):
            share = np.mean([each.outcome.counts["novel"] / each.outcome.rows for each in sets])
            shares.append(f"{share:.1%} of {role} inputs" + (f" (mean of {len(sets)} sets)" if len(sets) > 1 else ""))
    return f"The guard gives the verdict novel to {', '.join(shares)}."


def picture(preview: Preview, *lines: str) -> Picture:
    url = None if preview.values is None else thumbnail(preview.values)
    return Picture(url, preview.text, preview.name, [preview.short_name, *filter(None, lines)])


def _picture(checked: CheckedSet, example: Example) -> Picture:
    found, row = checked.found, example.row
    truth = "" if checked.labels is None else f"is {checked.labels[row]}"
    called = found.label[row] and f"called {found.label[row]}"
    return picture(example.preview, f"{found.verdict[row]}, {example.score:.3g}", called, truth)


def _histograms(results: Results, plotter: Plotter) -> Iterator[Chart]:
    kinds = (("Novelty", "score", "novel"), ("Style", "shift_score", "shifted, unless novel"))
    for (title, column, verdict), threshold in zip(kinds, results.thresholds, strict=True):
        series = {name: getattr(each.found, column)[each.valid] for name, each in results.sets.items()}
        if not np.isnan(series["known"]).any():
            caption = "The axis is compressed away from the known scores."
            caption += "" if threshold is None else f" Inputs right of the dashed line are {verdict}."
            yield Chart(f"{title} score histogram", caption, plotter.histograms(series, f"{title} score", threshold))


def _detection_curves(results: Results, plotter: Plotter) -> Iterator[Chart]:
    if not results.with_role("novel"):
        return
    protocols = {"classic": results.classic}
    if results.with_role("shifted"):
        protocols["full-spectrum"] = results.full_spectrum
    for title, protocol in protocols.items():
        pool = "Known" if title == "classic" else "Known and shifted"
        flagged = {name: ranking.tally.flipped() for name, ranking in protocol.sets.items()}
        roc = {name: (tally.ood / tally.ood[-1], tally.id / tally.id[-1]) for name, tally in flagged.items()}
        url = plotter.curves(roc, f"{pool} inputs flagged (%)", "Novel inputs flagged (%)", diagonal=True)
        yield Chart(f"ROC, {title}", "The dotted line is chance.", url)
        precision = {name: (tally.id / tally.id[-1], tally.precision()) for name, tally in flagged.items()}
        url = plotter.curves(precision, "Novel inputs flagged (%)", "Flagged inputs that are novel (%)")
        yield Chart(f"Precision-recall, {title}", "Novel inputs are the positives.", url)


def _confidence_curves(results: Results, plotter: Plotter) -> Iterator[Chart]:
    if not results.mistakes:
        return
    risks = {name: _by_coverage(risk_curve(m.confidence, ~m.correct)) for name, m in results.mistakes.items()}
    caption = "Inputs are accepted in order of confidence."
    if results.open_risk is not None:
        risks["all sets, by novelty"] = _by_coverage(results.open_risk)
        caption += " Over all sets the order is by novelty, and every novel input is an error."
    yield Chart("Risk-coverage", caption, plotter.curves(risks, "Inputs accepted (%)", "Errors among them (%)"))
    bins = {name: equal_width_bins(m.confidence, m.correct) for name, m in results.mistakes.items()}
    reliability = {name: (found.confidence, found.accuracy) for name, found in bins.items()}
    url = plotter.curves(reliability, "Confidence (%)", "Accuracy (%)", diagonal=True, dots=True)
    yield Chart("Reliability", "Fifteen bins; those with few inputs are noisy. Below the line is overconfident.", url)


def _by_coverage(risk: Array) -> Curve:
    return np.arange(1, len(risk) + 1) / len(risk), risk
