"""Every command and Python block of the guides, run in order on files of the names that they use."""

import re
import shlex
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from command import run
from sklearn.datasets import load_wine
from synthetic import clusters, sound, tickets

import oodscope
from oodscope.detectors import REGISTRY
from oodscope.recipes import RECIPES

DOCS = Path(__file__).parents[1] / "docs"


def placed(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return name


@pytest.fixture
def workspace(tmp_path, monkeypatch, photos, digits, trained):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    pd.DataFrame(tickets("billing", "delivery"), columns=["text", "label"]).to_csv("tickets.csv", index=False)
    new = [text for text, _ in tickets("weather", "billing")[:20]]
    pd.DataFrame({"text": new}).to_csv("new.csv", index=False)
    Path("new.txt").write_text("\n".join(new))
    reviews = [
        (f"{word} film, {n} of them", label) for n in range(30) for label, word in enumerate(("awful", "superb"))
    ]
    pd.DataFrame(reviews, columns=["text", "label"]).to_csv("reviews.csv", index=False)
    for index, (image, label) in enumerate(photos):
        image.save(placed(f"photos/{label}/{index}.jpg" if index % 8 else f"new-photos/{index}.png"))
    for index in range(300):
        kind = ("hum", "chirp")[index % 2]
        soundfile.write(placed(f"sounds/{kind}/{index}.wav"), sound(kind, index), 16_000)
    soundfile.write(placed("new-sounds/hiss.flac"), sound("hiss", 0, 44_100), 44_100)
    for name in ("train", "holdout"):
        np.savez(f"{name}.npz", images=digits[name][0], labels=digits[name][1])
    np.savez("outliers.npz", images=digits["novel"][0])
    Path("my_model.py").write_text("from oodscope.models.networks import demo_network as build")
    torch.save(trained, "weights.pt")
    np.savez("embeddings.npz", embedding=clusters(300).embedding, labels=clusters(300).labels)
    np.save("new.npy", clusters(9, novel=True).embedding)
    wine = load_wine(as_frame=True).frame
    wine.to_csv("measurements.csv", sep=";", decimal=",")
    wine[:9].drop(columns="target").to_excel("new-measurements.xlsx")
    with mock.patch.dict(REGISTRY), mock.patch.dict(RECIPES):  # the examples define their own
        yield


def blocks_of(page):
    return re.findall(r"```(sh|python)\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_readme_and_the_file_format(model, digits, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = digits | {"model": model, "inputs": digits["test"][0]}
    for page in (DOCS.parent / "README.md", DOCS / "file-format.md"):
        (code,) = (code for language, code in blocks_of(page) if language == "python")
        exec(code, names)
    assert "'false_alarm': 0.05" in capsys.readouterr().out
    assert list(oodscope.load("guard.safetensors", model).check(names["inputs"]).verdict) == list(
        names["found"].verdict
    )


@pytest.mark.parametrize(
    "guide",
    [
        "text",
        "images",
        "audio",
        "embeddings",
        "training",
        "recipes",
        "detectors",
        "model-detectors",
        "architecture",
        "shift-robust",
    ],
)
def test_guide(guide, workspace):
    blocks = blocks_of(DOCS / f"{guide}.md")
    assert len(blocks) > 1
    for language, code in blocks:
        if language == "python":
            exec(code, {"__name__": guide})
            continue
        for line in code.splitlines():
            command, _, redirected = line.partition(" < ")
            words = shlex.split(command)
            result = run(*words[1:], stdin=Path(redirected).read_bytes() if redirected else b"")
            assert result.status == 0, (line, result.err)
            if words[1] == "fit" and "--model" not in words:
                assert float(re.search(r"accuracy ([\d.]+)%", result.out)[1]) > 90
    if guide in ("audio", "embeddings"):
        assert set(pd.read_csv("verdicts.csv").verdict) == {"novel"}
