"""The abnormality module, its distortions and its recipe, and the two studies of its paper."""

import json

import numpy as np
import pytest
import torch
from command import run
from scipy.ndimage import gaussian_filter
from torch import nn

import oodscope
from oodscope import OodscopeError
from oodscope.perturb.distortions import DISTORTIONS, Range, distort
from oodscope.studies.papers._speech import log_mel, mixed
from oodscope.studies.papers._text import Vocabulary
from oodscope.training.perceptron import first_weights, perceptron


def distorted(inputs, name, values=(0, 1)):
    return distort(inputs, [name], Range(*values), torch.Generator().manual_seed(0))


def test_blur_is_gaussian_and_keeps_to_each_plane():
    images = torch.zeros(2, 2, 28, 28)
    images[0, 0, 14, 14] = 1
    blurred = distorted(images, "blur")
    widest, narrowest = (gaussian_filter(images[0, 0], sigma)[14, 14] for sigma in (5, 4.5))
    assert widest < blurred[0, 0, 14, 14] < narrowest * 1.01
    assert not blurred[1].any() and not blurred[0, 1].any()


def test_a_turn_goes_either_way():
    images = torch.rand(20, 1, 5, 5)
    turned = distorted(images, "turn")
    left, right = ((turned == images.rot90(k, (2, 3))).flatten(1).all(dim=1) for k in (1, -1))
    assert (left ^ right).all() and left.any() and right.any()


@pytest.mark.parametrize("name", DISTORTIONS)
def test_a_distortion_ignores_units_and_layout(name):
    images = torch.rand(6, 3, 9, 12)
    original, expected = images.clone(), distorted(images, name)
    assert torch.equal(images, original) and (expected - images).abs().mean() > 0.05
    torch.testing.assert_close(distorted(images * 20 - 7, name, (-7, 20)), expected * 20 - 7, atol=1e-4, rtol=0)
    pixels = distorted((images * 255).round().byte().permute(0, 2, 3, 1), name, (0, 255))
    assert pixels.dtype == torch.uint8
    torch.testing.assert_close(pixels.permute(0, 3, 1, 2) / 255, expected.clamp(0, 1), atol=0.005, rtol=0)


def test_the_perceptron_matches_torchs_layers():
    layers, weights = nn.Sequential(nn.Linear(3, 5), nn.GELU(), nn.Linear(5, 2)), first_weights((3, 5, 2)) + 0.1
    nn.utils.vector_to_parameters(weights, layers.parameters())
    rows = torch.randn(4, 3)
    torch.testing.assert_close(perceptron(weights, (3, 5, 2), rows), layers(rows))


class Pooled(nn.Module):
    """Sees so little of its input that its softmax cannot notice noise."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 2)

    def forward(self, inputs):
        return self.head(nn.functional.adaptive_avg_pool1d(inputs.flatten(1).to(self.head.weight), 8))


def waves(rows, shape):
    ramp = torch.linspace(0, 6, int(np.prod(shape)))
    return (0.5 + 0.3 * (ramp + 6 * torch.rand(rows, 1)).sin()).view(rows, *shape)


@pytest.mark.parametrize(
    ("shape", "change"),
    [
        ((3, 70, 100), lambda x: x),
        ((12, 10, 3), lambda x: (x * 255).byte()),
        ((20, 13), lambda x: 16 * x - 12),
        ((30,), lambda x: x.double()),
    ],
    ids=["large image", "bytes, channels last", "log-mel", "vector"],
)
def test_it_attaches_to_any_frozen_classifier(shape, change):
    model = Pooled().to(torch.float64 if len(shape) == 1 else torch.float32)
    before = model.head.weight.clone()
    train, holdout, known = (change(waves(rows, shape)) for rows in (120, 40, 40))
    state = torch.get_rng_state()
    with torch.inference_mode():
        guard = oodscope.fit(model, train, holdout, oodscope.detector("abnormality", epochs=2))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model.head.weight, before) and model.head.weight.grad is None and model.training
    speckled = change(waves(40, shape).masked_fill(torch.rand(40, *shape) < 0.4, 1))
    assert oodscope.evaluate_scores(guard.check(known).score, guard.check(speckled).score).auroc > 0.95


def test_inputs_on_the_wrong_scale_are_novel(model, digits):
    guard = oodscope.fit(model, digits["train"], digits["holdout"], "abnormality")
    for factor in (255, 1e6, -100):
        assert (guard.check(digits["test"][0] * factor).verdict == "novel").all()


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (torch.rand(50, 30), {"distortions": "noise+blur"}, "Flat inputs"),
        (torch.rand(50, 30), {"distortions": "smear"}, "one of noise, blur"),
        (torch.randint(99, (50, 30)), {}, "not torch.int64"),
        (torch.rand(35, 30), {}, "at least 20 training rows"),
    ],
)
def test_what_it_cannot_learn_from_is_refused(inputs, options, message):
    with pytest.raises(OodscopeError, match=message):
        oodscope.fit(Pooled(), inputs[25:], inputs[:25], oodscope.detector("abnormality", **options))


def test_reconstruction_keeps_the_input_in_the_embedding(digits):
    def unexplained(recipe):
        model = oodscope.train(oodscope.network("mlp", width=12, depth=1), digits["train"], recipe, 12, rate=0.01)
        images, labels = digits["test"]
        found = oodscope.extract(model, images)
        assert (found.logits.argmax(dim=1) == labels).float().mean() > 0.9
        return np.linalg.lstsq(np.c_[found.embedding, np.ones(len(images))], images.flatten(1).numpy())[1].sum()

    assert unexplained("reconstruction,weight=0.99") < 0.9 * unexplained("plain")
    with pytest.raises(OodscopeError, match="not tokens"):
        oodscope.train(Pooled(), (torch.randint(9, (20, 8)), torch.arange(20) % 2), "reconstruction")


def test_log_mel_ignores_level_and_length_and_places_a_tone():
    def tone(samples):
        return (2 * torch.pi * 1000 * torch.arange(samples) / 8000).sin()

    short, long = log_mel([tone(2000), 500 * tone(7000)])[:, 0, :, 16]
    torch.testing.assert_close(short, long, atol=0.05, rtol=0)
    assert short.argmax() == round(27 * np.log(1 + 1000 / 700) / np.log(1 + 4000 / 700)) - 1
    noise = mixed([tone(2000)], [torch.randn(300)])[0] - tone(2000) * 2**0.5
    assert float(noise.std()) == pytest.approx(0.3, abs=0.01)


def test_the_vocabulary_pads_and_marks_unknown_words():
    vocabulary = Vocabulary(["good good film", "bad film, good"])
    assert vocabulary.encode(["Film? BAD", "good good good good"]).tolist() == [[3, 1, 0], [2, 2, 2]]


@pytest.mark.parametrize("study", ["softmax-baseline", "abnormality"])
def test_the_study_runs(study, tiny_data, tmp_path):
    result = run("reproduce", study, "--data", tiny_data, "--out", tmp_path, "--epochs", 1, "--seed", 0)
    assert result.status == 0, result.err
    found = json.loads((tmp_path / "results.json").read_text())
    if study == "abnormality":
        assert found["results"]["MNIST"]["Module, attached"]["Gaussian noise"][0]["auroc"] > 0.99
    else:
        assert all(found["mistakes"][name][0]["auroc"] > 0.6 for name in ("MNIST", "CLINC150", "spoken digits"))
        assert found["novelty"]["CLINC150 / out of scope"][0]["chance_in"] == pytest.approx(3600 / 4600)
