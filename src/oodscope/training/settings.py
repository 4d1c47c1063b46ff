"""How long and how fast to train."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from oodscope import options

USUAL_RATES = {"adamw": 2e-3, "sgd": 0.05}
USUAL_DECAYS = {"adamw": 0.01, "sgd": 5e-4}
FINE_TUNING = 1 / 40  # of the usual rate, for pretrained models
PRECISIONS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Settings:
    """See `oodscope.train`. None stands for the usual value."""

    epochs: int = 10
    batch_size: int | None = None
    optimiser: str = "adamw"
    rate: float | None = None
    weight_decay: float | None = None
    warm_up: float = 0.1
    seed: int = 0
    precision: str | None = None

    def __post_init__(self) -> None:
        checked = {
            "epochs": options.whole_number(self.epochs, "epochs", 1),
            "batch_size": None if self.batch_size is None else options.whole_number(self.batch_size, "batch_size", 1),
            "optimiser": options.choice(str(self.optimiser).lower(), "optimiser", USUAL_RATES),
            "rate": None if self.rate is None else options.number(self.rate, "rate", 1e-12),
            "weight_decay": None if self.weight_decay is None else options.number(self.weight_decay, "weight_decay", 0),
            "warm_up": options.number(self.warm_up, "warm_up", 0, 0.9),
            "seed": options.whole_number(self.seed, "seed", 0),
            "precision": self.precision and options.choice(self.precision, "precision", PRECISIONS),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def rows_per_step(self, rows: int) -> int:
        """Small data gets small batches, or an epoch would be only a step or two."""
        return self.batch_size or min(128, max(16, rows // 16))

    def peak_rate(self, pretrained: bool) -> float:
        return self.rate or USUAL_RATES[self.optimiser] * (FINE_TUNING if pretrained else 1)

    def share_of_rate(self, step: int, steps: int) -> float:
        """A linear rise, then a cosine fall to zero."""
        rising = int(self.warm_up * steps)
        if step < rising:
            return (step + 1) / rising
        return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2

    def optimiser_for(self, parameters: Iterable[nn.Parameter], rate: float) -> torch.optim.Optimizer:
        decay = USUAL_DECAYS[self.optimiser] if self.weight_decay is None else self.weight_decay
        if self.optimiser == "sgd":
            return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=decay, nesterov=True, fused=True)
        return torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=True)
