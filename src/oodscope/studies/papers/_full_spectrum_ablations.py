"""What each part of SEM contributes on DIGITS, and pictures of the two feature spaces."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oodscope.arrays import as_array, channel_statistics
from oodscope.detectors import Detector, detector
from oodscope.detectors.sem import FORMULAS
from oodscope.models.saved import TrainedModel
from oodscope.recipes import recipe
from oodscope.report.plots import Chart, Plotter
from oodscope.stats.density import Density
from oodscope.studies.benchmarks.problem import KNOWN, Problem
from oodscope.studies.benchmarks.scoring import Bench, Run, Scores
from oodscope.studies.lab import Lab
from oodscope.studies.papers._mapping import tsne

RELEASED, TUNED = "released sem", "released sem, fine-tuned"
METHOD = "flattened top"
SPACES = (METHOD, "top statistics", "flattened low", "low statistics")
SECOND_TERMS = ("none", *SPACES)
LOSSES: dict[str, dict[str, Any]] = {
    "classification only": {"tighten": 0, "repel": 0},
    "with the term on ordinary inputs": {"repel": 0},
    "with the term on mixtures": {"tighten": 0},
    "both": {},
}
TOP_COUNTS, STYLE_COUNTS = (1, 3, 5, 10, 20), (1, 3, 10)
FITTING_ROWS, PICTURED_ROWS = 10_000, 150


def sem(problem: Problem, **options: Any) -> Detector:
    """By default with the released formula, which the paper's figures come from."""
    return detector("sem", **{"layer": problem.top_layer, "formula": "released"} | options)


def bench(lab: Lab, problem: Problem, model: TrainedModel) -> Bench:
    return Bench(lab, problem, model, [problem.top_layer] if problem.top_layer else ())


def loss_terms(lab: Lab, problem: Problem, seed: int) -> dict[str, Scores]:
    models = {name: problem.model_for(lab, [recipe("source-awareness", **off)], seed) for name, off in LOSSES.items()}
    return {name: bench(lab, problem, model).scores({name: sem(problem)})[name] for name, model in models.items()}


def component_counts(tuned: Bench) -> dict[str, Scores]:
    counts = [(top, 3) for top in TOP_COUNTS] + [(10, low) for low in STYLE_COUNTS]
    return tuned.scores(
        {f"{top} and {low}": sem(tuned.problem, components=top, style_components=low) for top, low in counts}
    )


def feature_spaces(tuned: Bench) -> dict[str, Scores]:
    """SEM with each space as its first term and each, or none, as its second."""
    formula = FORMULAS["released"]
    train = _spaces(tuned.model, tuned.problem.train[0][:FITTING_ROWS])
    tests = {name: _spaces(tuned.model, _images(data)) for name, data in tuned.tests.items()}
    first, second = {}, {}
    for space, rows in train.items():
        top, low = Density.fit(rows, 10, 50), Density.fit(rows, 3, 50)
        first[space] = {name: -top.log_kernel(each[space]) for name, each in tests.items()}
        second[space] = {name: low.log_kernel(each[space]).clamp_min(-formula.cap) for name, each in tests.items()}
    return {
        f"{one} / {other}": {
            name: as_array(first[one][name] + (0 if other == "none" else formula.weight * second[other][name]))
            for name in tests
        }
        for one in SPACES
        for other in SECOND_TERMS
    }


@torch.no_grad()
def _spaces(model: TrainedModel, images: Tensor) -> dict[str, Tensor]:
    """LeNet-5's third block has a 1×1 map, so the top statistics are those of its second."""
    assert model.preprocess is not None
    parts = []
    for batch in images.split(256):
        maps = [model.preprocess(batch.to(next(model.parameters()).device))]
        for block in ("block1", "block2", "block3"):
            maps.append(model.network.get_submodule(block)(maps[-1]))
        parts.append((maps[3], channel_statistics(maps[2]), maps[1].flatten(1), channel_statistics(maps[1])))
    return {space: torch.cat(batches).cpu() for space, batches in zip(SPACES, zip(*parts, strict=True), strict=True)}


def _images(data: Any) -> Tensor:
    images: Tensor = data[0] if isinstance(data, tuple) else data
    return images


def pictures(tuned: Bench, run: Run) -> list[Chart]:
    shown = [name for name in tuned.tests if not name.startswith("far/")] + ["far/cifar10"]
    plotter, charts = Plotter(shown), []
    features = {name: tuned.features[name][:PICTURED_ROWS] for name in shown}
    top = tuned.problem.top_layer or "embedding"
    spaces: Mapping[str, tuple[list[Tensor], str]] = {
        "Top features": ([each.levels[top] for each in features.values()], "The paper expects groups by class."),
        "Low-layer statistics": ([each.style for each in features.values()], "The paper expects groups by source."),
    }
    for title, (parts, expected) in spaces.items():
        points = tsne(torch.cat(parts))
        by_set = dict(zip(shown, np.split(points, np.cumsum([len(part) for part in parts])[:-1]), strict=True))
        charts.append(Chart(f"{title}, by t-SNE", f"DIGITS, after fine-tuning. {expected}", plotter.scatter(by_set)))
    for title, scores in (("Energy", run.scores["energy"]), ("SEM", run.scores[TUNED])):
        url = plotter.histograms({name: scores[name] for name in shown}, "Score", None)
        caption = f"DIGITS. A full-spectrum detector puts {KNOWN}, usps and svhn left of the others."
        charts.append(Chart(f"{title} scores", caption, url))
    return charts
