"""Saved files that are damaged, or whose checksum is right though their content is not."""

import json

import numpy as np
import pytest
import torch
from fuzzing import assert_clear_errors, changed_files, damaged_bytes
from safetensors import safe_open
from safetensors.torch import load_file
from synthetic import assert_same_findings, clusters
from test_old_files import FIXTURES

import oodscope
from oodscope import storage
from oodscope.guard.findings import VERDICTS
from oodscope.models.opening import open_model

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGES = np.load(FIXTURES / "images-findings.npz")["inputs"][:-1:8]
ROWS = clusters(10, classes=5, width=8)


@pytest.fixture(scope="module")
def network():
    return oodscope.load_model(FIXTURES / "model.safetensors")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)  # thousands of files are written
    return tmp_path / "file.safetensors"


def assert_forgeries_fail_clearly(original, path, use, count=60):
    """A false value that is plausible cannot be told from a true one, so `use` asks only for a coherent result."""

    def attempt(parts):
        storage.write_tensors(path, kind, *parts)
        use(path)

    use(original)
    with safe_open(original, "pt") as file:
        kind, content = storage.kind_of(original), json.loads(file.metadata()["content"])
    tensors = {name: tensor.clone() for name, tensor in load_file(original).items()}
    assert_clear_errors(changed_files(content, tensors, count), attempt)


def use_guard(guard, inputs):
    found = guard.check(inputs)
    valid = found[found.verdict != "invalid"]
    assert len(found) == len(inputs) and set(found.verdict) <= set(VERDICTS) and str(guard)
    assert set(valid.label) <= set(guard.classes)
    assert all(((part >= 0) & (part <= 1)).all() for part in (valid.p_value, valid.confidence))
    np.testing.assert_array_equal(valid.verdict == "novel", valid.p_value <= guard.false_alarm)
    assert guard.cut is None or guard.cut.accepts(found).shape == (len(found),)


def test_damaged_bytes_never_change_a_finding(path):
    original = FIXTURES / "embeddings.safetensors"
    whole, expected = original.read_bytes(), oodscope.load(original).check(ROWS.embedding)
    header = 8 + int.from_bytes(whole[:8], "little")

    def attempt(content):
        path.write_bytes(content)
        assert_same_findings(oodscope.load(path).check(ROWS.embedding), expected)

    in_header = ((name, start + whole[header:]) for name, start in damaged_bytes(whole[:header], 200))
    assert_clear_errors([*in_header, *damaged_bytes(whole, 100)], attempt)


def test_an_old_guard_with_an_added_class(path):
    original = FIXTURES / "embeddings.safetensors"
    assert_forgeries_fail_clearly(original, path, lambda file: use_guard(oodscope.load(file), ROWS.embedding))


@pytest.mark.parametrize("detector", ["auto", "mahalanobis-full"])
def test_a_guard_of_a_model(detector, network, digits, path):
    train, holdout = ((x[y < 4], y[y < 4]) for x, y in (digits["train"], digits["holdout"]))
    oodscope.fit(
        network, train, holdout, detector, outliers=None if detector == "auto" else digits["novel"][0][:40]
    ).save(path)
    assert_forgeries_fail_clearly(path, path, lambda file: use_guard(oodscope.load(file, network), IMAGES), 40)


def test_a_guard_of_a_table_with_a_cut(path):
    def table(name, rows):
        cells = np.column_stack([rows.embedding, rows.labels])
        np.savetxt(path.with_name(name), cells, "%g", ",", header="a,b,c,d,label", comments="")
        return path.with_name(name)

    def use(file):
        guard = oodscope.load(file)
        use_guard(guard, ROWS.embedding[:, :4])
        guard.check(new)

    train, test, new = (table(f"{rows}.csv", clusters(rows, 2, 4, seed=rows)) for rows in (400, 100, 3))
    guard = oodscope.fit(None, unseen=train, detector="mahalanobis", false_alarm=0.1, assurance=0.6, per_class=True)
    guard.choose_cut(test, 0.2)
    guard.save(path)
    assert_forgeries_fail_clearly(path, path, use)


@pytest.mark.parametrize("name", ["auto", "vim", "sem"])
def test_a_detector(name, path):
    def use(file):
        assert oodscope.Detector.load(file).score(ROWS).shape == (len(ROWS),)

    oodscope.detector(name).fit(clusters(100, classes=5, width=8)).save(path)
    assert_forgeries_fail_clearly(path, path, use, 40)


def test_features(path):
    def use(file):
        features = oodscope.Features.load(file)
        assert features.finite().shape == (len(features),) and len(features[:2]) <= 2
        features.label_values()

    ROWS.with_labels(ROWS.labels, list("abcde")).save(path)
    assert_forgeries_fail_clearly(path, path, use)


def test_a_model(path):
    def use(file):
        model = oodscope.load_model(file)
        assert len(oodscope.extract(model, IMAGES).logits[0]) == len(model.classes)

    oodscope.train("mlp,width=4,depth=1", (IMAGES, np.arange(len(IMAGES)) % 2), epochs=1, out=path)
    assert_forgeries_fail_clearly(path, path, use)


def test_a_robust_classifier(path):
    def use(file):
        classifier = oodscope.RobustClassifier.load(file)
        assert classifier.predict(ROWS).shape == (len(ROWS),)
        classifier.write_csv(ROWS, path.with_suffix(".csv"))

    oodscope.audit(None, clusters(100, classes=5, width=8)).classifier.save(path)
    assert_forgeries_fail_clearly(path, path, use)


def test_weights_from_torch_save(path):
    def attempt(content):
        weights.write_bytes(content)
        open_model("torch.nn:PReLU", weights, None, "cpu")

    torch.save(torch.nn.PReLU().state_dict(), weights := path.with_suffix(".pt"))
    assert_clear_errors(damaged_bytes(weights.read_bytes(), 60), attempt)


def test_a_monitor(path):
    def use(file):
        monitor = guard.monitor().resume(file)
        before = monitor.inputs
        assert str(monitor.update(novel)) and monitor.inputs == before + len(novel)
        monitor.save(path.with_name("next"))

    guard = oodscope.load(FIXTURES / "embeddings.safetensors")
    novel, monitor = guard.check(clusters(100, classes=5, width=8, novel=True).embedding), guard.monitor()
    monitor.update(guard.check(ROWS.embedding))
    monitor.save(path)
    assert_forgeries_fail_clearly(path, path, use)
