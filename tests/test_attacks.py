"""The attacks, against what they must give on a linear model, and the clean / noisy / attacked protocol."""

import json

import numpy as np
import pytest
import torch
from command import run
from torch import nn

import oodscope
from oodscope import OodscopeError

METHODS = ["fgsm", "bim", "deepfool", "cw"]


@pytest.fixture
def linear():
    """A model, and inputs well inside their range but for one row, which spans it."""
    model, inputs = nn.Linear(20, 4), 0.4 + 0.2 * torch.rand(30, 20)
    with torch.no_grad():
        model.weight *= 3
        model.bias.copy_(-model.weight.sum(dim=1) / 2)
    inputs[0] = torch.arange(20) % 2
    return model, inputs


def boundary_distances(model, inputs):
    top = model(inputs).max(dim=1)
    gaps = top.values[:, None] - model(inputs)
    return (gaps / (model.weight[top.indices, None] - model.weight).norm(dim=2)).nan_to_num(np.inf).amin(1).detach()


def test_fgsm_and_bim_follow_the_loss(model, digits):
    inputs, labels = (part[:40] for part in digits["test"])
    labels = torch.where(torch.arange(40) < 3, (labels + 1) % 6, labels)  # the label counts, not the prediction
    exact = model.double()

    def step(images, size):
        images = images.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(exact(images), labels), images)
        return (images + size * gradient.sign()).clamp(0, 1).detach()

    inputs = moved = inputs.double()
    torch.testing.assert_close(oodscope.attack(exact, (inputs, labels), "fgsm", epsilon=0.1), step(inputs, 0.1))
    for _ in range(10):
        moved = step(moved, 0.01).clamp(inputs - 0.05, inputs + 0.05)
    torch.testing.assert_close(oodscope.attack(exact, (inputs, labels), "bim"), moved)


def test_bim_reaches_any_epsilon(linear):
    assert (oodscope.attack(*linear, "bim", epsilon=0.3) - linear[1]).abs().max() == pytest.approx(0.3)


def test_names_out_of_order_need_classes(model, digits):
    (inputs, labels), names = digits["test"], np.array(["zero", "one", "two", "three", "four", "five"])
    with pytest.raises(OodscopeError, match="classes="):
        oodscope.attack(model, (inputs, names[labels]))
    named = oodscope.attack(model, (inputs, names[labels]), classes=names)
    assert torch.equal(named, oodscope.attack(model, (inputs, labels)))
    with pytest.raises(OodscopeError, match="Give floats"):
        oodscope.attack(model, (inputs * 255).byte(), preprocess=lambda x: x / 255)


def test_deepfool_just_crosses_the_nearest_boundary(linear):
    model, inputs = linear
    attacked = oodscope.attack(model, inputs, "deepfool")
    assert (model(attacked).argmax(dim=1) != model(inputs).argmax(dim=1)).all()
    expected = 1.02 * (boundary_distances(model, inputs) + 1e-4)
    torch.testing.assert_close((attacked - inputs).norm(dim=1)[1:], expected[1:], rtol=1e-3, atol=1e-5)


def test_cw_ends_near_the_nearest_boundary(linear):
    model, inputs = linear
    attacked = oodscope.attack(model, inputs, "cw", rate=0.002, steps=150)
    assert (model(attacked).argmax(dim=1) != model(inputs).argmax(dim=1))[1:].all()
    excess = ((attacked - inputs).norm(dim=1) - boundary_distances(model, inputs))[1:]
    assert excess.min() > -1e-6 and excess.median() < 0.005


@pytest.mark.parametrize("method", METHODS)
def test_an_attack_depends_on_neither_the_units_nor_the_batch_and_leaves_the_model(method, linear):
    model, inputs = linear[0].double().train(), linear[1].double()
    options, original = {"steps": 20} if method == "cw" else {}, inputs.clone()
    with torch.inference_mode():
        raw = oodscope.attack(model, inputs, method, **options)
    scaled = oodscope.attack(model, 8 * inputs - 3, method, preprocess=lambda x: (x + 3) / 8, batch_size=7, **options)
    torch.testing.assert_close((scaled + 3) / 8, raw, rtol=0, atol=1e-4)
    assert raw.min() >= 0 and raw.max() <= 1 and not torch.equal(raw, inputs) and not raw.requires_grad
    assert model.training and model.weight.grad is None and torch.equal(inputs, original)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("pgd", {}, "no attack `pgd`.*bim"),
        ("fgsm", {"steps": 3}, "no option `steps`.*epsilon"),
        ("bim", {"steps": 0.5}, "whole number"),
        ("fgsm", {"preprocess": torch.Tensor.detach}, "no input gradients"),
        ("cw", {"preprocess": torch.round}, "all zero"),
    ],
)
def test_bad_attacks_are_refused(method, options, message, linear):
    with pytest.raises(OodscopeError, match=message):
        oodscope.attack(*linear, method, **options)


