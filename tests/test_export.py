"""The exported graph in ONNX Runtime, against `check` on inputs that the export never saw."""

import json
import subprocess
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from command import run
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_wine
from synthetic import activations, clusters
from torch import nn
from torchvision.transforms import Normalize

import oodscope
from oodscope import OodscopeError
from oodscope.detectors import REGISTRY, Detector, ModelDetector
from oodscope.features import Needs
from oodscope.guard.lookup import Lookup, Steps

VERDICTS = np.array(["known", "shifted", "novel", "invalid"])
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["oodscope"] = None
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("guard.onnx")
names = [output.name for output in session.get_outputs()]
np.savez("outputs.npz", **dict(zip(names, session.run(None, {"inputs": np.load("inputs.npy")}))))
"""


def outputs_of(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    values = session.run(None, {name: np.asarray(part) for name, part in inputs.items()})
    return {output.name: value for output, value in zip(session.get_outputs(), values, strict=True)}


def metadata_of(path):
    stated = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    return {key: json.loads(text) for key, text in stated.items()}


def assert_same(outputs, found):
    """Rounding may move a rare score past one holdout score, and so its p-value by a step."""
    np.testing.assert_array_equal(outputs["prediction"], found.prediction)
    for name in ("score", "confidence"):
        np.testing.assert_allclose(outputs[name], getattr(found, name), rtol=1e-3, atol=1e-3)
    same = [np.isclose(outputs[name], getattr(found, name), equal_nan=True) for name in ("p_value", "shift_p_value")]
    assert np.mean(same) >= 0.98
    assert (VERDICTS[outputs["verdict"]] == found.verdict)[np.all(same, axis=0)].all()


def test_a_cnn_with_every_option_runs_without_torch(model, digits, tmp_path):
    options = {"preprocess": oodscope.Normalize(0.01, 0.98), "per_class": True, "assurance": 0.8, "false_alarm": 0.1}
    guard = oodscope.fit(model.train(), digits["train"], digits["holdout"], classes=list("abcdef"), **options)
    images, labels = digits["novel"]
    guard.add_class("seven", images[labels == 7][:60]).add_class("eight", images[labels == 8][:8])
    guard.choose_cut(digits["test"], error_rate=0.1)
    guard.export_onnx(tmp_path / "guard.onnx", digits["holdout"][0][:1])

    inputs = torch.cat([digits["test"][0], images[300:], digits["test"][0] * 0.5])
    inputs[0, 0, 3, 3], inputs[1, 0, 0, 0], inputs[2] = torch.nan, -torch.inf, 3e38
    np.save(tmp_path / "inputs.npy", inputs)
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path, check=True)
    outputs, found, stated = (
        np.load(tmp_path / "outputs.npz"),
        guard.check(inputs),
        metadata_of(tmp_path / "guard.onnx"),
    )
    assert set(found.verdict) == set(stated["verdicts"]) and {"seven", "eight"} < set(found.label)
    assert stated["verdicts"] == VERDICTS.tolist() and stated["classes"] == [*"abcdef", "seven", "eight"]
    assert_same(outputs, found)
    assert (np.array([*stated["classes"], ""])[outputs["label"]] == found.label).all()
    assert (outputs["accepted"] == guard.cut.accepts(found)).mean() > 0.995
    assert b".py" not in (tmp_path / "guard.onnx").read_bytes()
    assert all(module.training and not module._forward_hooks for module in model.modules())


class Homemade(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Conv2d(3, 6, 3), nn.AdaptiveAvgPool2d(1)), nn.Linear(6, 4)

    def forward(self, images):
        self.kept = self.body(images).squeeze()
        return self.head(self.kept).softmax(dim=-1), self.kept


def test_a_homemade_float64_model_and_p_values_on_the_threshold(tmp_path):
    model, images = Homemade().double().eval(), np.random.default_rng(0).random((1200, 3, 4, 4))
    options = {"false_alarm": 0.01, "preprocess": Normalize([0.4, 0.5, 0.6], [0.3] * 3)}  # float32 rounds 0.01 down
    guard = oodscope.fit(model, images[:101], images[101:200], "mahalanobis", **options)
    guard.export_onnx(tmp_path / "g", images[:1])
    assert (guard.check(images).p_value == 0.01).any()
    for rows in (images[200:], images[:1]):
        assert_same(outputs_of(tmp_path / "g", inputs=rows), guard.check(rows))


def test_a_half_precision_encoder_takes_texts_of_any_length_padded_on_either_side(tmp_path):
    from transformers import BertConfig, BertModel

    def tokens(rows, length):
        mask = (torch.arange(length) < torch.randint(1, length + 1, (rows, 1))).long()
        return {"input_ids": torch.randint(1, 50, (rows, length)) * mask, "attention_mask": mask}

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=50, **sizes)).bfloat16()
    guard = oodscope.fit(model, unseen=(tokens(300, 12), torch.arange(300) % 3))
    guard.export_onnx(tmp_path / "g", tokens(4, 9))
    assert model.dtype == torch.bfloat16
    model.float()  # as the graph is
    on_the_left = {name: part.flip(1) for name, part in tokens(50, 20).items()}
    for batch in (tokens(50, 30), tokens(1, 1), on_the_left):
        assert_same(outputs_of(tmp_path / "g", **batch), guard.check(batch))


def test_a_table_from_the_command_line(tmp_path):
    wine = load_wine(as_frame=True).frame
    table, guard, out = (tmp_path / name for name in ("wine.csv", "g.safetensors", "g.onnx"))
    wine.to_csv(table, index=False)
    assert run("fit", table, "--unseen", "--out", guard).status == 0
    assert run("export", guard, table, "--out", guard).status == 1
    assert run("export", guard, table, "--out", out).status == 0
    columns = metadata_of(out)["columns"]
    rows = wine[columns].to_numpy() * np.random.default_rng(0).uniform(0.7, 1.3, (len(wine), 13))
    rows[0, 0] = np.nan
    found = oodscope.load(guard).check(pd.DataFrame(rows, columns=columns))
    assert set(found.verdict) == {"known", "novel", "invalid"}
    assert_same(outputs_of(out, embedding=rows), found)


class Every(Detector, needs=Needs.LOGITS | Needs.EMBEDDING | Needs.LAYERS):
    """Each member's score counts, as a share of its usual size. One graph exports far sooner than many."""

    name = "every"

    def _score(self, features):
        shares = [member._score(features).float() / size for member, size in zip(self.members, self.sizes, strict=True)]
        return torch.stack(shares).sum(dim=0)


