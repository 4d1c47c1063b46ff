"""A kill or a full disk during a write loses no earlier file. Each write runs in a process of its own."""

import multiprocessing
import os
import re
import resource
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from command import run
from synthetic import clusters
from test_old_files import FIXTURES

import oodscope
from oodscope.guard.writing import write_columns
from oodscope.studies.report import Report
from oodscope.training.checkpoint import Checkpoint

EARLIER, ROOM = b"the earlier file", 40
GUARD = FIXTURES / "embeddings.safetensors"
NAMES = ["guard", "model", "features", "detector", "monitor", "classifier", "checkpoint", "audit.csv", "figures.json"]
NAMES += ["audit.html", "results.json", "verdicts.csv", "verdicts.jsonl", "verdicts.parquet"]


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    import pyarrow.parquet  # noqa: F401, so that no child spends its time on imports

    import oodscope.label_noise.page

    rows, guard = clusters(60, classes=5, width=8), oodscope.load(GUARD)
    audit, data = oodscope.audit(None, rows), tmp_path_factory.mktemp("rows") / "rows.npy"
    np.save(data, rows.embedding)
    learner = (layer := torch.nn.Linear(1, 1)), torch.optim.SGD(layer.parameters())

    def check(path):
        result = run("check", GUARD, data, "--out", path)
        assert result.status == 1 and "Traceback" not in result.err
        raise OSError(result.err)

    return dict.fromkeys(NAMES, check) | {
        "guard": guard.save,
        "model": oodscope.load_model(FIXTURES / "model.safetensors").save,
        "features": rows.save,
        "detector": oodscope.detector("knn").fit(rows).save,
        "monitor": guard.monitor().save,
        "classifier": audit.classifier.save,
        "checkpoint": lambda path: Checkpoint(path, {}).save(1, [learner], None),
        "audit.csv": audit.write_csv,
        "audit.html": lambda path: audit.write_html(path, shown=1),
        "figures.json": oodscope.evaluate(guard, rows.embedding).write_json,
        "results.json": lambda path: Report("A study", "", []).write(path.parent),
    }


def exit_code_of(work):
    def child():
        torch.set_num_threads(1)  # the parent's threads are not forked
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        work()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(120)
    return process.exitcode


@pytest.mark.parametrize("fatal", [False, True], ids=["full disk", "death"])
@pytest.mark.parametrize("name", NAMES)
def test_a_write_that_is_stopped_midway(name, fatal, writers, tmp_path):
    """Past its limit on file sizes, a process gets an error, or by default is killed within the system call."""

    def work():
        sys.dont_write_bytecode = True
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fatal else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, ROOM))
        with pytest.raises(OSError, match=f"File too large.*{name}"):
            writers[name](path)
        os._exit(0)

    (path := tmp_path / name).write_bytes(EARLIER)
    assert exit_code_of(work) == (-signal.SIGXFSZ if fatal else 0)
    assert path.read_bytes() == EARLIER
    assert [draft.stat().st_size for draft in tmp_path.iterdir() if draft != path] == [ROOM] * fatal


def test_a_kill_between_two_batches(tmp_path):
    def batches():
        yield {"verdict": np.array(["known"])}
        os.kill(os.getpid(), signal.SIGKILL)

    (path := tmp_path / "verdicts.csv").write_bytes(EARLIER)
    assert exit_code_of(lambda: write_columns(batches(), path)) == -signal.SIGKILL
    (draft,) = tmp_path.glob(".oodscope-*.part")
    assert path.read_bytes() == EARLIER and b"known" in draft.read_bytes()


def test_the_source_writes_files_only_through_storage():
    writes = re.compile(r"""\.write_(bytes|text)\(|open\(.*["'][wax]b?\+?["']|(torch|np)\.save\w*\(|save_file\(""")
    lines = (
        line for file in Path(oodscope.__file__).parent.rglob("*.py") for line in file.read_text("utf-8").splitlines()
    )
    found = [line.strip() for line in lines if writes.search(line)]
    assert found and not [line for line in found if not re.search(r"draft|storage\.|savez_compressed\(file", line)]
