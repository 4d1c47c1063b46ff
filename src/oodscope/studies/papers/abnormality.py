"""The abnormality module against the softmax baseline (Hendrycks & Gimpel, arXiv:1610.02136)."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import nn

import oodscope
from oodscope.arrays import Array
from oodscope.detectors import Detector
from oodscope.metrics.ranking import evaluate_scores
from oodscope.report.page import Section
from oodscope.report.tables import Table, percent
from oodscope.studies.lab import Lab
from oodscope.studies.papers import _fields
from oodscope.studies.papers._fields import Figures, Problem, across, figures_of
from oodscope.studies.report import Claim, Report, judge, spread

Results: TypeAlias = Mapping[str, Mapping[str, Sequence[Figures]]]
"""By method and novel set, the figures under each seed."""

BASELINE, ATTACHED, JOINT = "MSP", "Module, attached", "Module, joint"
PAPER_DISTORTIONS = {"MNIST": "noise+noise+blur+turn", "spoken digits": "background"}
PAPER_LAYER = "hidden2"  # the decoder branches off before the perceptron's last hidden layer
PUBLISHED = {"MNIST": "93 → 100", "spoken digits": "80 → 98 (TIMIT)"}
SIZES: dict[str, dict[str, Any]] = {"small": {}, "paper": {"rows": 60_000, "epochs": 15}}


def run(lab: Lab) -> Report:
    problems = [_fields.mnist(lab), _fields.spoken_digits(lab), _fields.cifar(lab, 10)]
    results = {problem.name: _compare(lab, problem) for problem in problems}
    note = (
        f"{ATTACHED}: the default detector on the plainly trained, frozen classifier that MSP is read from. "
        f"{JOINT}: as in the paper, on a classifier trained together with a decoder, with the paper's distortions; "
        "for speech these are imitated on the spectrogram."
    )
    return Report(
        "The abnormality module",
        "Does a head that learned to flag distorted inputs also flag novel ones, better than the softmax does?",
        [Section("Known against novel inputs", [_table(name, found) for name, found in results.items()], note=note)],
        [_claim(name, found, method) for name, found in results.items() for method in found if method != BASELINE],
        {"results": results},
        {"seeds": {problem.name: problem.seeds for problem in problems}, "module": SIZES[lab.preset] or "defaults"},
    )


def _compare(lab: Lab, problem: Problem) -> Results:
    results: dict[str, dict[str, list[Figures]]] = {}
    for seed in problem.seeds:
        plain, size = problem.trained(seed), SIZES[lab.preset] | {"seed": seed}
        size |= {"epochs": lab.epochs} if lab.epochs else {}
        methods = {
            BASELINE: _measure(plain, oodscope.detector("msp"), problem),
            ATTACHED: _measure(plain, oodscope.detector("abnormality", **size), problem),
        }
        if distortions := PAPER_DISTORTIONS.get(problem.name):
            joint = problem.trained(seed, recipe="reconstruction", embedding_layer=PAPER_LAYER)
            module = oodscope.detector("abnormality", distortions=distortions, **size)
            methods[JOINT] = _measure(joint, module, problem, PAPER_LAYER)
        for method, by_set in methods.items():
            for name, figures in by_set.items():
                results.setdefault(method, {}).setdefault(name, []).append(figures)
    return results


def _measure(model: nn.Module, detector: Detector, problem: Problem, layer: str | None = None) -> dict[str, Figures]:
    (train, _), (holdout, _), (test, _) = problem.split
    guard = oodscope.fit(model, train, holdout, detector, embedding_layer=layer)
    known = guard.check(test).score
    return {name: figures_of(evaluate_scores(known, guard.check(each).score)) for name, each in problem.novel.items()}


def _mean_over_sets(by_set: Mapping[str, Sequence[Figures]], name: str) -> Array:
    means: Array = np.mean([across(runs, name) for runs in by_set.values()], axis=0)
    return means


def _table(problem: str, results: Results) -> Table:
    def cells(by_set: Mapping[str, Sequence[Figures]]) -> list[str]:
        aupr_in, aupr_out = (percent(_mean_over_sets(by_set, name).mean()) for name in ("aupr_in", "aupr_out"))
        return [spread(_mean_over_sets(by_set, "auroc")), f"{aupr_in} / {aupr_out}"]

    sets = list(results[BASELINE])
    rows = [
        (title, *(cell for by_set in results.values() for cell in cells({name: by_set[name] for name in names})))
        for title, names in ({name: [name] for name in sets} | ({"mean": sets} if len(sets) > 1 else {})).items()
    ]
    columns = ("Novel set", *(each for method in results for each in (f"{method}: AUROC", "AUPR In / Out")))
    return Table(problem, columns, rows, "Percent; ± is the deviation over seeds.")


def _claim(problem: str, results: Results, method: str) -> Claim:
    before, after = (_mean_over_sets(results[each], "auroc") for each in (BASELINE, method))
    margin = np.hypot(*(_mean_over_sets(results[each], "margin").max() for each in (BASELINE, method)))
    how = (
        f"trained jointly, against {PAPER_DISTORTIONS[problem]}"
        if method == JOINT
        else "attached to a plain classifier"
    )
    return Claim(
        f"The module, {how}, beats MSP: {problem}",
        f"mean AUROC {spread(before)} → {spread(after)}",
        judge(list(after - before), margin),
        PUBLISHED.get(problem, "") if method == JOINT else "",
    )
