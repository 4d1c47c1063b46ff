"""`oodscope.audit`, its classifier, its commands and its study."""

import io
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from command import run
from sklearn.datasets import load_digits, load_wine, make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import cross_val_predict
from synthetic import clusters, tickets
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import oodscope
from oodscope import Features, OodscopeError, RobustClassifier
from oodscope.label_noise import spaces
from oodscope.label_noise.planting import flip_noise, uniform_noise
from oodscope.studies.papers import noisy_labels

DOCS = Path(__file__).parents[1] / "docs"


def noisy(rows=400, rate=0.2, **shape):
    features = clusters(rows, **shape)
    return features.embedding, uniform_noise(features.labels, rate).numpy(), features.labels.numpy()


def precision(found, truth):
    return average_precision_score(found.label != truth, found.suspicion)


@pytest.fixture
def spoiled(digits):
    images, truth = digits["train"]
    return images, uniform_noise(truth, 0.3)


@pytest.mark.parametrize(("count", "width", "classes"), [(40, 5, 3), (15, 30, 3), (30, 2, 6)])
def test_left_out_scores_are_those_of_a_refit(count, width, classes):
    labels = torch.cat([torch.arange(count - 1) % (classes - 1), torch.tensor([classes - 1])])  # one class of one row
    space = spaces.spaces_of(torch.randn(count, width) + labels[:, None])[0]
    found = spaces.LeftOut(space, labels, classes).scores(slice(None))
    points = space.points.double()
    ridges = space.scales.double() ** -2 - points.square().mean(dim=0)
    for row in range(count):
        others, members = points[torch.arange(count) != row], torch.eye(classes)[labels[torch.arange(count) != row]]
        sizes = members.sum(dim=0).double()[:, None] + spaces.PRIOR_ROWS
        means = members.double().T @ others / sizes
        within = (others.T @ others - means.T @ (sizes * means)) / count + ridges.diag()
        offsets = points[row] - means
        expected = -(offsets @ within.inverse() * offsets).sum(dim=1) / 2
        torch.testing.assert_close(found[row].double(), expected, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(("spoil", "rate"), [(uniform_noise, 0.1), (uniform_noise, 0.6), (flip_noise, 0.35)])
def test_beats_cross_validated_probabilities_and_knows_the_rate(spoil, rate):
    rows, truth = load_digits(return_X_y=True)
    labels = spoil(torch.tensor(truth), rate).numpy()
    found = oodscope.audit(None, (rows, labels))
    chances = cross_val_predict(LogisticRegression(tol=1e-2), rows / 16, labels, cv=3, method="predict_proba")
    assert precision(found, truth) > max(0.97, average_precision_score(labels != truth, -chances[range(1797), labels]))
    assert found.suspicion.mean() == pytest.approx(rate, abs=0.03)
    assert (found.suggested_label == truth).mean() > 0.9 and (found.classifier.predict(rows) == truth).mean() > 0.9


def test_right_labels_are_left_alone():
    assert not oodscope.audit(None, clusters(600)).flagged.any()


def test_classes_need_not_be_straight():
    rows, truth = make_moons(600, noise=0.1, random_state=0)
    assert precision(oodscope.audit(None, (rows, uniform_noise(torch.tensor(truth), 0.1))), truth) > 0.98


def test_a_model_that_memorised_its_labels(digits, spoiled):
    model = oodscope.train(oodscope.network("mlp", width=96), spoiled, epochs=30, rate=0.01, batch_size=64)
    (test, answers), before = digits["test"], {name: part.clone() for name, part in model.state_dict().items()}
    assert (model(spoiled[0]).argmax(dim=1) == spoiled[1]).float().mean() > 0.95
    found = oodscope.audit(model, spoiled)
    assert precision(found, digits["train"][1].numpy()) > 0.95 and found.flagged.mean() == pytest.approx(0.3, abs=0.04)
    own_errors = int((model(test).argmax(dim=1) != answers).sum())
    assert (found.classifier.predict(test) != answers.numpy()).sum() < own_errors / 2
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_models_answers_play_no_part():
    rows, labels, _ = noisy()
    never_last = torch.eye(4)[labels.clip(max=2)]
    found = oodscope.audit(None, Features(rows, never_last, labels))
    np.testing.assert_array_equal(found.suspicion, oodscope.audit(None, (rows, labels)).suspicion)
    assert 3 in found.classifier.predict(rows)


def test_logits_alone_will_do():
    features, (_, labels, truth) = clusters(400), noisy()
    found = oodscope.audit(None, Features(logits=features.logits, labels=labels))
    assert (found.classifier.predict(Features(logits=features.logits)) == truth).mean() > 0.99


@pytest.mark.parametrize("names", [["d", "c", "=b", "a"], [1, 2, 3, 4], [-5, 0, 7, 900]])
def test_labels_come_back_as_they_were_given(names, tmp_path):
    (rows, labels, truth), names = noisy(), np.array(names)
    found = oodscope.audit(None, (rows, names[labels]))
    found.classifier.save(tmp_path / "c")
    assert (found.suggested_label == names[truth]).mean() > 0.99
    assert (RobustClassifier.load(tmp_path / "c").predict(rows) == names[truth]).mean() > 0.99


@pytest.mark.parametrize("flaw", ["dead", "repeated", "units", "half", "offset", "wild", "few rows"])
def test_awkward_features(flaw):
    rows, labels, truth = noisy(80, width=120) if flaw == "few rows" else noisy()
    if flaw == "wild":
        rows[3] = 1e9
    rows = {
        "dead": torch.cat([rows, torch.zeros(len(rows), 3)], dim=1),
        "repeated": rows.repeat(1, 2),
        "units": rows * torch.logspace(-6, 6, rows.shape[1]),
        "half": rows.half(),
        "offset": rows.double() + 1e9,
    }.get(flaw, rows)
    found = oodscope.audit(None, (rows, labels))
    assert precision(found, truth) > 0.9 and (found.classifier.predict(rows) == truth).mean() > 0.9


@pytest.mark.parametrize("scale", [0, 1])
@pytest.mark.parametrize("classes", [2, 5])
def test_features_that_say_nothing_accuse_hardly_any_label(scale, classes):
    rows = 1 + scale * torch.randn(500, 3)
    found = oodscope.audit(None, (rows, np.arange(500) % classes))
    assert found.flagged.mean() < 0.02 and found.suspicion.mean() < 0.3 and "TOO WEAK" in str(found)
    assert np.isfinite(found.classifier.probabilities(rows)).all()


def test_a_thousand_classes():
    truth = torch.arange(4000) % 1000
    found = oodscope.audit(None, (3 * torch.randn(1000, 24)[truth] + torch.randn(4000, 24), uniform_noise(truth, 0.2)))
    assert precision(found, truth.numpy()) > 0.95


def test_empty_and_one_row_classes():
    features = clusters(400)
    rows, labels = features.embedding, np.array(["a", "b", "c", "d"], dtype="U9")[features.labels]
    labels[:2], rows[1] = ["typo", "rare"], -rows[2:6].sum(dim=0)
    found = oodscope.audit(None, (rows, labels), classes=["a", "b", "c", "d", "none", "rare", "typo"])
    assert found.suggested_label[:2].tolist() == ["a", "rare"] and found.flagged.sum() == 1
    assert re.search(r"Small classes +rare \(1\), typo \(1\).*Empty classes +none", str(found), re.DOTALL)
    assert found.classifier.predict(rows[:2]).tolist() == ["a", "rare"]


def test_named_classes_gather_spellings_and_expose_strays():
    features = clusters(400)
    labels = np.array(["ant", "bee", "cat", "dog"], dtype="U9")[features.labels]
    labels[2:160:4], labels[1] = "Cat", "beee"
    found = oodscope.audit(None, (features.embedding, labels), classes=["ant", "bee", "cat", "dog"])
    assert found.flagged.nonzero()[0].tolist() == [1] and (found.suspicion[1], found.suggested_label[1]) == (1, "bee")
    assert found.classifier.classes.tolist() == ["ant", "bee", "cat", "dog"] and "Not classes  beee" in str(found)
    with pytest.raises(OodscopeError, match="Most labels"):
        oodscope.audit(None, (features.embedding, labels), classes=["ant", "elk"])


@pytest.mark.parametrize("kind", [int, str])
@pytest.mark.parametrize(
    ("values", "classes", "judged"),
    [([-1, 0, 1, 2], None, 75), ([-1, 0, 1], None, 100), ([-1, 1], None, 100), ([-1, 0, 1], ["no", "yes"], 66)],
)
def test_minus_one_is_no_label_unless_it_is_on_a_scale(values, classes, judged, kind):
    features = clusters(100, classes=len(values))
    found = oodscope.audit(None, (features.embedding, np.array(values).astype(kind)[features.labels]), classes=classes)
    assert (found.reason == "").sum() == judged and not found.flagged.any()


def test_every_stored_layer_is_read():
    rows, labels, truth = noisy()
    stored = Features(labels=labels, layers={"first": rows, "second": torch.randn(400, 3)})
    assert precision(oodscope.audit(None, stored), truth) > 0.99
    with pytest.raises(OodscopeError, match="parts of a model"):
        oodscope.audit(None, stored, layers="first")


def test_both_commands_write_the_names_given(tmp_path):
    data, saved = tmp_path / "data.npz", tmp_path / "c.safetensors"
    np.savez(data, embedding=clusters(100).embedding, labels=clusters(100).labels)
    for words in (("audit", data, "--classes", "a,b,c,d", "--classifier", saved), ("classify", saved, data)):
        assert set(pd.read_csv(io.StringIO(run(*words).out)).label) == set("abcd")
        assert "writes CSV" in run(*words, "--out", tmp_path / "out.parquet").err


def test_invalid_and_unlabelled_rows_keep_their_place():
    rows, labels, _ = noisy()
    labels = labels.astype(str)
    rows[2, 0], labels[5] = torch.nan, ""
    found, rest = oodscope.audit(None, (rows, labels)), np.delete(np.arange(400), [2, 5])
    assert found.reason[[2, 5]].tolist() == ["holds NaN or infinity", "has no label"]
    assert found.ranking[-2:].tolist() == [2, 5] and np.isnan(found.suspicion[[2, 5]]).all()
    np.testing.assert_array_equal(found.suspicion[rest], oodscope.audit(None, (rows[rest], labels[rest])).suspicion)
    assert found.classifier.predict(rows)[2] == "" and np.isnan(found.classifier.probabilities(rows)[2]).all()


@pytest.mark.parametrize(
    ("labels", "message"),
    [(None, "needs labels"), ([7] * 40, "label 7.*two classes"), (range(40), "40 different"), ([0, 1], "at least 10")],
)
def test_hopeless_labels_are_refused(labels, message):
    with pytest.raises(OodscopeError, match=message):
        oodscope.audit(None, Features(torch.randn(len(labels or range(40)), 3), labels=labels and list(labels)))


def test_rows_follow_the_dataset_whatever_the_loader(model, spoiled):
    dataset = TensorDataset(*spoiled)
    found = oodscope.audit(model, DataLoader(dataset, 64, shuffle=True, drop_last=True), unseen=True)
    np.testing.assert_array_equal(found.label, spoiled[1])
    assert list(found.classifier.ensemble.heads) == ["embedding"]
    with pytest.raises(OodscopeError, match="sampler of its own"):
        oodscope.audit(model, DataLoader(dataset, 64, sampler=SubsetRandomSampler(range(99))))


def test_the_saved_classifier_knows_its_model(model, digits, spoiled, tmp_path):
    classifier, (test, _), path = oodscope.audit(model, spoiled).classifier, digits["test"], tmp_path / "c"
    classifier.save(path)
    np.testing.assert_array_equal(
        RobustClassifier.load(path, model).probabilities(test), classifier.probabilities(test)
    )
    stored = oodscope.extract(model, test, layers="late")
    np.testing.assert_array_equal(RobustClassifier.load(path).predict(stored), classifier.predict(test))
    with pytest.raises(OodscopeError, match="needs its model"):
        RobustClassifier.load(path).predict(test)
    with pytest.raises(OodscopeError, match="another shape"):
        classifier.predict(Features(stored.embedding))
    model.head.bias.data += 1
    with pytest.raises(OodscopeError, match="another model"):
        RobustClassifier.load(path, model)


class Stream:
    """It can be read again, but nothing says in what order."""

    def __init__(self, batch):
        self.batch = batch

    def __iter__(self):
        yield self.batch


@pytest.mark.parametrize("once", [False, True])
def test_the_page_shows_the_top_inputs(once, model, spoiled, tmp_path):
    found = oodscope.audit(model, Stream(spoiled) if once else spoiled, unseen=True, classes=["<b>", *"bcdef"])
    found.write_html(tmp_path / "page.html", shown=7)
    page = (tmp_path / "page.html").read_text()
    assert [int(row) for row in re.findall(r"<div>row (\d+)</div>", page)] == found.ranking[:7].tolist()
    assert page.count("data:image/png") == (0 if once else 7) and "<b>" not in page and "&lt;b&gt;" in page


def test_commands_on_a_table(tmp_path):
    wine, data, saved = load_wine(as_frame=True).frame, tmp_path / "wine.csv", tmp_path / "c.safetensors"
    truth = np.array(["=red", "white", "rosé"])[wine.pop("target")]
    wine["label"] = np.where(np.isin(np.arange(178), [0, 170]), "white", truth)
    wine.loc[9, "ash"] = np.nan
    wine.to_csv(data, index=False)
    result = run("audit", data, "--report", tmp_path / "page.html", "--classifier", saved)
    listed = pd.read_csv(io.StringIO(result.out))
    assert result.status == 3 and "column ash" in result.err and listed.row.iloc[-1] == 9
    assert dict(zip(listed.row[:2], listed.suggested_label[:2], strict=True)) == {0: "'=red", 170: "rosé"}
    assert "alcohol = 14.23" in (tmp_path / "page.html").read_text()
    assert run("classify", saved, data, "--out", tmp_path / "out.csv").status == 3
    assert (pd.read_csv(tmp_path / "out.csv").label.str.lstrip("'") == truth).mean() > 0.98
    assert "would replace" in run("audit", data, "--out", data).err


def test_the_guide(tmp_path, monkeypatch, model, spoiled, digits):
    guide = (DOCS / "label-noise.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(tickets("billing", "delivery")[:60], columns=["text", "label"])
    table.loc[0, "label"] = "delivery"
    table.to_csv("tickets.csv", index=False)
    table[["text"]][:3].to_csv("new.csv", index=False)
    for line in re.search(r"```sh\n(.*?)```", guide, re.DOTALL)[1].splitlines():
        result = run(*shlex.split(line)[1:])
        assert result.status == 0, result.err
    assert pd.read_csv(io.StringIO(result.out)).label.tolist() == ["billing"] * 3
    assert pd.read_csv("suspects.csv").input[0] == table.text[0] and table.text[0] in Path("suspects.html").read_text()
    names = {"model": model, "train": spoiled, "holdout": digits["holdout"], "inputs": digits["test"][0]}
    guide += (DOCS / "papers" / "rog.md").read_text(encoding="utf-8")
    for code in re.findall(r"```python\n(.*?)```", guide, re.DOTALL):
        exec(code, names)


def test_the_study_runs(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(noisy_labels, "PICTURED_ROWS", 40)
    for name, others in (("MNIST", noisy_labels.OTHERS[1:]), ("CIFAR-10", [])):
        noises = [("uniform", 0.0), ("uniform", 0.4), *others]
        small = replace(noisy_labels.SETTINGS["small"][name], noises=noises, rows=300 if others else 60)
        monkeypatch.setitem(noisy_labels.SETTINGS["small"], name, small)
    result = run("reproduce", "noisy-labels", "--data", tiny_data, "--epochs", 1, "--seed", 0, "--out", tmp_path)
    assert result.status == 0, result.err
    found = json.loads((tmp_path / "results.json").read_text())
    assert found["results"]["MNIST"]["uniform 40%"][0]["audit precision"] > 0.7
    assert all("inconclusive" in claim["verdict"] for claim in found["claims"] if "CIFAR" in claim["text"])
