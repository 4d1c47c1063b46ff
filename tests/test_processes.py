"""Two real processes on this machine, against one. They start once and run two_processes.py, as starting is slow."""

import json
import os
import pickle
import socket
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import two_processes
from command import run
from PIL import Image
from safetensors.torch import load_file
from two_processes import BENCHMARK, CHECK, FIT, blobs

import oodscope
from oodscope.processes import _packed


def write_pictures(folder, rows, seed):
    random = np.random.default_rng(seed)
    for row in range(rows):
        pixels = random.integers(120, size=(6, 6), dtype=np.uint8)
        pixels[row % 3] += 130
        (folder / "abc"[row % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "abc"[row % 3] / f"{row:03}.png")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    for seed, (name, rows) in enumerate({"train": 150, "holdout": 90, "new": 60, "odd": 30}.items()):
        write_pictures(folder / name, rows, seed)
    (folder / "new/a/024.png").write_text("no picture")
    sets = {"train": "train", "holdout": "holdout", "known": "odd", "novel.others": "holdout"}
    (folder / "own.toml").write_text(
        "".join(f'{role} = "{name}"\n' for role, name in sets.items()) + 'model = "model.safetensors"\n'
    )
    with pytest.MonkeyPatch.context() as patch, socket.socket() as probe:
        patch.chdir(folder)
        oodscope.train("mlp,width=16", "train", epochs=15, rate=0.02, out="model.safetensors")
        assert run(*FIT, "--out", "guard-1").status == 0
        checked, benchmarked = run(*CHECK), run(*BENCHMARK, "--out", "results-1")
        probe.bind(("127.0.0.1", 0))
        launch = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    launch |= {"OODSCOPE_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    workers = [
        subprocess.Popen(
            [sys.executable, two_processes.__file__],
            cwd=folder,
            env=os.environ | launch | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        endings = [(worker.communicate(timeout=400)[0], worker.returncode) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    notes = [json.loads((folder / f"notes-{rank}.json").read_text()) for rank in range(2)]
    return SimpleNamespace(folder=folder, notes=notes, endings=endings, checked=checked, benchmarked=benchmarked)


def test_any_tensor_travels_without_the_memory_that_it_views():
    big = torch.randn(1000, 3)
    views = [big[0, 0], big[:1, 1], big[:0], big[:4].T, big[:2].bfloat16(), big[:2] > 0, big[0, :1].expand(4)]
    parcel = _packed(views)
    torch.testing.assert_close(pickle.loads(parcel), views, rtol=0, atol=0)
    assert len(parcel) < 2000


def test_a_job_that_cannot_be_joined_is_a_clear_error():
    with (
        mock.patch.dict(os.environ, {"RANK": "0", "WORLD_SIZE": "2"}, clear=True),
        pytest.raises(oodscope.OodscopeError, match="set WORLD_SIZE=1"),
    ):
        oodscope.fit(None, unseen=blobs(100, 0), distributed=True)


def test_every_process_gets_the_guard_of_one(job):
    for name, alone in two_processes.guards(None).items():
        torch.testing.assert_close(*(load_file(job.folder / f"{name}-of-{rank}") for rank in range(2)), rtol=0, atol=0)
        shared, found = oodscope.load(job.folder / f"{name}-of-1"), alone.check(blobs(50, 2)[0])
        assert (shared.training_rows, shared.classes) == (alone.training_rows, alone.classes), name
        assert np.array_equal(shared.used.training, alone.used.training), name
        for rank in range(2):
            np.testing.assert_allclose(np.load(job.folder / f"{name}-scores-{rank}.npy"), found.score, 1e-4, 1e-5, name)
        np.testing.assert_allclose(np.sort(shared.calibration.scores), np.sort(alone.calibration.scores), 1e-4, 1e-5)


def test_uneven_shards_give_the_plain_class_means_and_covariance(job):
    inputs, labels = (part.numpy() for part in blobs(900, 0))
    means = np.stack([inputs[labels == label].mean(axis=0, dtype=np.float64) for label in range(3)])
    gaussians = oodscope.load(job.folder / "shards-of-1").additions.gaussians
    np.testing.assert_allclose(gaussians.means, means, atol=1e-12)
    np.testing.assert_allclose(gaussians.covariance, np.cov((inputs - means[labels]).T, bias=True), atol=1e-12)


def test_a_plain_fit_in_one_process_of_a_job_waits_for_no_other(job):
    assert job.notes[0]["alone"] == 900


def test_a_mistake_in_one_process_is_an_error_in_all(job):
    first, second = job.notes
    assert "Another process" in first["bad row"] and "input 150 holds NaN" in second["bad row"]
    assert all("oodscope.Shard" in each["own data"] and "different models" in each["own model"] for each in job.notes)


def test_the_fit_command_divides_the_files_and_speaks_once(job):
    first, second = (notes["fit"] for notes in job.notes)
    assert (first["status"], second["status"], second["out"], second["err"]) == (0, 0, "", "")
    alone, shared = (oodscope.load(job.folder / name).calibration.scores for name in ("guard-1", "guard-2"))
    np.testing.assert_allclose(shared, alone, rtol=1e-3, atol=1e-3)
    assert max(first["decoded"], second["decoded"]) < 0.65 * 240  # both read each set's first batch


def test_the_check_command_writes_every_row_once_and_in_order(job):
    first, second = (notes["check"] for notes in job.notes)
    assert first["out"] == job.checked.out and len(first["out"].splitlines()) == 61 and second["out"] == ""
    assert first["status"] == job.checked.status == 3 and "No drift alarm in 60 inputs" in first["err"]
    assert max(first["decoded"], second["decoded"]) < 40
    assert "024.png" in (job.folder / "page.html").read_text()


def test_the_benchmark_command_gives_the_figures_of_one_process(job):
    assert [notes["benchmark"]["status"] for notes in job.notes] == [0, 0] == [job.benchmarked.status] * 2
    (alone,), (shared, trained) = (
        json.loads((job.folder / f"results-{count}/results.json").read_text())["runs"] for count in (1, 2)
    )
    assert shared["classic"] == alone["classic"] and trained["accuracy"]["known"] > 0.9


def test_a_killed_worker_ends_the_run_with_an_error_and_no_guard(job):
    (message, status), (_, killed) = job.endings
    assert (status, killed) == (1, -9) and "failed or was killed" in message
    assert not [*job.folder.glob("guard-killed"), *job.folder.glob(".*.part")]
