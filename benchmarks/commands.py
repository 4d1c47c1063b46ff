"""The whole time of each command, in a fresh process, on embeddings of 512 numbers.

python benchmarks/commands.py [--device cuda] [NAME ...]

`benchmark`, `leaderboard` and `reproduce` need data sets, and their pages give their times.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from detectors import clusters
from timing import median_seconds, run_cases

FIT = "fit data.npz --unseen --out guard.safetensors"
CHECK = "check guard.safetensors data.npz"
SMALL = (
    "--help",
    "detectors",
    "recipes",
    "demo --out demo",
    FIT,
    CHECK,
    "check guard.safetensors one.npz",
    "evaluate guard.safetensors --known known.npz --novel novel.npz --out report.html",
    "cut guard.safetensors known.npz --error-rate 0.05 --out cut.safetensors",
    "add-class guard.safetensors new novel.npz --out added.safetensors",
    "export guard.safetensors known.npz --out guard.onnx",
    "audit data.npz --out suspects.csv --classifier robust.safetensors",
    "classify robust.safetensors known.npz",
    "train inputs.npz --model mlp --epochs 1 --out model.safetensors --device {device}",
    "fit held.npz --unseen --model model.safetensors --out attacked.safetensors --device {device}",
    "attack attacked.safetensors inputs.npz --model model.safetensors --attack fgsm --device {device}",
)


def time_commands(lines, rows, device):
    with tempfile.TemporaryDirectory() as folder:
        sets = {"data": (rows, 10), "known": (1000, 10), "novel": (300, 1), "one": (1, 10)}
        sets |= {"inputs": (1000, 10), "held": (500, 10)}
        for seed, (name, sizes) in enumerate(sets.items()):
            features, key = clusters(*sizes, 512, "cpu", seed), "inputs" if name in ("inputs", "held") else "embedding"
            np.savez(Path(folder, name), **{key: features.embedding.numpy()}, labels=features.labels.numpy())
        for line in ("-c __import__('torch')", *(f"-m oodscope {line.format(device=device)}" for line in lines)):
            run = partial(subprocess.run, [sys.executable, *line.split()], cwd=folder, check=True, capture_output=True)
            print(f"{median_seconds({line: run}, 0)[line]:6.2f} s  python {line}", flush=True)


def thousand_rows(device):
    time_commands(SMALL, 1000, device)


def hundred_thousand_rows(device):
    time_commands((FIT, CHECK), 100_000, device)


if __name__ == "__main__":
    run_cases(__doc__, [thousand_rows, hundred_thousand_rows])
