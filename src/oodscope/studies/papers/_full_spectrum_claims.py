"""The full-spectrum paper's claims, each judged on the runs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from oodscope.metrics.ranking import evaluate_scores
from oodscope.report.tables import percent
from oodscope.studies.benchmarks.problem import KNOWN
from oodscope.studies.benchmarks.scoring import Run
from oodscope.studies.papers._full_spectrum_ablations import LOSSES, METHOD, TUNED
from oodscope.studies.report import INCONCLUSIVE, LEAST_ACCURACY, Claim, judge, spread

BASELINES = ("msp", "odin", "energy", "mahalanobis")
PAPER_POOL = {KNOWN: 10_000, "usps": 2_007, "svhn": 26_032}
MARGIN, MARGIN_ROWS = 0.01, 2000  # about the 95% interval of an AUROC on so many rows a side

Figure = Callable[[Run, str], float]


class Results(NamedTuple):
    runs: Mapping[str, Sequence[Run]]
    ablations: Mapping[str, Sequence[Run]]


def auroc(run: Run, row: str, group: str, weights: Mapping[str, int] | None = None) -> float:
    """The mean over the novel sets whose names start with `group`. AUROC is linear in the pool's make-up, so a
    sample of each of its sets, with `weights`, stands for the whole sets."""
    scores = run.scores[row]
    weights = weights or {name: len(scores[name]) for name in run.pool}
    novel = [values for name, values in scores.items() if name.startswith(group)]
    each = [np.mean([evaluate_scores(scores[name], values).auroc for values in novel]) for name in weights]
    return float(np.average(each, weights=list(weights.values())))


def claims(results: Results) -> list[Claim]:
    return [*_benchmark_claims(results.runs), *_ablation_claims(results.runs["digits"], results.ablations)]


def _near(run: Run, row: str) -> float:
    """The claims are about the paper's pool."""
    return auroc(run, row, "near", PAPER_POOL if PAPER_POOL.keys() == set(run.pool) else None)


def _classic(run: Run, row: str) -> float:
    return auroc(run, row, "near", {KNOWN: 1})


def _best(runs: Sequence[Run], rivals: Iterable[str], figure: Figure) -> str:
    return max(rivals, key=lambda rival: sum(figure(each, rival) for each in runs))


def _leads(
    text: str, runs: Sequence[Run], row: str, rivals: Iterable[str], figure: Figure = _near, published: str = ""
) -> Claim:
    rival = _best(runs, rivals, figure)
    ours, theirs = (np.array([figure(each, name) for each in runs]) for name in (row, rival))
    shown = f"{spread(abs(ours))}, against {spread(abs(theirs))} for {rival}"
    fewest = min(len(scores) for scores in runs[0].scores[row].values())
    return Claim(text, shown, judge(ours - theirs, MARGIN * math.sqrt(MARGIN_ROWS / fewest)), published)


def _benchmark_claims(runs: Mapping[str, Sequence[Run]]) -> Iterator[Claim]:
    digits, objects, covid = runs["digits"], runs["objects"], runs["covid"]
    before, after = ([figure(each, "energy") for each in digits] for figure in (_classic, _near))
    yield Claim(
        "Logit scores fail once shifted inputs count as known (energy, DIGITS near)",
        f"{spread(before)} classic, {spread(after)} full-spectrum",
        judge(np.subtract(before, after), 0.1),
        "92.7 classic (authors' log)",
    )
    logged = "87.3 to 89.2 (authors' logs); Mahalanobis 69.8"
    yield _leads("SEM leads on near sets: DIGITS", digits, TUNED, BASELINES, published=logged)
    leads = [
        np.mean([_near(r, TUNED) - _near(r, _best(own, BASELINES, _near)) for r in own]) for own in (digits, objects)
    ]
    on_objects = [
        _leads("SEM leads on near sets: OBJECTS", objects, TUNED, BASELINES),
        Claim(
            "It leads on both, and by less on OBJECTS than on DIGITS",
            f"{percent(float(leads[1]))} against {percent(float(leads[0]))} points",
            judge([float(min(leads[0] - leads[1], leads[1]))], 2 * MARGIN),
        ),
        _leads("ODIN beats SEM on OBJECTS' MNIST and FashionMNIST", objects, "odin", [TUNED], _on_grey_sets),
    ]
    trained = all(each.accuracy[KNOWN] >= LEAST_ACCURACY for each in objects)
    untrained = f"{INCONCLUSIVE}: the network is under {LEAST_ACCURACY:.0%} accuracy"
    yield from (each if trained else Claim(each.text, each.ours, untrained) for each in on_objects)
    yield _leads("SEM leads on near sets: COVID", covid, TUNED, BASELINES)
    yield _leads("SEM has the lowest FPR95 on COVID's far sets", covid, TUNED, BASELINES, _minus_far_fpr)
    yield _leads(
        "Mahalanobis has a higher AUROC than SEM there",
        covid,
        "mahalanobis",
        [TUNED],
        lambda r, row: auroc(r, row, "far"),
    )


def _on_grey_sets(run: Run, row: str) -> float:
    return (auroc(run, row, "far/mnist") + auroc(run, row, "far/fashion")) / 2


def _minus_far_fpr(run: Run, row: str) -> float:
    return -run.protocol(row).means["far"]["fpr95_id_positive"]


def _ablation_claims(digits: Sequence[Run], found: Mapping[str, Sequence[Run]]) -> Iterator[Claim]:
    spaces, method = found["Feature spaces"], f"{METHOD} / low statistics"
    other_tops = [row for row in spaces[0].scores if not row.startswith(METHOD)]
    yield _leads("Flattened top features are the best first term", spaces, method, other_tops)
    yield _leads("Dividing by the style's density helps", spaces, method, [f"{METHOD} / none"])
    steps = found["Layer, fine-tuning and formula"]
    yield _leads("The formula as printed beats the top term alone", steps, "paper's formula", ["weight 0"])
    alone = [Run("", a.seed, a.pool, scores=a.scores | b.scores) for a, b in zip(digits, steps, strict=True)]
    yield _leads("The top term alone beats Mahalanobis", alone, "weight 0", ["mahalanobis"])
    losses, counts = found["Loss terms"], found["Components"]
    yield _leads("Fine-tuning helps", losses, "both", ["no fine-tuning"])
    yield _leads("Both source terms together are best", losses, "both", [row for row in LOSSES if row != "both"])
    yield _leads(
        "10 top components are best", counts, "10 and 3", [row for row in counts[0].scores if row.split()[0] != "10"]
    )
    yield _leads("3 style components are best", counts, "10 and 3", ["10 and 1", "10 and 10"])
    classic, full = ([figure(each, "style") for each in digits] for figure in (_classic, _near))
    yield Claim(
        "Style alone solves classic DIGITS, but not full-spectrum (near sets)",
        f"{spread(classic)} classic, {spread(full)} full-spectrum",
        judge([min(solved - 0.99, 0.9 - rest) for solved, rest in zip(classic, full, strict=True)]),
        "99.8 classic (authors' log)",
    )
