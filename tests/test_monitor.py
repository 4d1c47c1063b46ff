"""The drift alarm, and flagging at a false discovery rate."""

import csv
import io
import math
from dataclasses import replace

import numpy as np
import pytest
from command import run
from scipy.stats import false_discovery_control

import oodscope
from oodscope import Features, OodscopeError
from oodscope.guard.betting import LEVELS, SHARES, TYPICAL_WAIT, Bets, log_wealths
from oodscope.guard.calibration import Calibration
from oodscope.guard.conformal import Promise
from oodscope.guard.findings import Findings
from oodscope.guard.monitor import Monitor


def calibration(random, rows=2000, promise=None, draw=None):
    scores, shift_scores = (draw or random.normal)(size=(2, rows))
    return Calibration(promise or Promise(), None, scores, shift_scores, random.integers(3, size=rows), None)


def findings(holdout, scores, shift_scores):
    rows = len(scores)
    prediction, text = np.arange(rows) % 3, np.full(rows, "")
    p_value, shift_p_value, verdict = holdout.judge(scores, shift_scores, prediction)
    numbers = np.ones(rows), np.ones(rows), scores, p_value, shift_scores, shift_p_value
    return Findings(np.arange(rows), prediction, text, *numbers, verdict, text)


def changed(holdout, random, at, share, misread, rows=400):
    """From `at` on, that share of the inputs has an unusual style, and of those a share `misread` looks novel."""
    scores, shift_scores = random.normal(size=(2, at + rows))
    moved = (np.arange(at + rows) >= at) & (random.random(at + rows) < share)
    return findings(holdout, scores + 4 * (moved & (random.random(at + rows) < misread)), shift_scores + 6 * moved)


def test_the_wealth_is_the_sum_over_all_times_of_change():
    gains = np.random.default_rng(0).normal(size=(30, 2))
    survival = [1 / (1 + math.log(1 + t / TYPICAL_WAIT)) for t in range(31)]
    expected = sum((survival[k] - survival[k + 1]) * np.exp(gains[k:].sum(axis=0)) for k in range(30))
    early = log_wealths(np.full(2, -np.inf), gains[:11], 0)[-1]
    np.testing.assert_allclose(np.exp(log_wealths(early, gains[11:], 11)[-1]), expected, rtol=1e-9)


def test_no_bet_gains_on_average_at_the_rate_that_a_holdout_may_hide():
    bets = Bets.on(200, 1, 0.1)
    hit, miss = (np.exp(bets.log_gains(np.array([[p]])))[0, 0] for p in (0, 1))
    assert bets.rates[:, None] * hit + (1 - bets.rates[:, None]) * miss == pytest.approx(np.ones((4, len(SHARES))))
    holdouts = np.sort(np.random.default_rng(0).random((20_000, 200)))
    true_rates = holdouts[:, np.round(bets.limits * 201).astype(int) - 1]
    assert (true_rates > bets.rates).mean(axis=0) == pytest.approx(0.1 / len(LEVELS), abs=0.005)


@pytest.mark.parametrize(("tied", "promise"), [(False, Promise()), (True, Promise(0.2, 0.9, per_class=True))])
def test_false_alarms_stay_rare_with_a_small_holdout(tied, promise):
    random, alarms = np.random.default_rng(0), 0
    draw = (lambda size: random.poisson(1, size).astype(float)) if tied else random.normal
    for _ in range(60):
        holdout = calibration(random, 100, promise, draw)
        alarms += bool(Monitor(holdout, 0.1).update(findings(holdout, *draw(size=(2, 4000)))))
    assert alarms <= 6


@pytest.mark.parametrize("at", [0, 9000])
@pytest.mark.parametrize(
    ("share", "misread", "kind"),
    [(1, 0.4, "style"), (0.3, 0.2, "style"), (0.2, 0.65, "new classes"), (1, 0.7, "new classes")],
)
def test_a_change_is_soon_found_placed_and_named(at, share, misread, kind):
    random = np.random.default_rng(1)
    holdout = calibration(random)
    alarms = [Monitor(holdout).update(changed(holdout, random, at, share, misread)) for _ in range(10)]
    assert sum(alarm.kind == kind and at <= alarm.position < at + 300 for alarm in alarms) >= 9
    assert np.median([abs(alarm.since - at) for alarm in alarms]) < 20


@pytest.mark.parametrize("seed", range(3))
def test_batches_pauses_and_invalid_inputs_change_nothing(seed, tmp_path):
    random = np.random.default_rng(seed)
    holdout = calibration(random)
    found = changed(holdout, random, 2500, 0.2, 0.7)
    found = found.with_invalid(dict.fromkeys(range(0, len(found), 3), "is missing"))
    valid = np.flatnonzero(found.verdict != "invalid")
    plain, whole, monitor = Monitor(holdout).update(found[valid]), Monitor(holdout).update(found), Monitor(holdout)
    assert whole == replace(plain, position=valid[plain.position], since=valid[plain.since])
    for rows in np.split(np.arange(len(found)), [0, 1, 1200, *np.sort(random.integers(2500, 2900, 15))]):
        monitor.update(found[rows])
        monitor.save(tmp_path / "state")
        monitor = Monitor(holdout).resume(tmp_path / "state")
        assert bool(monitor.alarm) == (monitor.inputs > whole.position)
    assert (monitor.alarm, monitor.inputs) == (whole, len(found))


