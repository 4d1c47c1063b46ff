"""Small GELU perceptrons whose weights are one vector, so that a detector can save, move and export them."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Generator, Tensor, nn

from oodscope import progress
from oodscope.arrays import full_precision
from oodscope.training.settings import Settings


def first_weights(widths: Sequence[int], random: Generator | None = None) -> Tensor:
    """For layers of these widths, from the input's to the output's."""
    parts = []
    for inputs, outputs in pairwise(widths):
        parts += [torch.randn(outputs * inputs, generator=random) / math.sqrt(inputs), torch.zeros(outputs)]
    return torch.cat(parts)


def perceptron(weights: Tensor, widths: Sequence[int], rows: Tensor) -> Tensor:
    parts = weights.split([size for inputs, outputs in pairwise(widths) for size in (outputs * inputs, outputs)])
    with full_precision():
        for index, (weight, bias) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
            rows = nn.functional.linear(nn.functional.gelu(rows) if index else rows, weight.view(len(bias), -1), bias)
    return rows


@torch.inference_mode(False)
def fit_perceptron(
    hidden: Sequence[int],
    rows: Tensor,
    targets: Tensor,
    loss: Callable[[Tensor, Tensor], Tensor],
    settings: Settings,
    title: str,
) -> Tensor:
    """The trained weights, for layers from the rows' width through `hidden` to the targets'."""
    random, widths = Generator().manual_seed(settings.seed), (rows.shape[1], *hidden, targets.shape[1])
    weights = nn.Parameter(first_weights(widths, random).to(rows))
    rate, batches = settings.peak_rate(pretrained=False), math.ceil(len(rows) / settings.rows_per_step(len(rows)))
    optimiser = settings.optimiser_for([weights], rate)
    with torch.enable_grad(), full_precision(), progress.bar(title, settings.epochs * len(rows)) as advance:
        for epoch in range(settings.epochs):
            order = torch.randperm(len(rows), generator=random).to(rows.device)
            for step, batch in enumerate(order.tensor_split(batches), epoch * batches):
                optimiser.param_groups[0]["lr"] = rate * settings.share_of_rate(step, settings.epochs * batches)
                optimiser.zero_grad()
                loss(perceptron(weights, widths, rows[batch]), targets[batch]).backward()
                optimiser.step()
                advance(len(batch), "")
    return weights.detach()
