"""The scores that `auto` fuses, and the weight that each has before any rehearsal."""

from typing import NamedTuple

import torch
from torch import Tensor

from oodscope.arrays import unit_rows
from oodscope.detectors.base import Detector, detector
from oodscope.features import Features, Needs
from oodscope.models.layers import MODEL_INPUT, MOST_COLUMNS
from oodscope.stats.summary import MomentsOf, Request, SampleOf, Summary, classes_of

BANK = SampleOf(16_384, Needs.EMBEDDING)
SMALL_BANK = 4096
BANK_NUMBERS = 6_000_000  # so that a search costs a fraction of one forward pass
NARROW = 16  # in so few dimensions, a direction alone says too little
ROWS_PER_COLUMN = 2
INNER_LAYERS, WIDEST_INNER = 2, 2048
LEAST_WEIGHT = 0.05  # a signal of less is not worth computing
PROBE_WEIGHT = 0.2  # beside the others' total of 1
USUAL_CORRELATION, INDEPENDENCE_WEIGHT = 0.45, 1.5
FLOOR = -2.0  # in deviations: one signal's overconfidence must not cancel the others
VETO, EARLY_VETO = 2.5, 1.0  # a signal with such a floor counts only beyond it


class Signal(NamedTuple):
    detector: Detector
    weight: float
    level: str | None = None
    """The inner layer that it takes as its embedding."""
    floor: float = FLOOR


def requests(available: Needs) -> list[Request]:
    if Needs.EMBEDDING not in available:
        return [SampleOf()]
    return [SampleOf(), MomentsOf(), MomentsOf(normalised=True), BANK]


def fitted_signals(summary: Summary) -> list[Signal]:
    """Training keeps in the last layer what tells the known classes apart. With many classes that is a rich
    description, and the logits find what matches none of them. With few, most of what is new about an input is
    lost by then, and must be read from inner layers."""
    example = summary.example
    if example.embedding is None:
        return [Signal(detector("msp").learn(summary), 1)]
    classes = len(summary.gaussians[MomentsOf()].labels)
    tens = min(max(classes, 2), 100) / 10
    of_classes, of_inner = tens**0.7, min(0.8 * tens**-1.5, 6)
    signals = _on_embedding(summary, classes)
    if classes > 1:
        signals.append(Signal(detector("relative-mahalanobis++").learn(summary), 0.15 * of_classes))
    if example.logits is not None:
        signals += [Signal(detector(name).learn(summary), 0.13 * of_classes) for name in ("msp", "max-logit")]
    sample = summary.samples[SampleOf()]
    if _is_table(summary.samples[BANK], classes) and not example.layers:
        # Columns that no network has untangled are correlated in each class in its own way.
        signals.append(Signal(detector("gmm").fit(summary.samples[BANK]), 1.5))
    if MODEL_INPUT in example.levels:
        signals.append(Signal(_scaled_neighbours(sample.levels[MODEL_INPUT]), 1, MODEL_INPUT))
    if of_inner >= LEAST_WEIGHT and (inner := inner_levels(example)):
        for level in inner:
            member = detector("mahalanobis++").fit(Features(sample.levels[level], labels=classes_of(sample)))
            signals.append(Signal(member, of_inner / len(inner), level))
    return signals


def favouring_independent_logits(weights: Tensor, names: list[str], ordinary: Tensor, classes: int) -> Tensor:
    """A trained network's top logit mostly repeats its distances. That of a head on a frozen encoder does not, and is
    then a second witness, unless there are too few classes or it is linear in a table's columns."""
    if "gmm" in names or not {"max-logit", "mahalanobis++"} <= set(names):
        return weights
    logit = names.index("max-logit")
    correlation = ordinary[:, [logit, names.index("mahalanobis++")]].T.corrcoef()[0, 1].nan_to_num(1)
    independence = (USUAL_CORRELATION - correlation.clamp_min(-0.1)).clamp_min(0)
    weights = weights.clone()
    weights[logit] += INDEPENDENCE_WEIGHT * independence * min(1, max(0, classes - 2) / 4)
    return weights


def inner_levels(features: Features) -> list[str]:
    """The last inner layers: earlier ones see mostly style."""
    levels = features.levels.items()
    usable = [name for name, rows in levels if name not in ("embedding", MODEL_INPUT) and rows.shape[1] <= WIDEST_INNER]
    return usable[-INNER_LAYERS:]


def probed(features: Features) -> Tensor:
    """What a probe reads: the last layers, each at unit length."""
    inner = (unit_rows(features.levels[name]) for name in inner_levels(features))
    return torch.cat([*inner, features.unit_embedding], dim=1)


def _on_embedding(summary: Summary, classes: int) -> list[Signal]:
    sample = summary.samples[BANK]
    rows, width = sample.main, sample.main.shape[1]
    nearest = [_scaled_neighbours(rows)] if width <= NARROW else []
    if width > NARROW // 4:
        bank = _thinned(sample, min(max(SMALL_BANK, 100 * classes), max(2048, BANK_NUMBERS // width)))
        nearest.append(detector("knn", k=min(2, len(bank)), bank_size=len(bank)).fit(bank))
    veto = EARLY_VETO if width > NARROW and _length_tells(rows) else VETO
    return [
        *(Signal(each, 1 / len(nearest)) for each in nearest),
        Signal(detector("mahalanobis++").learn(summary), 0.3),
        Signal(detector("mahalanobis").learn(summary), 1, floor=veto),
    ]


def _is_table(sample: Features, classes: int) -> bool:
    """Few columns, about a centre, with rows enough for a covariance in each class."""
    rows, width = sample.main.shape
    return width <= MOST_COLUMNS and rows >= ROWS_PER_COLUMN * width * classes and _length_tells(sample.main)


def _length_tells(rows: Tensor) -> bool:
    """Of wide rows, only `mahalanobis` sees the length. After a ReLU that grows with confidence, and misleads until
    it is far out; where it is fixed it adds nothing."""
    lengths, signed = rows.norm(dim=1), -rows.clamp_max(0).sum() > rows.abs().sum() / 4
    return bool(signed and lengths.std(correction=0) > lengths.mean() / 100)


def _scaled_neighbours(rows: Tensor) -> Detector:
    return detector("scaled-knn").fit(_thinned(Features(rows), SMALL_BANK))


def _thinned(sample: Features, rows: int) -> Features:
    """Evenly spaced rows, since a sample of little data is in the data's order."""
    return sample[torch.linspace(0, len(sample) - 1, min(rows, len(sample)), dtype=torch.float64).long()]
