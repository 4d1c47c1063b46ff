"""The noise models of Lee et al. 2019 (arXiv:1901.11300), for experiments: each spoils a known share of the rows."""

import torch
from torch import Tensor

from oodscope.errors import OodscopeError
from oodscope.options import number


def uniform_noise(labels: Tensor, rate: float, seed: int = 0) -> Tensor:
    """That share of each class takes the label of another class, drawn at random."""
    classes, own = _classes(labels)
    random = torch.Generator().manual_seed(seed)
    moved = _chosen(own, rate, random)
    steps = torch.randint(1, len(classes), own.shape, generator=random)
    return classes[(own + moved * steps) % len(classes)]


def flip_noise(labels: Tensor, rate: float, seed: int = 0) -> Tensor:
    """That share of each class takes the label of the next class."""
    classes, own = _classes(labels)
    return classes[(own + _chosen(own, rate, torch.Generator().manual_seed(seed))) % len(classes)]


def semantic_noise(labels: Tensor, rate: float, logits: Tensor) -> Tensor:
    """That share of the rows takes a weak classifier's favourite wrong class: first those that it is surest of
    against the right one. At its own error rate, the result is its predictions. Labels index the `logits`."""
    if logits.ndim != 2 or len(logits) != len(labels) or not 0 <= labels.min() <= labels.max() < logits.shape[1]:
        raise OodscopeError(f"Give a row of logits for each label, and a column for each class, not {logits.shape}.")
    rival, rivals = logits.scatter(1, labels[:, None], -torch.inf).max(dim=1)
    margins = logits.gather(1, labels[:, None])[:, 0] - rival
    moved = margins.argsort(stable=True)[: round(_checked(rate) * len(labels))]
    return labels.index_put((moved,), rivals[moved])


def open_set_noise(
    inputs: Tensor, labels: Tensor, rate: float, foreign: Tensor, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """That share of each class keeps its label, but its input is replaced by a `foreign` one of no class.

    Returns the new inputs, and which were replaced. Foreign inputs repeat only if there are too few.
    """
    if not len(foreign) or foreign.shape[1:] != inputs.shape[1:]:
        raise OodscopeError(f"Give foreign inputs of the shape {tuple(inputs.shape[1:])}, not {tuple(foreign.shape)}.")
    random = torch.Generator().manual_seed(seed)
    replaced = _chosen(_classes(labels)[1], rate, random)
    drawn = torch.randperm(len(foreign), generator=random)[torch.arange(int(replaced.sum())) % len(foreign)]
    return inputs.index_put((replaced,), foreign[drawn].to(inputs)), replaced


def _classes(labels: Tensor) -> tuple[Tensor, Tensor]:
    classes, own = labels.unique(return_inverse=True)
    if len(classes) < 2:
        raise OodscopeError("Label noise needs labels of at least two classes.")
    return classes, own


def _chosen(classes: Tensor, rate: float, random: torch.Generator) -> Tensor:
    """Evenly spaced places in a shuffle that is sorted by class: the share is right to one row, in each and in all."""
    order = torch.randperm(len(classes), generator=random)
    order = order[classes[order].argsort(stable=True)]
    counts = (torch.arange(len(order) + 1, dtype=torch.float64) * _checked(rate)).round()
    return torch.empty_like(order, dtype=torch.bool).index_put_((order,), counts.diff() > 0)


def _checked(rate: float) -> float:
    return number(rate, "The noise rate", 0, 1)
