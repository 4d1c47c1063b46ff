"""The largest softmax probability as a sign of mistakes and of novel inputs (Hendrycks & Gimpel, arXiv:1610.02136)."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
from torch import Tensor, nn

from oodscope.arrays import Array, as_array
from oodscope.detectors.softmax_baseline import log_odds_against_top
from oodscope.guard.confidence import Confidence
from oodscope.metrics.certifying import certified_cut
from oodscope.metrics.ranking import evaluate_scores
from oodscope.report.page import Section
from oodscope.report.tables import Table, percent
from oodscope.studies.lab import Lab
from oodscope.studies.papers import _fields
from oodscope.studies.papers._fields import Figures, Problem, across, figures_of
from oodscope.studies.report import Claim, Report, judge, spread

Runs: TypeAlias = Mapping[str, Sequence[Figures]]
"""For each row of a table, its figures under each seed."""

PUBLISHED_MISTAKES = {"MNIST": "97", "CIFAR-10": "93", "CIFAR-100": "87", "IMDB": "82"}
PUBLISHED_NOVELTY = {
    "MNIST": "85 (notMNIST)",
    "CIFAR-10": "95 (SUN)",
    "CIFAR-100": "91 (SUN)",
    "IMDB": "95 (customer reviews)",
}
CIFAR_CLASSES = {"small": (10,), "paper": (10, 100)}
CUT_RATES = {"MNIST": 0.005, "CIFAR-10": 0.05, "CIFAR-100": 0.1, "IMDB": 0.1, "CLINC150": 0.02, "spoken digits": 0.01}
CUT_DRAWS, CUT_ROWS, ASSURANCE = 1000, 2000, 0.95


def run(lab: Lab) -> Report:
    problems = [_fields.mnist(lab), *(_fields.cifar(lab, classes) for classes in CIFAR_CLASSES[lab.preset])]
    problems += [_fields.imdb(lab, with_padding) for with_padding in (True, False)]
    problems += [_fields.clinc(lab), _fields.spoken_digits(lab)]
    mistakes: dict[str, list[Figures]] = {}
    novelty: dict[str, list[Figures]] = {}
    cuts: dict[str, Figures] = {}
    for problem in problems:
        models = [problem.trained(seed) for seed in problem.seeds]
        for model in models:
            own, by_set = _measure(lab, model, problem)
            mistakes.setdefault(problem.name, []).append(own)
            for name, figures in by_set.items():
                novelty.setdefault(f"{problem.name} / {name}", []).append(figures)
        if problem.name in CUT_RATES:
            cuts[problem.name] = _repeated_cuts(lab, models[0], problem)
    return Report(
        "The softmax baseline",
        "Does the largest softmax probability (MSP) show which answers are wrong, and which inputs are novel?",
        [
            Section("Catching mistakes", [_mistakes_table(mistakes), _cuts_table(cuts)]),
            Section("Catching novel inputs", [_novelty_table(novelty)]),
        ],
        _claims(mistakes, novelty),
        {"mistakes": mistakes, "novelty": novelty, "cuts": cuts},
        {"seeds": {problem.name: problem.seeds for problem in problems}},
    )


def _logits(lab: Lab, model: nn.Module, inputs: Tensor) -> Tensor:
    logits = lab.features(model, inputs, layers="none").logits
    assert logits is not None
    return logits


def _measure(lab: Lab, model: nn.Module, problem: Problem) -> tuple[Figures, dict[str, Figures]]:
    def answers(inputs: Tensor) -> tuple[Array, Array, Array]:
        logits = _logits(lab, model, inputs)
        probability, prediction = logits.softmax(dim=1).max(dim=1)
        return as_array(log_odds_against_top(logits)), as_array(probability), as_array(prediction)

    score, probability, prediction = answers(problem.split.test[0])
    right = prediction == as_array(problem.split.test[1])
    own = {"test_error": 1 - right.mean()}
    if 0 < right.sum() < len(right):
        own |= figures_of(evaluate_scores(score[right], score[~right]))
        own |= {"mean_in": probability[right].mean(), "mean_out": probability[~right].mean()}
    by_set = {}
    for name, inputs in problem.novel.items():
        novel_score, novel_probability, _ = answers(inputs)
        by_set[name] = figures_of(evaluate_scores(score, novel_score))
        by_set[name] |= {"mean_in": probability.mean(), "mean_out": novel_probability.mean()}
        by_set[name]["auroc_correct_only"] = evaluate_scores(score[right], novel_score).auroc if right.any() else np.nan
    return own, by_set


def _repeated_cuts(lab: Lab, model: nn.Module, problem: Problem) -> Figures:
    """The test set stands for all future inputs, so that the true error rate under each draw's cut is known."""
    _, (held, held_labels), (inputs, labels) = problem.split
    logits, rate = _logits(lab, model, inputs), CUT_RATES[problem.name]
    confidence = as_array(Confidence.fit(_logits(lab, model, held), held_labels)(logits))
    right = as_array(logits.argmax(dim=1) == labels)
    random, outcomes = np.random.default_rng(0), []
    for _ in range(CUT_DRAWS):
        rows = random.integers(len(right), size=CUT_ROWS)
        if (cut := certified_cut(confidence[rows], right[rows], rate, ASSURANCE)) is not None:
            accepted = confidence >= cut
            outcomes.append((accepted.mean(), 1 - right[accepted].mean()))
    coverage, error = np.array(outcomes or [(np.nan, np.nan)]).T
    return {
        "test_error": 1 - right.mean(),
        "target": rate,
        "certified": len(outcomes) / CUT_DRAWS,
        "coverage": coverage.mean(),
        "error": error.mean(),
        "broken": (error > rate).sum() / CUT_DRAWS,
    }


