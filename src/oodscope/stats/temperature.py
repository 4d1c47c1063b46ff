"""The temperature that calibrates a classifier's softmax (Guo et al. 2017, arXiv:1706.04599)."""

import math

from torch import Tensor


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Cross-entropy is convex in 1 / T, so bisect on its derivative."""
    logits = logits - logits.amax(dim=1, keepdim=True)
    # One imagined error keeps a holdout without any from sending the temperature to zero.
    doubt = 1 / (len(labels) + 2)
    runner_up = logits.topk(min(2, logits.shape[1]), dim=1).values[:, -1].mean()  # masked classes lie far lower
    target = (1 - doubt) * logits.gather(1, labels[:, None]).mean() + doubt * runner_up
    size = math.log(float(runner_up.abs().clamp_min(1e-12)))
    low, high = size - 12, size + 8
    for _ in range(18):
        middle = (low + high) / 2
        scaled = (logits / math.exp(middle)).clamp_min_(-80)
        too_sharp = (scaled.softmax(dim=1) * scaled).sum(dim=1).mean() * math.exp(middle) > target
        low, high = (middle, high) if too_sharp else (low, middle)
    return math.exp((low + high) / 2)
