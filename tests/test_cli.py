import csv
import io
import json
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from command import run
from PIL import Image

import oodscope
from oodscope.detectors import REGISTRY

MODEL = ("--model", "oodscope.models.networks:demo_network", "--weights", "weights.pt")
NAMES = ["=zero", "one", "two", "three", "four", "five", "6", "7", "8", "9"]
FIT = ("fit", "train", *MODEL, "--holdout", "holdout", "--out", "g.safetensors")


@pytest.fixture(scope="module")
def files(digits, trained, tmp_path_factory):
    root = tmp_path_factory.mktemp("cli")
    for name, (inputs, labels) in digits.items():
        for row, (image, label) in enumerate(zip(inputs, labels, strict=True)):
            (root / name / NAMES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray((image[0] * 255).round().byte().numpy()).save(root / name / NAMES[label] / f"{row}.png")
    torch.save({"state_dict": {f"module.{name}": value for name, value in trained.items()}}, root / "weights.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        assert run(*FIT, "--classes", ",".join(NAMES[:6]), "--std", "0.9", "--detector", "knn,k=5").status == 0
        yield root


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_check_gives_the_librarys_findings(files, model):
    result, found = run("check", "g.safetensors", "test", *MODEL), oodscope.load("g.safetensors", model).check("test")
    rows = rows_of(result.out)
    assert result.status == 0 and list(rows[0])[:5] == ["input", "label", "confidence", "verdict", "p_value"]
    assert [(row["input"], row["verdict"]) for row in rows] == list(zip(found.input, found.verdict, strict=True))
    assert [float(row["p_value"]) for row in rows] == pytest.approx(found.p_value)
    assert np.mean([Path(row["input"]).parent.name == row["label"].lstrip("'") for row in rows]) > 0.95
    assert rows[0]["label"] == "'=zero"  # stays text in a spreadsheet
    assert run("check", "g.safetensors", "test", *MODEL, "--out", "out.csv").out == ""
    assert Path("out.csv").read_bytes().decode() == result.out and "283/283" in result.err


def test_a_guard_holds_no_paths(files):
    assert (
        b".png" not in Path("g.safetensors").read_bytes()
        and files.name.encode() not in Path("g.safetensors").read_bytes()
    )


def test_an_unreadable_image_keeps_its_row(files, tmp_path):
    (tmp_path / "a.png").write_text("no image")
    Image.new("RGB", (30, 20)).save(tmp_path / "b.jpg")
    result = run("check", "g.safetensors", tmp_path, *MODEL)
    first, second = rows_of(result.out)
    assert result.status == 3 and first["verdict"] == "invalid" and "cannot be read" in first["reason"]
    assert second["verdict"] in ("shifted", "novel")


def test_evaluate(files):
    sets = ("--known", "test", "--novel", "near/digits=novel")
    result = run("evaluate", "g.safetensors", *MODEL, *sets, "--out", "r.html", "--json", "r.json")
    auroc = json.loads(Path("r.json").read_text())["classic"]["sets"]["near/digits"]["auroc"]
    assert auroc > 0.85 and f"{100 * auroc:.1f}" in result.out and "near/digits" in Path("r.html").read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (FIT, "out of order"),
        (FIT[:6] + FIT[8:], "--holdout"),
        ((*FIT[:7], "train", *FIT[8:], "--classes", ",".join(NAMES[:6])), "holdout is the training data"),
        ((*FIT, "--detector", "knn,k=many"), "whole number"),
        ((*FIT, "--out", "weights.pt"), "would replace"),
        ((*FIT, "--out", "nowhere/g"), "folder that exists"),
        ((*FIT, "--model", "absent:build"), "Cannot import"),
        ((*FIT, "--model", "oodscope.models.networks:lenet5"), "do not fit"),
        ((*FIT, "--weights", "absent.pt"), "no weights file"),
        ((*FIT, "--device", "abacus"), "--device cpu"),
        (("check", "g.safetensors", "test", *MODEL[:2]), "another model"),
        (("check", "g.safetensors", "test"), "--model"),
        (("check", "weights.pt", "test"), "not an oodscope guard"),
        (("check", "g.safetensors", "absent", *MODEL), "no file or folder"),
        (("benchmark", "digits", "--data", "."), "lacks mnist-train.npz"),
    ],
)
def test_errors_name_the_cause_and_write_nothing(files, words, message):
    before = {path: path.stat().st_mtime_ns for path in files.iterdir()}
    result = run(*words)
    assert result.status == 1 and message in result.err and result.out == ""
    assert {path: path.stat().st_mtime_ns for path in files.iterdir()} == before


def test_detectors_lists_them_all():
    assert set(REGISTRY) <= {line.split()[0] for line in run("detectors").out.splitlines() if line.strip()}


@pytest.mark.parametrize("words", [["--help"], ["fit", "--help"]])
def test_help_imports_nothing_heavy(words):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "oodscope", *words], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage" in result.stdout and not imported & {"torch", "numpy", "rich"}


def test_the_demo_runs_from_a_built_wheel(tmp_path):
    project = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=project, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)  # `-m` puts this copy first on the path
    demo = subprocess.run([sys.executable, "-m", "oodscope", "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert demo.returncode == 0 and "digits 6-9" in demo.stdout and (tmp_path / "oodscope-demo/report.html").is_file()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        suggested = run(*shlex.split(demo.stderr.splitlines()[-1])[1:])
    assert np.mean([row["verdict"] == "novel" for row in rows_of(suggested.out)]) > 0.5
