"""`benchmark`: every recipe and seed in turn, with the results written after each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from oodscope import progress
from oodscope.data.batches import Table
from oodscope.data.image_lists import is_image_list, read_image_list
from oodscope.detectors import REGISTRY, Detector, detector
from oodscope.detectors.base import detector_from
from oodscope.errors import OodscopeError
from oodscope.features import Needs
from oodscope.recipes.base import Recipe, recipes_from
from oodscope.studies.benchmarks.built_in import BENCHMARKS, built_in
from oodscope.studies.benchmarks.own import from_file
from oodscope.studies.benchmarks.problem import Problem
from oodscope.studies.benchmarks.scoring import TRAIN, Bench, Run, needs_guard
from oodscope.studies.benchmarks.summary import summarise
from oodscope.studies.lab import Lab
from oodscope.studies.report import Report

RECIPE_JOIN = re.compile(r"\+(?=\s*[a-zA-Z])")  # not the plus of 1e+3


def benchmark(
    name: str,
    lab: Lab,
    detectors: Sequence[str] = (),
    recipes: Sequence[str] = (),
    outliers: Path | None = None,
    out: Path | None = None,
) -> Report:
    """`name` is a built-in benchmark or a file. Detectors and recipes are names with any options, and `a+b` trains
    with two recipes at once."""
    plans = {label: recipes_from(RECIPE_JOIN.split(label)) for label in recipes or ["plain"]}
    chosen = {label: detector_from(label) for label in detectors}
    if name.lower() not in BENCHMARKS and not Path(name).is_file():
        raise OodscopeError(f"There is no benchmark `{name}`. Give {', '.join(BENCHMARKS)}, or a .toml file.")
    problem = built_in(name.lower(), lab) if name.lower() in BENCHMARKS else from_file(Path(name), lab.device)
    if outliers is not None:
        given = read_image_list(outliers)[0] if is_image_list(outliers) else Table(outliers, label=False)
        problem = replace(problem, outliers=given, record={**problem.record, "outliers": str(outliers)})
    for label, plan in plans.items():
        if problem.outliers is None and any("outliers" in each.takes for each in plan):
            raise OodscopeError(f"The recipe `{label}` trains on outliers. Give some with --outliers.")
    runs: list[Run] = []
    for seed in lab.seeds():
        for label, plan in plans.items():
            runs.append(measure(lab, problem, chosen, label, plan, seed))
            report = summarise(problem, runs, len(lab.seeds()) * len(plans))
            report.settings |= lab.record()
            if out is not None:
                report.write(out)
    return report


def measure(
    lab: Lab, problem: Problem, detectors: Mapping[str, Detector], label: str, recipes: Sequence[Recipe], seed: int
) -> Run:
    """With no `detectors`: `odin`, and all that need one forward pass and that the features can serve."""
    progress.say(f"{problem.title}: {label}, seed {seed}")
    model = problem.model_for(lab, recipes, seed)
    usual = Bench(lab, problem, model, [problem.top_layer] if problem.top_layer else ())
    run = Run(label, seed, list(problem.pool), usual.accuracy())
    run.fitting_rows = {name: len(each) for name, each in usual.features.items() if name not in usual.tests}
    chosen = {name: _placed(each, problem) for name, each in (detectors or _all_that_fit(usual)).items()}
    benches = {repr(()): usual, repr([problem.top_layer]): usual}
    groups: dict[Bench, dict[str, Detector]] = {}
    for name, each in chosen.items():
        by_guard = needs_guard(each) or (each.name == "auto" and problem.holdout is not None)
        layers = () if by_guard else each.layers_wanted()
        if repr(layers) not in benches:
            benches[repr(layers)] = Bench(lab, problem, model, layers)
        groups.setdefault(benches[repr(layers)], {})[name] = each
    divided = (lab.team.divided(bench.scores, group) for bench, group in groups.items())
    scores = {name: found for each in divided for name, found in each.items()}
    run.scores = {name: scores[name] for name in chosen}
    if "auto" in chosen and problem.holdout is not None:
        run.verdicts = usual.verdicts()
    return run


def _placed(chosen: Detector, problem: Problem) -> Detector:
    """The benchmark's network may have a layer that the SEM paper takes as its top, unless the user names one."""
    if chosen.name != "sem" or chosen.options["layer"] is not None:
        return chosen
    return detector("sem", **chosen.options | {"layer": problem.top_layer})


def _all_that_fit(bench: Bench) -> dict[str, Detector]:
    available = bench.features[TRAIN].parts
    every = {name: detector(name) for name in sorted(REGISTRY)}
    gradients = bench.takes_gradients and bench.problem.holdout is not None
    return {
        name: each
        for name, each in every.items()
        if name == "auto"
        or (name == "odin" and gradients)
        or not (needs_guard(each) or each.layers_wanted() or each.needs_of(available) & ~available != Needs.NOTHING)
    }
