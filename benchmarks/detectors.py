"""Every detector on cached features, beside pytorch-ood and the time of the matrix products alone.

python benchmarks/detectors.py [--device cuda] [DETECTOR ...]

Where pytorch-ood applies the head itself, our time includes that too. A `!` marks a missed target: slower than
pytorch-ood; or, where that takes over 10 ms, neither twice as fast nor within 1.25 times the products.
"""

import argparse
import logging
from functools import partial
from typing import NamedTuple

import torch
from pytorch_ood import detector as library
from timing import median_seconds, product_seconds

from oodscope import Features, Needs
from oodscope.detectors import REGISTRY
from oodscope.detectors.base import detector_from
from oodscope.studies.leaderboard.peers import OnFeatures

ROWS, WIDTH, CLASSES = 50_000, 512, 100
HEAD, SQUARE = WIDTH * CLASSES, WIDTH**2


class Case(NamedTuple):
    peer: str | None = None
    products: int = 0
    """The multiplications that the formula needs for one query."""
    queries: int = 5000
    options: str = ""
    """Those that match the peer's defaults."""

    def ours(self, name):
        return detector_from(f"{name},{self.options}".rstrip(","))


CASES = {
    "msp": Case("MaxSoftmax", queries=ROWS),
    "entropy": Case("Entropy", queries=ROWS),
    "max-logit": Case("MaxLogit", queries=ROWS),
    "energy": Case("EnergyBased", queries=ROWS),
    "temperature": Case("TemperatureScaling", queries=ROWS),
    "gen": Case("GEN", queries=ROWS),
    "kl-matching": Case("KLMatching", CLASSES**2, ROWS),
    "openmax": Case("OpenMax", queries=500, options="tail=25,top=10"),
    "mahalanobis": Case("Mahalanobis", SQUARE + HEAD, 1000),
    "relative-mahalanobis": Case("RMD", HEAD + CLASSES**2, 1000),
    "gmm": Case("GMM", CLASSES * SQUARE, 200),
    "knn": Case("KNN", ROWS * WIDTH, 1000),
    "nnguide": Case("NNGuide", ROWS * WIDTH + HEAD, 1000),
    "vim": Case("ViM", SQUARE // 2 + HEAD),
    "fdbd": Case("fDBD", HEAD),
    "nci": Case("NCI", HEAD),
    "she": Case("SHE", HEAD),
    "gradnorm": Case("GradNorm", HEAD, 1000),
    "react": Case("ReAct", HEAD),
    "vra": Case("VRA", HEAD),
    "ash": Case("ASH", HEAD, options="quantile=0.65"),
    "scale": Case("SCALE", HEAD, options="quantile=0.65"),
    "dice": Case("DICE", HEAD, 1000, "quantile=0.7"),
    "pnml": Case("PNML", SQUARE + HEAD),
    "weiper": Case(None, 100 * HEAD, 1000),
}


def clusters(rows, classes, width, device, seed=0):
    """Non-negative class clusters, like the pooled features of a CNN, with a head that classifies them."""
    means = torch.randn(classes, width, generator=torch.Generator().manual_seed(classes)) / 2
    labels = torch.arange(rows) % classes
    noise = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
    head = (means - means.mean(dim=1, keepdim=True)).to(device) * 100 / width, None
    return Features(noise.add_(means[labels]).relu_().to(device), labels=labels.to(device), head=head)


def given_to(detector, rows):
    """The arguments of `Features`, from what pytorch-ood's detector gets."""
    if Needs.EMBEDDING not in detector.needs:
        return {"logits": rows.logits}
    return {"embedding": rows.embedding} | ({"head": rows.head} if Needs.LOGITS in detector.needs else {})


def cell(seconds, limit=0.0):
    ours, theirs = seconds["oodscope"], seconds.get("peer")
    if theirs is None:
        return f"{ours * 1e3:,.2f} | "
    missed = theirs < ours or (theirs > 0.01 and theirs < 2 * ours and ours > 1.25 * limit)
    return f"{ours * 1e3:,.2f} | {theirs / ours:.1f}×{'!' * missed}"


def measure(name, train, queries, device):
    case, fitted = CASES.get(name, Case()), {}
    ours = case.ours(name)
    fits = {"oodscope": partial(ours.fit, train if Needs.EMBEDDING in ours.needs else train.only(Needs.LOGITS))}
    if case.peer:
        maker = OnFeatures(library, train, train[:10_000]).makers()[case.peer]
        fits["peer"] = lambda: fitted.update(peer=maker())
    fit = median_seconds(fits)
    timed = []
    for rows in (queries[:1], queries[: case.queries]):
        parts = given_to(ours, rows)
        scorers = {"oodscope": lambda parts=parts: ours.score(Features(**parts))}
        timed.append(median_seconds(scorers | {side: partial(each, rows) for side, each in fitted.items()}))
    limit = product_seconds(case.products * case.queries, device)
    fitting = cell(fit) if fit.get("peer", 1) > 1e-3 else " | "  # otherwise there is nothing to learn
    products = f"{limit * 1e3:,.1f}" if limit else ""
    print(f"| `{name}` | {fitting} | {cell(timed[0])} | {case.queries:,} | {cell(timed[1], limit)} | {products} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    train, queries = (clusters(ROWS, CLASSES, WIDTH, arguments.device, seed) for seed in (0, 1))
    plain = [name for name, kind in REGISTRY.items() if not kind.needs & (Needs.LAYERS | Needs.GRADIENTS)]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, on {arguments.device}; times in ms")
    print("| Detector | Fit | Speed-up | One query | Speed-up | Queries | Those | Speed-up | Products |")
    for name in arguments.names or dict.fromkeys([*CASES, *plain]):
        measure(name, train, queries, arguments.device)