@pytest.mark.filterwarnings("ignore")
def test_every_detector_of_features_exports(tmp_path):
    special = {"auto", "ensemble", "gram"}  # the first is exported above; the others read layers of their own kind
    names = [name for name, kind in REGISTRY.items() if not issubclass(kind, ModelDetector) and name not in special]
    train, rows, every = activations(300), activations(100, seed=2), Every()
    every.members = [oodscope.detector(name).fit(train) for name in names]
    every.sizes = [float(member.score(train).abs().mean()) for member in every.members]
    guard = oodscope.fit(None, train, activations(100, seed=1), every)
    guard.export_onnx(tmp_path / "g", rows[:2])
    outputs, found = (
        outputs_of(tmp_path / "g", embedding=rows.embedding, **{"layers.low": rows.style}),
        guard.check(rows),
    )
    np.testing.assert_allclose(outputs["score"], found.score, atol=1e-3)
    assert_same(outputs, found)


def test_embeddings_without_labels_export_even_in_inference_mode(tmp_path):
    train, holdout, rows = (clusters(200, seed=seed).embedding for seed in range(3))
    with torch.inference_mode():
        guard = oodscope.fit(None, train, holdout, "mahalanobis", per_class=True)
        guard.export_onnx(tmp_path / "g", rows[:2].clone())
    assert_same(outputs_of(tmp_path / "g", embedding=rows), guard.check(rows))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_guard_on_a_gpu_exports_and_stays_there(model, digits, tmp_path):
    guard = oodscope.fit(model.cuda(), digits["train"], digits["holdout"])
    guard.export_onnx(tmp_path / "g", digits["holdout"][0].cuda())
    assert next(model.parameters()).is_cuda and all(part.is_cuda for part in guard.detector.tensors().values())
    model.cpu()
    assert_same(outputs_of(tmp_path / "g", inputs=digits["novel"][0]), guard.check(digits["novel"]))


class Branching(Detector, needs=Needs.LOGITS):
    name = "branching"

    def _score(self, features):
        return features.logits[:, 0] if features.logits.sum() > 0 else features.logits[:, 1]


class Unfaithful(Detector, needs=Needs.LOGITS):
    name = "unfaithful"

    def _score(self, features):
        return features.logits[:, 0] + torch.compiler.is_compiling()


def test_a_graph_that_differs_from_check_is_not_kept(tmp_path):
    logits = oodscope.Features(logits=torch.randn(100, 3))
    with pytest.raises(OodscopeError, match="not kept: its score"):
        oodscope.fit(None, unseen=logits, detector=Unfaithful()).export_onnx(tmp_path / "g", logits)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("detector", "message"), [("odin", "`odin` .* needs gradients"), (Branching(), r"(?s)`branching`.*test_export\.py")]
)
def test_a_refusal_names_the_detector_and_keeps_the_old_file(detector, message, tmp_path):
    model, images = Homemade().eval(), torch.randn(100, 3, 4, 4)
    guard = oodscope.fit(model, unseen=images, detector=detector)
    (tmp_path / "g").write_text("earlier")
    with pytest.raises(OodscopeError, match=message):
        guard.export_onnx(tmp_path / "g", images)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
    assert type(model.kept) is torch.Tensor  # and no stand-in from the tracing


def test_examples_must_be_valid(tmp_path):
    guard = oodscope.fit(nn.Linear(4, 3), unseen=torch.randn(100, 4), detector="energy")
    for examples, message in ((torch.zeros(0, 4), "empty"), (torch.full((2, 4), torch.nan), "NaN")):
        with pytest.raises(OodscopeError, match=message):
            guard.export_onnx(tmp_path / "g", examples)


@given(st.lists(st.sampled_from([0, 1, 30, 31, 32, 33, 1023, 1024]), min_size=1, max_size=3), st.integers(0, 99))
def test_the_graphs_search_is_searchsorted(sizes, seed):
    random = np.random.default_rng(seed)
    bounds = [np.sort(random.integers(40, size=size)).astype(float) for size in sizes]
    tables = [random.random(size + 1) for size in sizes]
    scores, which = random.integers(-2, 82, 200) / 2, random.integers(len(sizes), size=200)
    found = Lookup([*map(Steps, bounds, tables)])(torch.tensor(scores), torch.tensor(which))
    assert found.tolist() == [tables[w][(bounds[w] < score).sum()] for score, w in zip(scores, which, strict=True)]
