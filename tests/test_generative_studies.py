"""The studies of the Mahalanobis paper, on a few rows."""

import json
from functools import partial

import pytest
import torch
from command import run

from oodscope.detectors import mahalanobis_ensemble, odin
from oodscope.perturb import attacks
from oodscope.studies.papers import adversarial, incremental, mahalanobis
from oodscope.studies.presets import PRESETS


@pytest.fixture
def reproduce(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setitem(PRESETS["small"], "cifar10", PRESETS["small"]["mnist"])  # which learns in one short epoch

    def figures(study):
        result = run("reproduce", study, "--data", tiny_data, "--epochs", 1, "--seed", 0, "--out", tmp_path)
        assert result.status == 0, result.err
        return json.loads((tmp_path / "results.json").read_text())

    return figures


def test_mahalanobis(reproduce, monkeypatch):
    for module in (odin, mahalanobis_ensemble):
        monkeypatch.setattr(module, "STEPS", [0, 0.01])
    monkeypatch.setattr(mahalanobis, "PICTURED_ROWS", 40)
    found = reproduce("mahalanobis")
    assert list(found["detection"]) == list(mahalanobis.METHODS) and len(found["claims"]) == 8
    assert found["detection"]["both"]["svhn"][0]["auroc"] > 0.7 and found["tuned"]["both"][0]["step"] in (0, 0.01)


def test_adversarial(reproduce, monkeypatch):
    monkeypatch.setattr(mahalanobis_ensemble, "STEPS", [0.001])
    monkeypatch.setattr(adversarial, "ROWS", {"small": (40, 40)})
    monkeypatch.setitem(attacks.ATTACKS, "cw", partial(attacks.cw, steps=10))
    found = reproduce("adversarial")
    assert all(each["attacked"] < each["clean"] for each in found["attacks"].values())
    assert "unknown / LID / cw" in found["auroc"] and "unknown / LID / fgsm" not in found["auroc"]
    assert len(found["claims"]) == 14


def test_incremental(reproduce, monkeypatch):
    monkeypatch.setattr(incremental, "TASKS", {"small": {"mnist": "MNIST"}})
    monkeypatch.setattr(incremental, "MOST_GUARDS", 1)
    found = reproduce("incremental")
    assert found["refit_gap"] < 1e-12 and len(found["areas"]["MNIST"]["Mahalanobis"][0]) == 5
    assert found["guard"]["MNIST"]["0"][0] == 0 and found["guard"]["MNIST"]["100"][0] > 0.5


def test_the_area_is_that_of_a_swept_bias():
    scores, labels = torch.randn(60, 5), torch.arange(60) % 5
    scores[torch.arange(60), labels] += 1
    biased = scores + torch.linspace(-8, 8, 20_000)[:, None, None] * (torch.arange(5) >= 3)
    right = (biased.argmax(dim=2) == labels).double()
    base, new = right[:, labels < 3].mean(dim=1), right[:, labels >= 3].mean(dim=1)
    assert incremental.Sweep.of(scores, labels, 3).area() == pytest.approx(-float(torch.trapezoid(new, base)), abs=2e-3)
