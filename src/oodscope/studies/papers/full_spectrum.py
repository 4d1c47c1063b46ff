"""Full-spectrum detection (Yang, Zhou & Liu, arXiv:2204.05306): its three benchmarks, ablations and pictures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from oodscope.detectors import detector
from oodscope.recipes import recipe
from oodscope.report.page import Section
from oodscope.report.tables import Table
from oodscope.studies.benchmarks import summary
from oodscope.studies.benchmarks.built_in import PAPERS_BENCHMARKS, built_in, require_data
from oodscope.studies.benchmarks.problem import Problem
from oodscope.studies.benchmarks.running import measure
from oodscope.studies.benchmarks.scoring import Run, Scores
from oodscope.studies.lab import Lab
from oodscope.studies.papers import _full_spectrum_ablations as ablations
from oodscope.studies.papers._full_spectrum_ablations import RELEASED, TUNED
from oodscope.studies.papers._full_spectrum_claims import BASELINES, PAPER_POOL, Results, auroc, claims
from oodscope.studies.report import Report, spread

SEEDS = {"digits": 3, "objects": 1, "covid": 3}
SUMMARY = (
    "MSP, ODIN, energy and last-layer Mahalanobis on plainly trained networks, against SEM after "
    "source-awareness fine-tuning. The claims are judged on the formula of the authors' released code."
)
POOL_NOTE = (
    "AUROC in percent. In the equal pool MNIST, USPS and SVHN weigh the same; in the paper's they weigh as their "
    "whole test sets do, 26%, 5% and 68%."
)


def run(lab: Lab) -> Report:
    for name in PAPERS_BENCHMARKS:
        require_data(name, lab)
    problems = {name: built_in(name, lab) for name in PAPERS_BENCHMARKS}
    runs = {name: [_both(lab, problem, seed) for seed in lab.seeds(SEEDS[name])] for name, problem in problems.items()}
    digits = problems["digits"]
    found: dict[str, list[Run]] = {}
    for each in runs["digits"]:
        for study, scores in _ablations(lab, digits, each).items():
            found.setdefault(study, []).append(replace(each, scores=scores))
    tuned = ablations.bench(lab, digits, digits.model_for(lab, [recipe("source-awareness")], runs["digits"][0].seed))
    sections = [
        Section(p.title, list(summary.tables(p.title, runs[name])), note=p.note) for name, p in problems.items()
    ]
    tables = [_pooled("DIGITS under either pool", runs["digits"]), *(_pooled(*each) for each in found.items())]
    sections.append(Section("DIGITS in detail", tables))
    sections.append(Section("Pictures", charts=ablations.pictures(tuned, runs["digits"][0])))
    figures = {
        "benchmarks": {name: [summary.figures(each) for each in own] for name, own in runs.items()},
        "ablations": {study: {row: _cells(own, row) for row in own[0].scores} for study, own in found.items()},
    }
    settings = {"seeds": {name: [each.seed for each in own] for name, own in runs.items()}}
    return Report("Full-spectrum detection", SUMMARY, sections, claims(Results(runs, found)), figures, settings)


def _both(lab: Lab, problem: Problem, seed: int) -> Run:
    """The baselines on the plain network, and SEM on both that and the fine-tuned one."""
    chosen = {name: detector(name) for name in (*BASELINES, "style", "sem")} | {RELEASED: ablations.sem(problem)}
    plain = measure(lab, problem, chosen, "plain", [], seed)
    chosen = {"sem, fine-tuned": detector("sem"), TUNED: ablations.sem(problem)}
    tuned = measure(lab, problem, chosen, "source-awareness", [recipe("source-awareness")], seed)
    accuracy = plain.accuracy | {f"{name}, fine-tuned": share for name, share in tuned.accuracy.items()}
    return replace(plain, recipe="all methods", scores=plain.scores | tuned.scores, accuracy=accuracy)


def _ablations(lab: Lab, problem: Problem, whole: Run) -> Mapping[str, dict[str, Scores]]:
    plain = ablations.bench(lab, problem, problem.model_for(lab, [], whole.seed))
    tuned = ablations.bench(lab, problem, problem.model_for(lab, [recipe("source-awareness")], whole.seed))
    variants = {
        "weight 0": ablations.sem(problem, weight=0),
        "all 120 dimensions": ablations.sem(problem, dimensions=120),
        "weight 1, capped": ablations.sem(problem, weight=1),
        "paper's formula": ablations.sem(problem, formula="paper"),
        "default formula": ablations.sem(problem, formula="capped"),
    }
    steps = plain.scores({"plain network, 84-wide embedding": ablations.sem(problem, layer=None)})
    steps |= {"plain network, 120-wide layer": whole.scores[RELEASED], "fine-tuned": whole.scores[TUNED]}
    return {
        "Layer, fine-tuning and formula": steps | tuned.scores(variants),
        "Feature spaces": ablations.feature_spaces(tuned),
        "Loss terms": {"no fine-tuning": whole.scores[RELEASED]} | ablations.loss_terms(lab, problem, whole.seed),
        "Components": ablations.component_counts(tuned),
    }


def _cells(runs: Sequence[Run], row: str) -> dict[str, list[float]]:
    return {
        f"{group}, {pool} pool": [auroc(each, row, group, weights) for each in runs]
        for pool, weights in (("equal", None), ("paper's", PAPER_POOL))
        for group in ("near", "far")
    }


def _pooled(title: str, runs: Sequence[Run]) -> Table:
    cells = {row: _cells(runs, row) for row in runs[0].scores}
    rows = [(row, *map(spread, own.values())) for row, own in cells.items()]
    first = {"Feature spaces": "First term / second term", "Components": "Top and style"}.get(title, "")
    return Table(title, (first, *next(iter(cells.values()))), rows, POOL_NOTE)