def _cells(runs: Sequence[Figures]) -> list[str]:
    chance = across(runs, "chance_in").mean()
    return [
        spread(across(runs, "auroc")),
        f"{spread(across(runs, 'aupr_in'))} ({percent(chance)})",
        f"{spread(across(runs, 'aupr_out'))} ({percent(1 - chance)})",
        *(percent(across(runs, name).mean()) for name in ("mean_in", "mean_out")),
    ]


def _mistakes_table(mistakes: Runs) -> Table:
    columns = "Data", "AUROC", "AUPR-Succ", "AUPR-Err", "MSP if right", "MSP if wrong", "Test error"
    rows = [(name, *_cells(runs), spread(across(runs, "test_error"), 2)) for name, runs in mistakes.items()]
    return Table("Succ/Err", columns, rows, "Percent; ± is the deviation over seeds; chance levels are in brackets.")


def _novelty_table(novelty: Runs) -> Table:
    columns = "In / out", "AUROC", "AUPR-In", "AUPR-Out", "MSP in", "MSP out", "AUROC, right answers only"
    rows = [(name, *_cells(runs), spread(across(runs, "auroc_correct_only"))) for name, runs in novelty.items()]
    note = "Percent; chance levels are in brackets. The last column is the paper's protocol; the others keep errors in."
    return Table("In/Out", columns, rows, note)


def _cuts_table(cuts: Mapping[str, Figures]) -> Table:
    columns = "Data", "Error, uncut", "Target", "Draws certified", "Coverage", "Error, accepted", "Draws above target"
    rows = [(name, *(percent(value, 2) for value in figures.values())) for name, figures in cuts.items()]
    note = (
        f"Percent. Each of {CUT_DRAWS:,} cuts is chosen on {CUT_ROWS:,} rows drawn from the test set with replacement, "
        f"and judged on all of it. The promise is that at most {1 - ASSURANCE:.0%} of draws end above the target."
    )
    return Table("The certified cut over repeated draws", columns, rows, note)


def _claims(mistakes: Runs, novelty: Runs) -> list[Claim]:
    def above_chance(text: str, runs: Sequence[Figures], published: str, remark: str = "") -> Claim:
        values = across(runs, "auroc")
        verdict = judge(list(values - 0.5), across(runs, "margin").max())
        return Claim(text, f"AUROC {spread(values)}{remark}", verdict, published)

    claims = [
        above_chance(f"MSP tells right from wrong answers: {name}", runs, PUBLISHED_MISTAKES.get(name, ""))
        for name, runs in mistakes.items()
    ]
    for name in mistakes:
        sets = {row.partition(" / ")[2]: runs for row, runs in novelty.items() if row.startswith(f"{name} / ")}
        hardest = min(sets, key=lambda each: across(sets[each], "auroc").mean())
        text, published = f"MSP tells known from novel inputs: {name}", PUBLISHED_NOVELTY.get(name, "")
        claims.append(above_chance(text, sets[hardest], published, f" at worst ({hardest})"))
    for what, runs, published in (
        ("MNIST's errors", mistakes["MNIST"], "86"),
        ("Gaussian noise", novelty["MNIST / Gaussian noise"], "91"),
    ):
        means = across(runs, "mean_out")
        text = f"As a probability MSP is too high: above a half on {what}"
        claims.append(Claim(text, f"mean {spread(means)}", judge(list(means - 0.5)), published))
    return claims
