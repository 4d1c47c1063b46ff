"""Fit a guard on a generated stream of the given length, and print the process's peak memory in MB."""

import re
import sys
from pathlib import Path

import torch

import oodscope

CLASSES, WIDTH, BATCH = 100, 512, 1000


def stream(rows, seed):
    random = torch.Generator().manual_seed(seed)
    for _ in range(rows // BATCH):
        labels = torch.randint(CLASSES, (BATCH,), generator=random)
        yield torch.randn(BATCH, WIDTH, generator=random) + 4 * torch.eye(CLASSES, WIDTH)[labels], labels


if __name__ == "__main__":
    model = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH, bias=False), torch.nn.Linear(WIDTH, CLASSES))
    for layer in model:
        torch.nn.init.eye_(layer.weight)
    detector = oodscope.detector("knn", bank_size=50_000) if sys.argv[2] == "knn" else sys.argv[2]
    oodscope.fit(model, stream(int(sys.argv[1]), 0), stream(5000, 1), detector)
    # Not `getrusage`, whose peak starts at that of the parent process.
    print(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)
