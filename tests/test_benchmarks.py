"""`oodscope benchmark` and `oodscope reproduce full-spectrum`, their data sources and their cache."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from command import run
from PIL import Image
from sklearn.datasets import load_wine
from sklearn.metrics import roc_auc_score

import oodscope
from oodscope import OodscopeError
from oodscope.data.image_lists import read_image_list
from oodscope.models.extractor import Extractor
from oodscope.models.networks import demo_network
from oodscope.perturb.corruptions import CORRUPTIONS
from oodscope.report.tables import Table
from oodscope.studies.benchmarks import running
from oodscope.studies.benchmarks.scoring import Run
from oodscope.studies.cache import Cache
from oodscope.studies.lab import Lab
from oodscope.studies.papers._full_spectrum_claims import auroc
from oodscope.studies.presets import CIFAR10, MNIST, PRESETS
from oodscope.studies.report import FAILS, HOLDS, INCONCLUSIVE, judge
from oodscope.studies.shelf import Shelf

OWN = """
title = "Small digits"
model = "mlp,width=32"
train = "train.npz"
holdout = "holdout.npz"
known = "test.npz"
shifted.faded = "faded.npz"

[novel.near]
others = "benchmark_imglist/mnist/test_others.txt"

[training]
epochs = 6
"""


def write_list(root, folder, name, images, labels, images_folder="images_classic"):
    for part in (folder, f"{images_folder}/{name}"):
        (root / part).mkdir(parents=True, exist_ok=True)
    for row, image in enumerate(images):
        Image.fromarray(image).save(root / images_folder / name / f"{row}.png")
    (root / folder / f"{name}.txt").write_text("".join(f"{name}/{row}.png {y}\n" for row, y in enumerate(labels)))
    return root / folder / f"{name}.txt"


def pixels(images):
    return (images[:, 0] * 255).round().byte().numpy()


@pytest.fixture
def own(digits, tmp_path):
    for name in ("train", "holdout", "test"):
        np.savez(tmp_path / f"{name}.npz", images=pixels(digits[name][0]), labels=digits[name][1])
    np.savez(tmp_path / "faded.npz", images=pixels(digits["test"][0] * 0.8), labels=digits["test"][1])
    write_list(tmp_path, "benchmark_imglist/mnist", "test_others", pixels(digits["novel"][0][:60]), [-1] * 60)
    (tmp_path / "own.toml").write_text(OWN)
    return tmp_path / "own.toml"


def results(*words, out):
    done = run(*words, "--out", out)
    assert done.status == 0, done.err
    return json.loads((out / "results.json").read_text()), done


def test_an_own_benchmark_gives_scikit_learns_figures(own, tmp_path):
    saved, done = results("benchmark", own, "--seed", 3, out=tmp_path / "out")
    folder, (found,) = own.parent, saved["runs"]
    model = oodscope.train("mlp,width=32", folder / "train.npz", epochs=6, seed=3)
    sets = [folder / "test.npz", folder / "faded.npz", folder / "images_classic"]
    known, faded, others = (-oodscope.extract(model, each).logits.logsumexp(dim=1) for each in sets)
    for protocol, pool in (("classic", known), ("full-spectrum", torch.cat([known, faded]))):
        expected = roc_auc_score([0] * len(pool) + [1] * 60, torch.cat([pool, others]))
        assert found[protocol]["energy"]["means"]["near"]["auroc"] == pytest.approx(expected, abs=1e-4)
        assert (
            f"{100 * expected:.1f}" in done.out and f"{100 * expected:.1f}" in (tmp_path / "out/results.md").read_text()
        )
    assert {"auto", "odin", "sem", "knn"} <= found["classic"].keys() and found["accuracy"]["known"] > 0.85
    settings = saved["settings"]
    assert settings["seeds"] == [3] and settings["test_rows"] == {"known": 283, "faded": 283, "near/others": 60}
    assert "1×8×8" in settings["preprocessing"][0] and "epochs=6" in settings["trainings"][0]


def test_an_interrupted_benchmark_keeps_its_finished_parts(own, tmp_path, monkeypatch):
    words = ("benchmark", own, "--detector", "knn,k=3", "--recipe", "plain", "--recipe", "source-awareness")
    words, measure = (*words, "--cache", tmp_path / "cache"), running.measure

    def interrupted(lab, problem, detectors, label, *rest):
        if label != "plain":
            raise KeyboardInterrupt
        return measure(lab, problem, detectors, label, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(running, "measure", interrupted)
        assert run(*words, "--out", tmp_path / "out").status != 0
    partial = json.loads((tmp_path / "out/results.json").read_text())
    whole, done = results(*words, out=tmp_path / "out")
    assert (partial["settings"]["finished_runs"], whole["settings"]["finished_runs"]) == ("1 of 2", "2 of 2")
    assert whole["runs"][0] == partial["runs"][0] and done.err.count("Reading the set known") == 1


def test_cached_features_follow_the_model_the_data_and_the_preprocessing(model, digits, tmp_path, monkeypatch):
    lab, rows, call = Lab(Shelf(tmp_path), cache=Cache(tmp_path)), [], Extractor.__call__
    monkeypatch.setattr(Extractor, "__call__", lambda self, inputs: rows.append(len(inputs)) or call(self, inputs))
    inputs, path = digits["test"][0][:50].clone(), tmp_path / "inputs.npz"

    def extracted(network, data, **options):
        rows.clear()
        found, fresh = lab.features(network, data, **options), 50 in rows
        torch.testing.assert_close(found.logits, oodscope.extract(network, data, **options).logits)
        return fresh

    assert extracted(model, inputs) and not extracted(model, inputs.clone())
    assert extracted(demo_network(), inputs)
    assert extracted(model, inputs, preprocess=lambda x: x / 2) and extracted(model, inputs, preprocess=lambda x: x / 3)
    inputs[49, 0, 0, 0] += 0.5
    assert extracted(model, inputs)
    for change in (0, 1):
        np.savez(path, inputs=inputs + change)
        os.utime(path, (change, change))
        assert extracted(model, path) and not extracted(model, path)


def test_an_edited_network_is_trained_again(own, tmp_path):
    own.write_text(OWN.replace("mlp,width=32", "net:Net").replace("epochs = 6", "epochs = 6\nrate = 0.05"))
    code = "from torch import nn\nclass Net(nn.Sequential):\n  def __init__(self): super().__init__(nn.Linear(64, 6))\n"
    for sign in ("", "-"):
        (tmp_path / "net.py").write_text(f"{code}  def forward(self, x): return super().forward({sign}x.flatten(1))\n")
        saved, _ = results("benchmark", own, "--detector", "msp", out=tmp_path / "out")
        assert saved["runs"][0]["accuracy"]["known"] > 0.9 and saved["settings"]["benchmark_file"]["model"] == "net:Net"


def test_a_table_without_a_model_is_scaled_and_gets_a_classifier(tmp_path):
    wine = load_wine(as_frame=True).frame
    wine["target"] = np.array(["barolo", "grignolino", "barbera"])[wine.target]
    known = wine[wine.target != "barbera"]
    for name, rows in {
        "train": known[::2],
        "test": known[1::2],
        "new": wine[wine.target == "barbera"].assign(note="new"),
    }.items():
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "wine.toml").write_text('train = "train.csv"\nknown = "test.csv"\nnovel.barbera = "new.csv"')
    (found,) = results("benchmark", tmp_path / "wine.toml", out=tmp_path / "out")[0]["runs"]
    assert found["accuracy"]["known"] > 0.9 and found["classic"]["mahalanobis"]["means"]["all"]["auroc"] > 0.95
    assert "msp" in found["classic"] and "full-spectrum" not in found


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"faded.npz"', '"absent.npz"', "absent.npz, which does not exist"),
        ('known = "test.npz"', "", "lacks `known`"),
        ("holdout =", "hold_out =", "not 'hold_out'"),
        ("epochs = 6", "epoch = 6", "not 'epoch'"),
        ("epochs = 6", "epochs = 0", "epochs must be"),
        ("epochs = 6", 'optimiser = "sgd"\nrate = 1e9', "diverged"),
        ('"train.npz"', "train.npz", "not valid TOML"),
        ('"train.npz"', "7", "`train` cannot be 7"),
        ("shifted.faded", "shifted.known", "a name of its own"),
    ],
)
def test_a_bad_benchmark_file_is_named(own, old, new, message):
    own.write_text(OWN.replace(old, new))
    result = run("benchmark", own, "--out", own.parent / "out")
    assert result.status == 1 and message in result.err and not (own.parent / "out").exists()


def test_an_unreadable_image_is_named(own):
    (own.parent / "images_classic/test_others/17.png").write_text("not a picture")
    result = run("benchmark", own)
    assert result.status == 1 and "17.png cannot be read" in result.err


@pytest.mark.parametrize("line", ["a/1.png", "a/1.png cat", "/a/1.png 0", "a/1.png 1.5", "a/1.png -2"])
def test_a_bad_line_of_a_list_is_named(line, tmp_path):
    (tmp_path / "list.txt").write_text(f"a/0.png 0\n\n{line}\n")
    with pytest.raises(OodscopeError, match=r"Line 3 of .*list.txt"):
        read_image_list(tmp_path / "list.txt", tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_as_people_save_it(encoding, tmp_path):
    (tmp_path / "a b.png").touch()
    (tmp_path / "list.txt").write_bytes("a b.png\t3 \r\n\r\nc\\d.png  -1".encode(encoding))
    files, labels = read_image_list(tmp_path / "list.txt", tmp_path)
    assert files == [tmp_path / "a b.png", tmp_path / "c/d.png"] and labels.tolist() == [3, -1]


@pytest.mark.parametrize("source", ["npz", "imglist/digits", "benchmark_imglist/mnist", "torchvision"])
def test_every_source_gives_the_same_set(source, tmp_path):
    images, labels = np.random.default_rng(0).integers(256, size=(10, 28, 28), dtype=np.uint8), np.arange(10)
    if source == "npz":
        np.savez(tmp_path / "mnist-test.npz", images=images, labels=labels)
    elif source == "torchvision":
        (raw := tmp_path / "torchvision/MNIST/MNIST/raw").mkdir(parents=True)
        for split in ("train", "t10k"):
            (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 10, 28, 28) + images.tobytes())
            (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 10) + bytes(range(10)))
    else:
        write_list(tmp_path, source, "test_mnist", images, labels, "images" if "digits" in source else "images_classic")
    found, truth = Shelf(tmp_path).images("mnist", MNIST.form, 7)
    assert len(truth.unique()) == 7 and torch.allclose(found[:, 0], torch.tensor(images)[truth] / 255, atol=1e-6)


def test_missing_sets_are_named_together(tmp_path):
    np.savez(tmp_path / "usps-test.npz", images=np.zeros((1, 16, 16), np.uint8))
    message = run("benchmark", "digits", "--data", tmp_path).err
    assert all(word in message for word in ("mnist-train.npz", "svhn-test.npz", "--download")) and "usps" not in message


def test_corrupted_copies_stand_in_and_say_so(tiny_data):
    shelf = Shelf(tiny_data)
    (clean, labels), (copies, truth) = (shelf.images(name, CIFAR10.form) for name in ("cifar10", "cifar10c"))
    assert torch.equal(labels, truth) and torch.equal(copies, shelf.images("cifar10c", CIFAR10.form)[0])
    assert (
        torch.cdist(*(each.flatten(1) for each in (copies, clean))).argmin(dim=1).eq(torch.arange(120)).float().mean()
        > 0.85
    )
    assert "generated here" in shelf.used["cifar10c"][1] and not shelf.used["cifar10"][1]
    for name, corrupt in CORRUPTIONS.items():
        mild, severe = ((corrupt(clean, severity) - clean).abs().mean() for severity in (0.2, 1.0))
        assert 0 < mild < severe, name


@pytest.mark.parametrize("task", PRESETS["paper"].values(), ids=PRESETS["paper"])
def test_the_paper_presets_take_a_step(task):
    inputs = torch.rand(2, task.form.channels, task.form.side, task.form.side)
    model = oodscope.train(task.network, (inputs, [0, 1]), **{**task.training, "epochs": 1})
    assert model(inputs).shape == (2, 2)


def test_a_weighted_pool_is_the_pool_with_repeated_rows():
    random = np.random.default_rng(0)
    scores = {name: random.normal(mean, size=40) for mean, name in enumerate(("known", "shifted", "near/new"))}
    pool = np.concatenate([scores["known"], *[scores["shifted"]] * 3, scores["near/new"]])
    found = auroc(Run("plain", 0, ["known", "shifted"], scores={"d": scores}), "d", "near", {"known": 1, "shifted": 3})
    assert found == pytest.approx(roc_auc_score([0] * 160 + [1] * 40, pool))


@pytest.mark.parametrize(
    ("gains", "margin", "verdict"),
    [([3, 4, 5], 1, HOLDS), ([-3, -4], 1, FAILS), ([0.5], 1, INCONCLUSIVE), ([0.1, 0.2, 9], 0, INCONCLUSIVE)],
)
def test_a_claim_is_judged_against_its_spread(gains, margin, verdict):
    assert judge(gains, margin) == verdict


def test_names_stay_text_in_markdown():
    text = Table("# t", ("a|b",), [("<img src=x>\n[c](d)",)]).markdown()
    assert text == "**\\# t**\n\n| a\\|b |\n| --- |\n| \\<img src=x\\> \\[c\\](d) |"


def test_the_full_spectrum_study(tiny_data, tmp_path):
    saved, _ = results("reproduce", "full-spectrum", "--data", tiny_data, "--epochs", 1, "--seed", 0, out=tmp_path)
    verdicts = {claim["text"]: claim["verdict"] for claim in saved["claims"]}
    assert "under 80%" in verdicts["SEM leads on near sets: OBJECTS"]
    assert saved["benchmarks"]["digits"][0]["classic"]["style"]["means"]["far"]["auroc"] > 0.99
    assert "Places365" in saved["settings"]["sets"]["places"]["substitute"]
    page = Path(tmp_path / "report.html").read_text()
    assert "clinical use" in page and page.count("data:image/svg+xml") == len(list(tmp_path.glob("*.svg"))) == 4
