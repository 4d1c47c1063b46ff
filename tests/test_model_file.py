"""Reference networks, and the file that training writes and `fit` opens."""

import csv
import io
import json

import numpy as np
import pytest
import torch
import torchvision
from command import run
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from sklearn.datasets import load_wine
from synthetic import assert_same_findings

import oodscope
from oodscope import OodscopeError, storage
from oodscope.models.networks import demo_network, lenet5, mlp, resnet18
from oodscope.models.opening import import_name

NAMES = np.array(["zero", "one", "two", "three", "four", "five"])
OWN = "oodscope.models.networks:demo_network"


def size(model):
    return sum(weight.numel() for weight in model.parameters())


@pytest.fixture
def files(digits, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("train", "holdout", "test"):
        np.savez(f"{name}.npz", images=digits[name][0][:, 0], labels=NAMES[digits[name][1]])


def test_the_reference_networks_have_the_published_sizes():
    with torch.device("meta"):
        assert size(lenet5((1, 28, 28))) == 61_706
        assert size(mlp()) == 785 * 256 + 2 * 257 * 256 + 257 * 10
        assert size(resnet18()) == 11_173_962
        assert size(resnet18((3, 224, 224), 1000)) == size(torchvision.models.resnet18())


@pytest.mark.parametrize(
    "model", [["mlp,width=64"], ["resnet18,width=8", "--epochs", 3], [OWN, "--mean", "0.3", "--std", "0.4"]]
)
def test_train_then_fit_then_check(model, files, digits):
    assert run("train", "train.npz", "--out", "m.safetensors", "--model", *model).status == 0
    named = ("--model", OWN, "--weights", "m.safetensors") if model[0] == OWN else ("--model", "m.safetensors")
    assert run("fit", "train.npz", "--holdout", "holdout.npz", "--out", "g.safetensors", *named).status == 0
    rows = list(csv.DictReader(io.StringIO(run("check", "g.safetensors", "test.npz", *named).out)))
    assert np.mean([row["label"] for row in rows] == NAMES[digits["test"][1]]) > 0.9

    loaded = oodscope.load_model("m.safetensors", demo_network() if model[0] == OWN else None)
    assert [loaded.classes[index] for index in loaded(digits["test"][0]).argmax(dim=1)] == [r["label"] for r in rows]
    assert oodscope.load("g.safetensors", loaded).check(digits["test"][0]).verdict.tolist() == [
        r["verdict"] for r in rows
    ]


def test_the_file_is_the_returned_model_and_knows_its_images(digits, tmp_path):
    path = tmp_path / "m.safetensors"
    trained = oodscope.train("mlp,width=32", digits["train"], out=path)
    torch.testing.assert_close(load_file(path), dict(trained.network.state_dict()), rtol=0, atol=0)
    guards = [oodscope.fit(model, digits["train"], digits["holdout"]) for model in (trained, path)]
    assert_same_findings(*(guard.check(digits["test"]) for guard in guards))
    large = [
        Image.fromarray((image[0] * 255).byte().numpy()).resize((40, 40), 0).convert("RGB")
        for image in digits["test"][0]
    ]
    assert (oodscope.extract(path, large).logits.argmax(dim=1) == digits["test"][1]).float().mean() > 0.85


@pytest.mark.parametrize(("name", "asked", "side"), [("convnet", 16, 16), ("mlp", 12, 12), ("lenet5", None, 28)])
def test_a_reference_network_is_built_for_the_image_size(name, asked, side, photos, tmp_path):
    for number, (image, label) in enumerate(photos):
        (tmp_path / label).mkdir(exist_ok=True)
        image.save(tmp_path / label / f"{number}.jpg")
    trained = oodscope.train(name, tmp_path, epochs=1, image_size=asked)
    assert trained.adapter(None).image_shape == (3, side, side)


def test_training_on_from_a_file_keeps_its_classes_and_scaling(files, digits):
    first = oodscope.train("mlp,width=32", "train.npz", out="first.safetensors")
    some = digits["train"][1] < 3
    data = digits["train"][0][some], NAMES[digits["train"][1][some]]
    oodscope.train("first.safetensors", data, epochs=1, rate=1e-5, out="second.safetensors")
    second = oodscope.load_model("second.safetensors")
    assert (second.classes, second.preprocess) == (first.classes, first.preprocess)
    assert 0 < (second(data[0]) - first(data[0])).abs().max() < 0.1


def test_a_model_of_a_table_knows_its_columns(tmp_path):
    wine = load_wine(as_frame=True).frame
    trained = oodscope.train("mlp,width=16", wine, out=tmp_path / "m.safetensors")
    found = oodscope.extract(tmp_path / "m.safetensors", wine[wine.columns[::-1]])
    torch.testing.assert_close(found.logits, trained(torch.tensor(wine.values[:, :-1]).float()))


def test_a_very_thin_resnet_trains():
    model = oodscope.train("resnet18,width=4", (torch.rand(16, 3, 28, 28), torch.arange(16) % 2), epochs=1)
    assert model(torch.rand(1, 3, 28, 28)).isfinite().all()


def test_two_files_of_one_name_are_two_models(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "model.py").write_text(f"build = {folder!r}")
    assert [import_name(f"{tmp_path / folder / 'model.py'}:build") for folder in "ab"] == ["a", "b"]


def test_what_a_file_cannot_hold_is_asked_for(digits, tmp_path):
    path = tmp_path / "m.safetensors"
    oodscope.train(demo_network(), digits["train"], epochs=1, preprocess=torch.sqrt, out=path)
    with pytest.raises(OodscopeError, match="preprocessing function"):
        oodscope.load_model(path, demo_network())
    with pytest.raises(OodscopeError, match="MODULE:CALLABLE"):
        oodscope.load_model(path, preprocess=torch.sqrt)
    with pytest.raises(OodscopeError, match="do not fit"):
        oodscope.load_model(path, demo_network(9), preprocess=torch.sqrt)
    scaled = oodscope.train("mlp,width=8", digits["train"], epochs=1)
    with pytest.raises(OodscopeError, match="Give no other"):
        oodscope.fit(scaled, digits["train"], digits["holdout"], preprocess=oodscope.Normalize(0.5, 0.5))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architecture": {"name": "os:system", "options": {}}}, "no network"),
        ({"input_shape": [10**6, 10**6]}, "do not fit"),
        ({"classes": None}, "damaged"),
    ],
)
def test_a_false_description_runs_and_allocates_nothing(change, message, digits, tmp_path):
    path = tmp_path / "m.safetensors"
    oodscope.train("mlp,width=8", digits["train"], epochs=1, out=path)
    with safe_open(path, "pt") as file:
        content = json.loads(file.metadata()["content"])
    storage.write_tensors(path, "model", content | change, load_file(path))
    with pytest.raises(OodscopeError, match=message):
        oodscope.load_model(path)


def test_the_command_will_not_overwrite_its_model(files):
    result = run("train", "train.npz", "--model", "m.safetensors", "--out", "m.safetensors")
    assert result.status == 1 and "would replace" in result.err
