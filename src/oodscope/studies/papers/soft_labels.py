"""Soft labels and out-of-distribution detection (Lee & Cheon, arXiv:2007.03212)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from oodscope.models.networks import Network, network
from oodscope.models.saved import TrainedModel
from oodscope.recipes.label_smoothing import LabelSmoothing
from oodscope.report.page import Section
from oodscope.report.plots import Chart, Plotter
from oodscope.studies.lab import Lab
from oodscope.studies.papers import _exposure as exposure
from oodscope.studies.papers._exposure import Figures, Setting, change, shown, verdict
from oodscope.studies.report import Claim, Report

PLAIN, EXPOSED = "Plain", "Outlier exposure"
STUDENT, OTHER_STUDENT = "Distillation", "Distillation, other architecture"
EXPOSED_STUDENT, OTHER_EXPOSED_STUDENT = "Outlier distillation", "Outlier distillation, other architecture"
STUDENT_SEEDS = 1000  # added to the teacher's, so that a student shares neither its first weights nor its batches
KEPT_SHARE = 0.75
SAME_LEVEL = 0.02


@dataclass(frozen=True)
class Plan:
    task: str
    title: str
    seeds: int
    alphas: tuple[float, ...]
    other: Network | None
    """The architecture of a second pair of students."""
    epochs: int | None = None
    digits: int = 1


SWEEP = (0.01, 0.05, 0.1, 0.2, 0.3, 0.5)
PLANS = {
    "paper": (
        Plan("mnist", "MNIST", 3, SWEEP, network("lenet5"), digits=2),
        Plan("cifar10", "CIFAR-10", 3, SWEEP, network("resnet18", width=32)),
    ),
    "small": (
        Plan("mnist", "MNIST", 3, (0.01, 0.1, 0.3), network("lenet5"), epochs=6, digits=2),
        Plan("cifar10", "CIFAR-10", 1, (0.1, 0.3), None),
    ),
}


def run(lab: Lab) -> Report:
    settings = [(plan, _setting(lab, plan)) for plan in PLANS[lab.preset]]  # first, so that a missing set shows now
    report = Report(
        "Soft labels and outlier distillation",
        f"Detection is by the largest softmax probability, and figures are percentages. {exposure.PRECAUTIONS}",
        [],
    )
    for plan, setting in settings:
        seeds = lab.seeds(plan.seeds)
        results = exposure.over_seeds(
            [{name: setting.by_softmax(model) for name, model in _networks(plan, setting, seed)} for seed in seeds]
        )
        report.sections.append(_section(plan, setting, results))
        report.claims += [replace(claim, text=f"{plan.title}: {claim.text}") for claim in _claims(plan, results)]
        report.figures[plan.task] = exposure.measured(results)
        report.settings[f"{plan.title} seeds"] = seeds
    return report


def _setting(lab: Lab, plan: Plan) -> Setting:
    task = lab.task(plan.task)
    return Setting(lab, plan.task, task.but(test_rows=task.test_rows, epochs=plan.epochs) if plan.epochs else task)


def _networks(plan: Plan, setting: Setting, seed: int) -> Iterator[tuple[str, TrainedModel]]:
    """Outlier distillation runs as its two steps, so that the exposed teacher is measured too."""
    plain = setting.trained(seed)
    yield PLAIN, plain
    for alpha in plan.alphas:
        yield _smoothed(alpha), setting.trained(seed, recipe=LabelSmoothing(alpha=alpha))
    exposed = setting.exposed(seed)
    yield EXPOSED, exposed
    students = {(STUDENT, EXPOSED_STUDENT): setting.task}
    students |= {(OTHER_STUDENT, OTHER_EXPOSED_STUDENT): setting.task.but(plan.other)} if plan.other else {}
    for names, task in students.items():
        for name, teacher in zip(names, (plain, exposed), strict=True):
            yield name, setting.lab.trained(task, STUDENT_SEEDS + seed, recipe="distillation", teacher=teacher)


def _smoothed(alpha: float) -> str:
    return f"Label smoothing {alpha:g}"


def _claims(plan: Plan, results: dict[str, Figures]) -> Iterator[Claim]:
    auroc, accuracy, ece = ({name: each[key] for name, each in results.items()} for key in ("auroc", "accuracy", "ece"))
    networks, digits = results.values(), plan.digits

    def detection(before: str, after: str) -> str:
        return change(auroc[before], auroc[after], digits)

    smoothed = np.mean([auroc[_smoothed(alpha)] for alpha in plan.alphas], axis=0)
    yield Claim(
        "label smoothing hurts detection",
        f"AUROC {change(auroc[PLAIN], smoothed, digits)}, as the mean of the sweep",
        verdict(auroc[PLAIN] - smoothed, networks),
    )
    gain = auroc[EXPOSED] - auroc[PLAIN]
    yield Claim("outlier exposure helps detection", f"AUROC {detection(PLAIN, EXPOSED)}", verdict(gain, networks))
    pairs = {"": (STUDENT, EXPOSED_STUDENT), " across architectures": (OTHER_STUDENT, OTHER_EXPOSED_STUDENT)}
    for where, (first, second) in pairs.items():
        if first in results:
            yield Claim(
                f"a student follows its teacher{where}: the better detector has the better student",
                f"AUROC of the teachers {detection(PLAIN, EXPOSED)}, of their students {detection(first, second)}",
                verdict(np.sign(gain[:, :1]) * (auroc[second] - auroc[first]), networks),
            )
            yield Claim(
                f"a student has its plain teacher's AUROC{where} (within {100 * SAME_LEVEL:g} points)",
                f"AUROC {detection(PLAIN, first)}",
                verdict(SAME_LEVEL - np.abs(auroc[first] - auroc[PLAIN]), networks),
            )
    yield Claim(
        f"a student that saw no outlier keeps its exposed teacher's detection ({KEPT_SHARE:.0%} of the gain or more)",
        f"AUROC {detection(EXPOSED, EXPOSED_STUDENT)}; plain {shown(auroc[PLAIN], digits)}",
        verdict(auroc[EXPOSED_STUDENT] - auroc[PLAIN] - KEPT_SHARE * gain, networks),
    )
    for what, name, figure, sign in (("more accurate", "Accuracy", accuracy, 1), ("better calibrated", "ECE", ece, -1)):
        yield Claim(
            f"that student is {what} than its exposed teacher",
            f"{name} {change(figure[EXPOSED], figure[EXPOSED_STUDENT], digits)}; plain {shown(figure[PLAIN], digits)}",
            verdict(sign * (figure[EXPOSED_STUDENT] - figure[EXPOSED]), networks),
        )


def _section(plan: Plan, setting: Setting, results: dict[str, Figures]) -> Section:
    columns = {"Accuracy": "accuracy", "ECE": "ece", "Mean AUROC": "auroc"}
    columns |= {name: f"auroc {name}" for name in setting.novel}
    note = f"The network is {setting.task.network}" + (f", and the other one {plan.other}." if plan.other else ".")
    table = exposure.table(plan.title, results, columns, f"{note} The outliers are Tiny ImageNet's.", plan.digits)
    sweep = [results[name] for name in (PLAIN, *map(_smoothed, plan.alphas))]
    curves = {
        name: (np.array([0, *plan.alphas]), np.array([100 * each[f"auroc {name}"][:, 0].mean() for each in sweep]))
        for name in setting.novel
    }
    url = Plotter(list(curves)).lines(curves, "Label smoothing, α", "AUROC (%)")
    return Section(plan.title, [table], [Chart("Detection under label smoothing", "The mean over the seeds.", url)])