def test_the_state_stops_growing_and_belongs_to_one_guard(tmp_path):
    random = np.random.default_rng(0)
    holdout, sizes = calibration(random), []
    monitor = Monitor(holdout)
    for _ in range(3):
        monitor.update(findings(holdout, *random.normal(size=(2, 3000))))
        monitor.save(tmp_path / "state")
        sizes.append((tmp_path / "state").stat().st_size)
    assert sizes[0] == sizes[-1] < 60_000
    with pytest.raises(OodscopeError, match="another guard's monitor"):
        Monitor(calibration(random)).resume(tmp_path / "state")
    with pytest.raises(OodscopeError, match=r"chance of 0\.05, not 0\.01"):
        Monitor(holdout, 0.01).resume(tmp_path / "state")
    for other in (replace(holdout, shift_scores=None), calibration(random)):
        with pytest.raises(OodscopeError, match="findings are another guard's"):
            Monitor(other).update(changed(holdout, random, 0, 0, 0))


def test_a_monitor_outlives_a_new_rate_and_an_added_class_but_not_a_new_holdout():
    rows = np.random.default_rng(0).normal(size=(900, 4))
    guard = oodscope.fit(None, (rows[:300], rows[:300, 0] > 0), (rows[300:600], rows[300:600, 0] > 0), "mahalanobis")
    monitor = guard.monitor()
    found = guard.recalibrate(false_alarm=0.1).add_class("far", rows[:100] + 9).check(rows[600:] + 9)
    assert monitor.update(found[found.label == "far"]) is None and monitor.inputs > 200
    with pytest.raises(OodscopeError, match="make a new one"):
        monitor.update(guard.recalibrate((rows[600:], rows[600:, 0] > 0)).check(rows[:50]))


def test_a_change_at_the_very_end_is_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).normal(size=(1100, 4)).astype(np.float32)
    rows[-5:] += 9
    train, holdout, new = (Features(part, layers=[part]) for part in np.split(rows, [300, 1000]))
    guard = oodscope.fit(None, train, holdout, "mahalanobis")
    monitor = guard.monitor()
    assert monitor.finish() is None and monitor.update(guard.check(new)) is None
    assert monitor.finish() == monitor.alarm == oodscope.Alarm("new classes", 99, 95)
    guard.save("guard")
    new.save("new.safetensors")
    ending = run("check", "guard", "new.safetensors", "--drift-state", "state")
    assert ending.status == 4 and str(monitor.alarm) in ending.err
    assert guard.monitor().resume("state").alarm is None  # the next run goes on weighing its kind


@pytest.mark.parametrize(("share", "rate"), [(0, 0.1), (0.1, 0.05), (0.3, 0.2), (1, 0.1)])
def test_flagging_is_benjamini_hochberg_on_the_valid_inputs(share, rate):
    random = np.random.default_rng(0)
    found = changed(calibration(random), random, 0, share, 1).with_invalid(dict.fromkeys(range(100), "is missing"))
    assert found.flagged(rate).tolist() == [False] * 100 + [*(false_discovery_control(found.p_value[100:]) <= rate)]
    with pytest.raises(OodscopeError, match="between 0 and 1"):
        found.flagged(10)


def test_the_command_monitors_across_runs_and_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = np.random.default_rng(0).normal(size=(1600, 4)).astype(np.float32)
    guard = oodscope.fit(None, Features(rows[:500]), Features(rows[500:1000]), "mahalanobis")
    guard.save("guard")
    rows[1300::3] += 9
    np.save("monday.npy", rows[1000:1300])
    np.save("tuesday.npy", rows[1300:])
    quiet, drifted = (run("check", "guard", day, "--drift-state", "state") for day in ("monday.npy", "tuesday.npy"))
    assert quiet.status == 0 and "No drift alarm in 300 inputs" in quiet.err
    assert drifted.status == 4 and str(guard.monitor().update(guard.check(rows[1000:]))) in drifted.err
    assert "new classes since about input 300;" in drifted.err and len(drifted.out.splitlines()) == 301

    plain = run("check", "guard", "tuesday.npy", "--false-discovery", 0.1, "--batch-size", 70)
    assert plain.status == 0 and "alarm" not in plain.err
    flags = [row["flagged"] == "True" for row in csv.DictReader(io.StringIO(plain.out))]
    assert flags == guard.check(rows[1300:]).flagged(0.1).tolist() and all(flags[::3])
