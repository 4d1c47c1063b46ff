"""The certified confidence cut."""

import csv
import io
import json
import re

import numpy as np
import pyarrow.parquet
import pytest
from command import run
from scipy.stats import binom

import oodscope
from oodscope import Features, OodscopeError
from oodscope.guard import holdout
from oodscope.metrics.certifying import certified_cut, what_is_needed

# For a confidence c that is uniform on [0.5, 1]: the chance of an error at c, and the error rate above a cut.
WORLDS = {
    "calibrated": (lambda c: 1 - c, lambda cut: (1 - cut) / 2),
    "just above the target at every cut": (lambda c: 0.1001, lambda cut: 0.1001),
    "worst when most confident": (lambda c: 0.4 * (c - 0.5), lambda cut: 0.2 * cut),
}


@pytest.mark.parametrize("world", WORLDS)
def test_the_rate_holds_over_repeated_draws(world):
    (chance, true_rate), random, cuts = WORLDS[world], np.random.default_rng(0), []
    for _ in range(600):
        confidence = random.uniform(0.5, 1, 1500)
        cuts.append(certified_cut(confidence, random.random(1500) >= chance(confidence), 0.1, 0.9))
    broken = sum(true_rate(max(cut, 0.5)) > 0.1 for cut in cuts if cut is not None)
    assert broken <= binom.ppf(0.99, 600, 0.1)
    if world == "calibrated":  # the best cut is 0.8, and a useless one near 1 would also keep the promise
        assert 0.8 < np.median([cut or 1 for cut in cuts]) < 0.85


def test_a_run_stops_at_the_last_cut_that_passes():
    """Every start is reached, so the whole 5% is there to spend, less the last start's share."""
    confidence = np.concatenate([np.ones(200), np.linspace(0.59, 0.3, 30)])
    most_errors = max(errors for errors in range(30) if binom.cdf(errors, 200 + errors, 0.1) <= 0.95 * 0.05)
    assert certified_cut(confidence, np.arange(230) < 200, 0.1, 0.95) == confidence[199 + most_errors]


def test_tied_confidences_pass_or_fail_together():
    confidence = np.repeat([0.95, 0.7], [100, 100])
    assert 0.7 < certified_cut(confidence, np.arange(200) < 160, 0.1, 0.95) <= 0.95
    assert certified_cut(confidence, np.ones(200, dtype=bool), 0.1, 0.95) == 0


