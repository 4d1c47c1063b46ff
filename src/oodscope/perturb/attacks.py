"""Untargeted attacks on a classifier, batched. Sizes are shares of the raw inputs' range.

FGSM: Goodfellow et al., arXiv:1412.6572. BIM: Kurakin et al., arXiv:1607.02533. DeepFool: Moosavi-Dezfooli et al.,
arXiv:1511.04599. CW-L2: Carlini & Wagner, arXiv:1608.04644, with the fixed cost that Lee et al. use.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from oodscope.errors import OodscopeError
from oodscope.models.view import WITHOUT_GRADIENTS, View, against_rivals, input_gradient, tracking
from oodscope.options import named, number, require_options, whole_number

Attack: TypeAlias = Callable[[View, Tensor, Tensor], Tensor]
"""From the model, a batch of raw inputs and the class to lead each away from, to the attacked batch."""


def fgsm(model: View, inputs: Tensor, classes: Tensor, *, epsilon: float = 0.05) -> Tensor:
    """One step along the sign of the loss's gradient."""
    return bim(model, inputs, classes, epsilon=epsilon, step=epsilon, steps=1)


def bim(
    model: View, inputs: Tensor, classes: Tensor, *, epsilon: float = 0.05, step: float | None = None, steps: int = 10
) -> Tensor:
    """Several such steps, each number kept within `epsilon` of where it began. `step` is a fifth of that."""
    moved, reach, step = inputs, epsilon * model.span, epsilon / 5 if step is None else step
    for _ in range(steps):
        with tracking(moved) as start:
            logits = model.logits(start)
            gradient = input_gradient(logits, -against_rivals(logits, classes), start)
        moved = (moved + step * model.span * gradient.sign()).clamp(inputs - reach, inputs + reach)
        moved = in_range(model, moved, inputs)
    return moved


def deepfool(
    model: View, inputs: Tensor, classes: Tensor, *, overshoot: float = 0.02, steps: int = 50, rivals: int = 9
) -> Tensor:
    """Steps to just past the nearest linearised boundary, among those with the `rivals` likeliest classes."""
    moved, active = inputs.clone(), torch.arange(len(inputs), device=inputs.device)
    for _ in range(steps):
        with torch.no_grad():
            active = active[model.logits(moved[active]).argmax(dim=1) == classes[active]]
        if not len(active):
            break
        step = _to_nearest_boundary(model, moved[active], classes[active], rivals)
        moved[active] = in_range(model, moved[active] + (1 + overshoot) * step, inputs[active])
    return moved


def _to_nearest_boundary(model: View, inputs: Tensor, classes: Tensor, rivals: int) -> Tensor:
    best, shortest = torch.zeros_like(inputs), torch.full((len(inputs),), math.inf, device=inputs.device)
    with tracking(inputs) as start:
        logits = model.logits(start)
        gaps, candidates = _margins(logits.detach(), classes, min(rivals, logits.shape[1] - 1))
        for gap, rival in zip(gaps.T, candidates.T, strict=True):
            normal = input_gradient(logits, _contrast(logits, rival, classes), start, again=True)
            length = normal.flatten(1).norm(dim=1)
            distance = gap / length + 1e-4 * model.span  # so that an input on the boundary still crosses it
            nearer, shortest = distance < shortest, torch.fmin(distance, shortest)
            best = torch.where(_per_row(nearer, best), normal * _per_row(distance / length, best).to(best), best)
    return best


def cw(
    model: View,
    inputs: Tensor,
    classes: Tensor,
    *,
    cost: float = 1.0,
    margin: float = 0.0,
    rate: float = 0.01,
    steps: int = 100,
) -> Tensor:
    """Adam on ‖δ‖² + cost · max(lead of the class + margin, 0). Gives the smallest δ that fooled the model."""
    delta, mean, square = (torch.zeros_like(inputs, dtype=torch.float32) for _ in range(3))
    best, smallest = inputs, torch.full((len(inputs),), math.inf, device=inputs.device)
    for count in range(1, steps + 2):
        moved = in_range(model, inputs + model.span * delta.to(inputs), inputs)
        delta = (moved - inputs).float() / model.span
        with tracking(moved) as start:
            logits = model.logits(start)
            lead, rival = (part[:, 0] for part in _margins(logits.detach(), classes, 1))
            unfooled = lead + margin >= 0
            pull = input_gradient(logits, _contrast(logits, classes, rival) * unfooled[:, None], start)
        size = delta.flatten(1).norm(dim=1).masked_fill(unfooled, math.inf)
        best = torch.where(_per_row(size <= smallest, best), moved, best)  # the latest try, until one succeeds
        smallest = torch.minimum(size, smallest)
        gradient = 2 * delta + cost * model.span * pull.float()
        mean, square = mean.lerp(gradient, 0.1), square.lerp(gradient.square(), 0.001)
        delta = delta - rate * mean / (1 - 0.9**count) / ((square / (1 - 0.999**count)).sqrt() + 1e-8)
    return best


ATTACKS: dict[str, Callable[..., Tensor]] = {attack.__name__: attack for attack in (fgsm, bim, deepfool, cw)}


def named_attack(name: str, **options: float) -> Attack:
    """The attack of that name, with its options checked."""
    attack = named(ATTACKS, name, "attack")
    require_options(attack, options, f"`{name}` attack")
    for option, value in options.items():
        check, least = (whole_number, 1) if option in ("steps", "rivals") else (number, 0)
        check(value, f"`{option}` of the `{name}` attack", least)
    return partial(attack, **options)


def require_gradients(model: View, inputs: Tensor) -> None:
    """Where they are all zero, attacks would change nothing, and the model would look robust."""
    with tracking(inputs.to(model.device)) as start:
        logits = model.logits(start)
        if not input_gradient(logits, against_rivals(logits, logits.argmax(dim=1)), start).any():
            raise OodscopeError(
                "The model's input gradients are all zero, as after rounding, so no attack can follow them. "
                f"{WITHOUT_GRADIENTS}"
            )


def in_range(model: View, moved: Tensor, inputs: Tensor) -> Tensor:
    """Clipped to the inputs' range. A number that began outside it is not pulled in."""
    return moved.clamp(inputs.clamp_max(model.low), inputs.clamp_min(model.high))


def _margins(logits: Tensor, classes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """How far each row's class leads its `count` likeliest rivals, and which those are."""
    values, rivals = logits.scatter(1, classes[:, None], -torch.inf).topk(count, dim=1)
    return logits.gather(1, classes[:, None]) - values, rivals


def _contrast(logits: Tensor, plus: Tensor, minus: Tensor) -> Tensor:
    """The weights that make one logit less another."""
    return torch.zeros_like(logits).scatter_(1, plus[:, None], 1.0).scatter_(1, minus[:, None], -1.0)


def _per_row(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
