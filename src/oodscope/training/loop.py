"""Supervised training of the reference networks, for the demo and the benchmarks."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from oodscope import progress


def train_classifier(
    build: Callable[[], nn.Module],
    inputs: Tensor,
    labels: Tensor,
    *,
    epochs: int,
    prepare: Callable[[Tensor], Tensor] = lambda batch: batch,
    batch_size: int = 128,
    rate: float = 0.05,
    seed: int = 0,
    device: str = "cpu",
) -> nn.Module:
    """Nesterov SGD on a one-cycle schedule. `prepare` augments and normalises each batch of images."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        # Channels last: convolution and pooling of thin maps run much faster that way on a CPU.
        model = build().to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        optimiser = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True)
        steps = epochs * math.ceil(len(inputs) / batch_size)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps, pct_start=0.15, cycle_momentum=False)
        batches = (rows for _ in range(epochs) for rows in torch.randperm(len(inputs)).split(batch_size))
        for rows in progress.track(batches, "Training", epochs * len(inputs)):
            images = prepare(inputs[rows].to(device)).contiguous(memory_format=torch.channels_last)
            loss = nn.functional.cross_entropy(model(images), labels[rows].to(device))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
    trained: nn.Module = model.eval()
    return trained


def random_shift(images: Tensor, most: int) -> Tensor:
    """Move each image by up to `most` pixels each way, filling with black."""
    count, _, height, width = images.shape
    windows = nn.functional.pad(images, [most] * 4).unfold(2, height, 1).unfold(3, width, 1)
    down, across = torch.randint(2 * most + 1, (2, count))
    return windows[torch.arange(count), :, down, across]
