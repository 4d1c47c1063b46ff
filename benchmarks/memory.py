"""Fit a guard on a generated stream of ImageNet's size, or a smaller one, and print the process's peak memory in MB."""

import argparse
import re
from pathlib import Path

import torch

import oodscope

BATCH, NOISE_ROWS = 1000, 8192


def stream(rows, head, seed, parts):
    """Each row is its class's mean and two rows of a fixed noise, which is far cheaper than drawing it anew."""
    random = torch.Generator().manual_seed(seed)
    noise = torch.randn(NOISE_ROWS, head.in_features, generator=random) / 2**0.5
    for _ in range(rows // BATCH):
        labels = torch.randint(head.out_features, (BATCH,), generator=random)
        first, second = torch.randint(NOISE_ROWS, (2, BATCH), generator=random)
        embedding = (noise[first] + noise[second]).add_(head.weight[labels], alpha=6)
        if parts == "inputs":
            yield embedding, labels
        else:
            yield oodscope.Features(embedding, labels=labels, head=head if parts == "logits" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="?", default=1_280_000)
    parser.add_argument("detector", nargs="?", default="auto")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--classes", type=int, default=1000)
    parser.add_argument("--holdout", type=int, default=50_000)
    parser.add_argument(
        "--parts",
        choices=["logits", "embedding", "inputs"],
        default="logits",
        help="stored features with logits; the embedding alone, for which a classifier is fitted; or a model's inputs",
    )
    arguments = parser.parse_args()
    torch.manual_seed(0)
    head = torch.nn.Linear(arguments.width, arguments.classes, bias=False).requires_grad_(False)
    head.weight /= head.weight.norm(dim=1, keepdim=True)
    model = torch.nn.Sequential(torch.nn.LeakyReLU(0.9), head) if arguments.parts == "inputs" else None
    detector = oodscope.detector("knn", bank_size=50_000) if arguments.detector == "knn" else arguments.detector
    sizes = arguments.rows, arguments.holdout
    oodscope.fit(model, *(stream(rows, head, seed, arguments.parts) for seed, rows in enumerate(sizes)), detector)
    # Not `getrusage`, whose peak starts at that of the parent process.
    print(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)


if __name__ == "__main__":
    main()
