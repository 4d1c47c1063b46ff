"""A benchmark's runs as a report."""

from collections.abc import Iterator, Sequence

import numpy as np

from oodscope.evaluation.protocols import Protocol
from oodscope.guard.findings import VERDICTS
from oodscope.report.page import Section
from oodscope.report.tables import Table, percent
from oodscope.storage import Json
from oodscope.studies.benchmarks.problem import Problem
from oodscope.studies.benchmarks.scoring import Run
from oodscope.studies.report import Report, spread


def summarise(problem: Problem, runs: Sequence[Run], planned: int) -> Report:
    by_recipe = {name: [run for run in runs if run.recipe == name] for name in dict.fromkeys(r.recipe for r in runs)}
    sections = [Section(f"Recipe {name}", list(tables(problem.title, own))) for name, own in by_recipe.items()]
    sizes = {name: len(scores) for name, scores in next(iter(runs[0].scores.values())).items()}
    settings = {
        "seeds": list(dict.fromkeys(run.seed for run in runs)),
        "finished_runs": f"{len(runs)} of {planned}",
        "fitting_rows": runs[0].fitting_rows,
        "test_rows": sizes,
        **problem.record,
    }
    settings |= {"sem_layer": problem.top_layer} if problem.top_layer else {}
    return Report(problem.title, problem.note, sections, figures={"runs": [*map(figures, runs)]}, settings=settings)


def tables(title: str, runs: Sequence[Run]) -> Iterator[Table]:
    """Of runs that differ only in their seed."""
    title = f"{title}, {runs[0].recipe}"
    found = {name: [run.protocols(name) for run in runs] for name in runs[0].scores}
    for protocol in next(iter(found.values()))[0]:
        by_detector = {name: [each[protocol] for each in own] for name, own in found.items()}
        yield _protocol_table(f"{title}: {protocol}", by_detector)
    if runs[0].accuracy:
        row = [spread([run.accuracy[name] for run in runs]) for name in runs[0].accuracy]
        yield Table(f"{title}: accuracy", list(runs[0].accuracy), [row], text_columns=0)
    if runs[0].verdicts:
        rows = [
            (name, *(spread([run.verdicts[name][verdict] for run in runs]) for verdict in VERDICTS[:3]))
            for name in runs[0].verdicts
        ]
        yield Table(f"{title}: the default guard's verdicts", ("Set", *VERDICTS[:3]), rows, "In percent.")


def figures(run: Run) -> Json:
    found: Json = {"recipe": run.recipe, "seed": run.seed, "accuracy": run.accuracy, "verdicts": run.verdicts}
    for name in run.scores:
        for protocol, ranked in run.protocols(name).items():
            sets = {
                novel: each.figures | {"auroc_interval": each.auroc_interval, "n_id": each.n_id, "n_ood": each.n_ood}
                for novel, each in ranked.sets.items()
            }
            found.setdefault(protocol, {})[name] = {"sets": sets, "means": ranked.means}
        alone = {each: run.protocol(name, [each]).sets for each in run.pool[1:]}
        found.setdefault("auroc_by_shifted_set", {})[name] = {
            shifted: {novel: each.auroc for novel, each in sets.items()} for shifted, sets in alone.items()
        }
    return found


def _protocol_table(title: str, by_detector: dict[str, list[Protocol]]) -> Table:
    first = next(iter(by_detector.values()))[0]
    groups = [group for group in first.means if group != "all" or any("/" not in name for name in first.sets)]
    rows = [
        (
            name,
            *(percent(float(np.mean([each[novel].auroc for each in found]))) for novel in first.sets),
            *(spread([each.means[group]["auroc"] for each in found]) for group in groups),
            *(percent(float(np.mean([each.means[g]["fpr95_id_positive"] for each in found]))) for g in groups),
        )
        for name, found in by_detector.items()
    ]
    rankings = [ranking for found in by_detector.values() for each in found for ranking in each.sets.values()]
    widest = max(each.auroc_interval.high - each.auroc_interval.low for each in rankings) / 2
    seeds = len(next(iter(by_detector.values())))
    note = (
        f"AUROC in percent against {rankings[0].n_id:,} in-distribution rows (chance 50; every set's 95% interval is "
        f"within about ±{percent(widest)}), then its mean over sets. FPR95 is ID positive (chance 95)."
    ) + (f" Means of {seeds} seeds, ± their standard deviation." if seeds > 1 else "")
    columns = (*(name.rpartition("/")[2] for name in first.sets), *groups, *(f"FPR95 {group}" for group in groups))
    return Table(title, ("Detector", *columns), rows, note)
