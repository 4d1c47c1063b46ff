"""What each process of test_processes.py runs, and the data that the tests compare it on."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from command import run
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import oodscope
from oodscope import Features, OodscopeError, Shard, Table
from oodscope.data import images

FIT = ["fit", "train", "--holdout", "holdout", "--model", "model.safetensors", "--batch-size", 16]
CHECK = ["check", "guard-1", "new", "--model", "model.safetensors", "--batch-size", 7, "--drift"]
BENCHMARK = ["benchmark", "own.toml", "--detector", "energy", "--detector", "knn", "--detector", "odin"]


def blobs(rows, seed):
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (rows,), generator=random)
    return torch.randn(rows, 6, generator=random) + 4 * torch.eye(3, 6)[labels], labels


def classifier():
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 3, bias=False))
    for layer in model:
        nn.init.eye_(layer.weight)
    return model


def shard(data, rank):
    """Uneven, and the second lacks class 0. With no rank, all of it."""
    inputs, labels = data
    second = (labels != 0) & (torch.arange(len(labels)) % 3 == 0)
    return data if rank is None else Shard((inputs[second == rank], labels[second == rank]))


def named(rank):
    """The holdout has only class b, and the shards meet the others in different orders."""
    inputs, labels = blobs(300, 3)
    parts = [Features(inputs[labels == k], labels=["bca"[k]] * int((labels == k).sum())) for k in range(3)]
    train = iter(parts) if rank is None else Shard(iter([parts[:2], parts[:1:-1]][rank]))
    return train, Features(blobs(90, 4)[0] * torch.tensor([1, 0, 0, 1, 1, 1]), labels=["b"] * 90)


def guards(rank):
    """By one process if `rank` is None."""
    model, train, holdout, many = classifier(), blobs(900, 0), blobs(300, 1), rank is not None
    knn = oodscope.detector("knn", k=3, bank_size=100)
    dataset = Subset(TensorDataset(*train), range(900))
    return {
        "shards": oodscope.fit(model, shard(train, rank), shard(holdout, rank), "mahalanobis"),
        "bank": oodscope.fit(model, shard(train, rank), shard(holdout, rank), knn),
        "auto": oodscope.fit(model, train, holdout, batch_size=64, distributed=many),
        "dataset": oodscope.fit(model, dataset, DataLoader(TensorDataset(*holdout), 50), "odin", distributed=many),
        "unseen": oodscope.fit(model, unseen=train, groups=np.arange(900) // 4, batch_size=64, distributed=many),
        "one batch": oodscope.fit(None, Features(train[0], labels=train[1]), Features(holdout[0]), distributed=many),
        "new labels": oodscope.fit(None, *named(rank), "mahalanobis"),
    }


def refusal(*arguments, **options):
    try:
        oodscope.fit(*arguments, **options)
    except OodscopeError as error:
        return str(error)


def main(rank):
    notes, model, holdout = {}, classifier(), blobs(300, 1)
    for name, guard in guards(rank).items():
        guard.save(f"{name}-of-{rank}")
        np.save(f"{name}-scores-{rank}.npy", guard.check(blobs(50, 2)[0]).score)
    if rank == 0:
        notes["alone"] = oodscope.fit(model, blobs(900, 0), holdout, "energy").training_rows
    spoilt = blobs(200, rank)
    spoilt[0][150] = torch.nan if rank else 0
    notes["bad row"] = refusal(model, Shard(spoilt), holdout, "energy", batch_size=64)
    notes["own data"] = refusal(model, blobs(200, 5 + rank), holdout, "energy", distributed=True)
    notes["own model"] = refusal(nn.Linear(6, 3 + rank), holdout, Table(holdout), "energy", distributed=True)
    for name, words in {"fit": [*FIT, "--out", "guard-2"], "check": [*CHECK, "--report", "page.html"]}.items():
        with mock.patch.object(images, "decode", wraps=images.decode) as decode:
            notes[name] = vars(run(*words)) | {"decoded": decode.call_count}
    notes["benchmark"] = vars(run(*BENCHMARK, "--recipe", "plain", "--recipe", "label-smoothing", "--out", "results-2"))
    Path(f"notes-{rank}.json").write_text(json.dumps(notes))

    if rank == 1:
        images.decode = lambda file: os.kill(os.getpid(), signal.SIGKILL)
    ending = run(*FIT, "--out", "guard-killed")
    print(ending.err)
    sys.exit(ending.status)


if __name__ == "__main__":
    main(int(os.environ["RANK"]))