def test_the_advice_works_when_followed():
    confidence, correct = np.linspace(0.9, 1, 200), np.arange(200) >= 2
    assert certified_cut(confidence, correct, 0.01, 0.95) is None
    advice = what_is_needed(confidence, correct, 0.01, 0.95, 200)
    assert "at least 299 accepted rows" in advice  # 0.99^299 < 0.05 < 0.99^298
    copies = -(-int(re.search(r"about ([\d,]+)", advice)[1].replace(",", "")) // 200)
    assert certified_cut(np.tile(confidence, copies), np.tile(correct, copies), 0.01, 0.95) is not None
    offered = float(re.search(r"can certify ([\d.]+)%", advice)[1]) / 100
    assert certified_cut(confidence, correct, offered, 0.95) is not None
    assert "better model" in what_is_needed(np.full(900, 0.99), np.arange(900) % 5 > 0, 0.01, 0.95, 900)


def rows(count, seed, labelled=True):
    """Three overlapping classes, of which about one row in eight is misclassified."""
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    logits = (4 * np.eye(3)[labels] + 2 * random.normal(size=(count, 3))).astype(np.float32)
    return Features(logits=logits, labels=labels if labelled else None)


@pytest.fixture
def fitted():
    return oodscope.fit(None, rows(600, 0), rows(600, 1), "energy")


@pytest.mark.parametrize("known_only", [True, False])
def test_a_guards_cut_keeps_its_promise_on_new_rows(fitted, known_only):
    cut, new = fitted.choose_cut(rows(3000, 2), 0.03, known_only=known_only), rows(40_000, 3)
    found = fitted.check(new)
    accepted, wrong = cut.accepts(found), found.prediction != new.labels.numpy()
    assert 0.015 < wrong[accepted].mean() <= 0.03 < 0.1 < wrong.mean()
    assert accepted.mean() == pytest.approx(cut.coverage, abs=0.03)
    odd = fitted.check(Features(logits=[[-20.0, -40, -40], [np.nan, 0, 0]]))
    assert odd.verdict.tolist() == ["novel", "invalid"]
    assert cut.accepts(odd).tolist() == [not known_only, False]


def test_rows_that_the_guard_has_seen_are_left_out(fitted, tmp_path):
    fitted.recalibrate(rows(200, 4))
    fitted.save(tmp_path / "guard")
    guard = oodscope.load(tmp_path / "guard")
    clean = guard.choose_cut(rows(3000, 2), 0.03)
    mixed = guard.choose_cut(Features.concatenate([rows(600, 0), rows(600, 1), rows(200, 4), rows(3000, 2)]), 0.03)
    assert (mixed.confidence, mixed.rows, mixed.left_out) == (clean.confidence, 3000, 1400)


def test_training_rows_beyond_the_guards_record_are_refused(monkeypatch):
    monkeypatch.setattr(holdout, "SKETCH_ROWS", 200)
    guard = oodscope.fit(None, rows(1000, 0), rows(600, 1), "energy")
    with pytest.raises(OodscopeError, match="are training rows"):
        guard.choose_cut(Features.concatenate([rows(1000, 0), rows(3000, 2)]), 0.03)


@pytest.mark.parametrize(
    ("data", "rate", "message"),
    [
        (rows(600, 1), 0.1, "own training or holdout rows"),
        (rows(600, 0), 0.1, "own training or holdout rows"),
        (rows(600, 2, labelled=False), 0.1, "no labels"),
        (rows(600, 2), 5, "between 0 and 1"),
        (rows(600, 2), 0.001, r"600 rows cannot certify .* 0\.1%.* at least 2,995 .* These can certify"),
        (Features(logits=[[np.nan, 0, 0]], labels=[0]), 0.1, "holds NaN"),
    ],
)
def test_what_cannot_be_certified_is_refused(fitted, data, rate, message):
    before = fitted.choose_cut(rows(3000, 2), 0.03)
    with pytest.raises(OodscopeError, match=message):
        fitted.choose_cut(data, rate)
    assert fitted.cut == before


def test_a_guard_without_a_record_of_its_holdout_must_be_recalibrated(fitted):
    fitted.used.calibration = fitted.used.calibration[:0]
    with pytest.raises(OodscopeError, match="Recalibrate"):
        fitted.choose_cut(rows(3000, 2), 0.03)
    assert fitted.recalibrate(rows(600, 1)).choose_cut(rows(3000, 2), 0.03).accepted


@pytest.mark.parametrize("change", [{"false_alarm": 0.01}, {"holdout": rows(300, 5)}])
def test_recalibrating_drops_the_cut(fitted, change):
    fitted.choose_cut(rows(3000, 2), 0.03)
    assert "3% of accepted" in " ".join(str(fitted).split())
    assert fitted.recalibrate(**change).cut is None


def test_from_the_command_line(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted.save("guard")
    for name, data in (("labelled", rows(3000, 2)), ("new", rows(50, 3))):
        np.savez(name, logits=data.logits, labels=data.labels)
    assert "accepted" not in run("check", "guard", "new.npz").out
    refused = run("cut", "guard", "new.npz", "--error-rate", 0.01, "--out", "guard")
    assert refused.status == 1 and "cannot certify" in refused.err and oodscope.load("guard").cut is None

    chosen = run("cut", "guard", "labelled.npz", "--error-rate", 0.03, "--out", "guard")
    cut = fitted.choose_cut(rows(3000, 2), 0.03)
    assert oodscope.load("guard").cut == cut and f"{100 * cut.coverage:.1f}" in chosen.out
    expected = cut.accepts(fitted.check(rows(50, 3))).tolist()
    assert 0 < sum(expected) < 50
    as_csv, as_lines = (run("check", "guard", "new.npz", "--format", kind) for kind in ("csv", "jsonl"))
    assert [row["accepted"] == "True" for row in csv.DictReader(io.StringIO(as_csv.out))] == expected
    assert [json.loads(line)["accepted"] for line in as_lines.out.splitlines()] == expected
    assert f"{sum(expected)} accepted" in run("check", "guard", "new.npz", "--out", "found.parquet").err
    assert pyarrow.parquet.read_table("found.parquet")["accepted"].to_pylist() == expected
