"""The studies of training methods: how they compare networks, and each from end to end."""

import json

import numpy as np
import pytest
from command import run
from sklearn.metrics import roc_auc_score

from oodscope.models.networks import network
from oodscope.studies.papers import _exposure as exposure
from oodscope.studies.papers import confidence_loss, soft_labels
from oodscope.studies.presets import PRESETS
from oodscope.studies.report import FAILS, HOLDS, INCONCLUSIVE

GOOD = [{"accuracy": np.array([[0.9]])}]


def test_no_test_set_is_from_the_outliers_source():
    assert not {exposure.OUTLIERS, "imagenet10"} & {name for sets in exposure.NOVEL.values() for name in sets}


def test_the_first_column_is_as_measured_and_the_others_give_a_paired_interval():
    random = np.random.default_rng(0)
    known, near, far = random.normal(size=300), random.normal(1, 1, 200), random.normal(2, 1, 100)
    figures = exposure.detection(known, {"near": near, "far": far})
    areas = [roc_auc_score(np.arange(300 + len(novel)) >= 300, np.r_[known, novel]) for novel in (near, far)]
    assert figures["auroc"][0, 0] == pytest.approx(np.mean(areas))
    slightly_better = exposure.detection(known, {"near": near + 0.1, "far": far + 0.1})["auroc"] - figures["auroc"]
    assert slightly_better[0, 0] < 2 * figures["auroc"].std()  # only pairing can show so small a gain
    assert [exposure.verdict(sign * slightly_better, GOOD) for sign in (1, -1)] == [HOLDS, FAILS]
    by_luck = exposure.detection(random.normal(size=300), {"near": near, "far": far})["auroc"] - figures["auroc"]
    assert exposure.verdict(by_luck, GOOD) == INCONCLUSIVE


def test_weak_networks_and_small_gains_of_one_seed_are_not_judged():
    assert exposure.verdict(np.full((1, 9), 0.2), [*GOOD, {"accuracy": np.array([[0.79]])}]) == INCONCLUSIVE
    assert [exposure.verdict(np.full((seeds, 9), 0.005), GOOD) for seeds in (1, 3)] == [INCONCLUSIVE, HOLDS]


def test_each_soft_label_claim_reads_its_own_figures():
    rows = {  # accuracy, ECE and AUROC
        soft_labels.PLAIN: (0.9, 0.05, 0.8),
        "Label smoothing 0.1": (0.9, 0.05, 0.7),
        soft_labels.EXPOSED: (0.85, 0.1, 0.9),
        soft_labels.STUDENT: (0.9, 0.05, 0.8),
        soft_labels.EXPOSED_STUDENT: (0.9, 0.2, 0.85),
    }
    names = "accuracy", "ece", "auroc"
    results = {
        name: dict(zip(names, np.multiply.outer(row, np.ones((1, 3))), strict=True)) for name, row in rows.items()
    }
    claims = soft_labels._claims(soft_labels.Plan("mnist", "MNIST", 1, (0.1,), None), results)
    assert [claim.verdict for claim in claims] == [HOLDS, HOLDS, HOLDS, HOLDS, FAILS, HOLDS, FAILS]


@pytest.mark.parametrize(("study", "claims"), [("soft-labels", 16), ("confidence-loss", 9)])
def test_study(study, claims, tiny_data, tmp_path, monkeypatch):
    # A network learns nothing from so little CIFAR-10, and is then refused as a teacher or by a guard.
    digits = PRESETS["small"]["mnist"].but(network("mlp", width=32, depth=2), test_rows=60, batch_size=64, rate=0.01)
    monkeypatch.setitem(PRESETS, "small", {"mnist": digits, "cifar10": digits})
    monkeypatch.setitem(confidence_loss.GANS, "small", {"width": 2})
    monkeypatch.setattr(exposure, "RESAMPLES", 5)
    result = run("reproduce", study, "--data", tiny_data, "--out", tmp_path, "--epochs", 1, "--seed", 0)
    assert result.status == 0, result.err
    found = json.loads((tmp_path / "results.json").read_text())
    assert len(found["claims"]) == claims and (tmp_path / "chart-1.svg").read_text().count("<svg") == 1
    networks = found["mnist" if study == "soft-labels" else "comparison"].values()
    assert len(networks) >= 9 and len({each["auroc"][0] for each in networks}) > 5