def test_the_protocol_counts_only_triples_that_the_attack_alone_fools(guard, model, digits):
    inputs, labels = digits["test"]
    attacked = oodscope.attack(model, (inputs, labels), epsilon=0.2)
    right, withstood = (model(images).argmax(dim=1) == labels for images in (inputs, attacked))
    kept = right & ~withstood
    (outcome,) = oodscope.evaluate_attacks(guard, digits["test"], "fgsm,epsilon=0.2", noise=0).attacks.values()
    assert outcome.triples == kept.sum() > 20
    assert outcome.accuracy["attacked"] == pytest.approx(float((right & withstood).double().mean()))
    clean, found = guard.check(inputs[kept]), guard.check(attacked[kept])
    detection = outcome.guards["auto"]
    assert detection.ranking.auroc == pytest.approx(oodscope.evaluate_scores(clean.score, found.score).auroc)
    assert detection.novel["attacked"] == (found.verdict == "novel").mean()
    (noisy,) = oodscope.evaluate_attacks(guard, digits["test"], "fgsm,epsilon=0.2", noise="matched").attacks.values()
    assert noisy.guards["auto"].flagged["noisy"] > 0.5 > noisy.guards["auto"].flagged["clean"]


def test_an_attack_that_never_succeeds_is_reported_as_such(guard, digits):
    evaluation = oodscope.evaluate_attacks(guard, digits["test"][0][:20], "fgsm,epsilon=0")
    assert evaluation.to_dict()["attacks"]["fgsm,epsilon=0"]["guards"] == {} and "100.0" in str(evaluation)


def test_rows_that_a_guard_has_seen_are_left_out(guard, digits):
    evaluation = oodscope.evaluate_attacks(guard, torch.cat([digits["test"][0][:20], digits["holdout"][0][:5]]), "fgsm")
    assert (evaluation.rows, evaluation.left_out) == (20, 5)
    with pytest.raises(OodscopeError, match=r"100% of the rows are a guard's own"):
        oodscope.evaluate_attacks(guard, digits["train"][0][:20], "fgsm")


@pytest.mark.parametrize(
    "words", ["attack g d --json", "check g d --report", "evaluate g --known d --json", "add-class g new d --out"]
)
def test_no_command_writes_over_the_model(words, tmp_path):
    assert "would replace" in run(*words.split(), tmp_path / "m", "--model", tmp_path / "m").err


def test_a_guard_without_a_model_is_refused(guard, model, digits):
    stored = oodscope.fit(None, *(oodscope.extract(model, digits[name]) for name in ("train", "holdout")))
    with pytest.raises(OodscopeError, match="with its model"):
        oodscope.evaluate_attacks(stored, digits["test"])
    with pytest.raises(OodscopeError, match="same model"):
        oodscope.evaluate_attacks({"a": guard, "b": stored}, digits["test"])


def test_from_the_command_line(guard, digits, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("test.npz", images=digits["test"][0][:30], labels=digits["test"][1][:30])
    torch.save(trained, "weights.pt")
    for name in ("a", "b"):
        guard.save(name)
    words = (
        "attack",
        "a",
        "b",
        "test.npz",
        "--model",
        "oodscope.models.networks:demo_network",
        "--weights",
        "weights.pt",
    )
    result = run(*words, "--attack", "deepfool", "--json", "out.json")
    assert result.status == 0 and "also targets the detector" in result.out
    found = json.loads((tmp_path / "out.json").read_text())["attacks"]["deepfool"]
    assert found["accuracy"]["attacked"] == 0 and list(found["guards"]) == ["a", "b"]
    assert "matched" in run(*words, "--noise", "loud").err
