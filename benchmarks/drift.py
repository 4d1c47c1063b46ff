"""The drift monitor on simulated streams of DIGITS: false alarms, and how soon and how well a change is named."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

import oodscope
from oodscope.guard.findings import Findings
from oodscope.guard.monitor import Monitor
from oodscope.studies.benchmarks.built_in import BENCHMARKS
from oodscope.studies.lab import Lab
from oodscope.studies.shelf import Shelf

STREAM, HOLDOUT, IN_TIME, PART = 10_000, 5000, 300, 0.2
SETS = BENCHMARKS["digits"]


def drawn(found, rows, random):
    return found[random.integers(len(found), size=rows)]


def false_alarms(guard, known, streams, random):
    """A fresh holdout for each stream tests the stated rate, which is over both. The guard's own is what a user has."""
    own = fresh = 0
    for _ in range(streams):
        stream, held = drawn(known, STREAM, random), drawn(known, HOLDOUT, random)
        scores = {"scores": held.score, "shift_scores": held.shift_score, "predictions": held.prediction}
        other = replace(guard.calibration, **scores)
        p_value, shift_p_value = other.p_values(stream.score, stream.shift_score, stream.prediction)
        fresh += bool(Monitor(other).update(replace(stream, p_value=p_value, shift_p_value=shift_p_value)))
        own += bool(guard.monitor().update(stream))
    print(f"False alarms in {streams} streams of {STREAM:,}: {fresh} with fresh holdouts, {own} with the guard's own")


def change(guard, known, name, other, share, kind, runs, random):
    delays, right, misplaced = [], 0, []
    both = Findings.concatenate([known, other])
    for _ in range(runs):
        at = random.integers(STREAM - IN_TIME)
        moved = (np.arange(at + IN_TIME) >= at) & (random.random(at + IN_TIME) < share)
        rows = random.integers(np.where(moved, len(known), 0), np.where(moved, len(both), len(known)))
        alarm = guard.monitor().update(both[rows])
        if alarm and alarm.position >= at:
            delays.append(alarm.position - at + 1)
            misplaced.append(abs(alarm.since - at))
            right += alarm.kind == kind
    print(
        f"{share:.0%} {name} ({np.mean(other.verdict == 'novel'):.0%} of it called novel): in {runs} runs, "
        f"{len(delays)} alarms within {IN_TIME} inputs, {right} of them named {kind}; median delay "
        f"{np.median(delays or np.nan):.0f}, median error of the start {np.median(misplaced or np.nan):.0f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--model", help="a trained model's file; by default one is trained with shift-robust")
    parser.add_argument("--even", action="store_true", help="use the even test rows, which are for development")
    parser.add_argument("--streams", type=int, default=500)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    lab = Lab(Shelf(arguments.data), device=arguments.device)
    task = lab.task("digits-convnet")
    model = arguments.model or lab.trained(task, recipe="shift-robust")
    guard = oodscope.fit(model, *lab.split(task)[:2], device=arguments.device)
    found = {
        name: guard.check(lab.shelf.images(name, task.form)[0][not arguments.even :: 2])
        for name in (task.test, *SETS.shifted, *SETS.near, *SETS.far)
    }
    known, random = found.pop(task.test), np.random.default_rng(0)
    false_alarms(guard, known, arguments.streams, random)
    for name, other in found.items():
        kind = "style" if name in SETS.shifted else "new classes"
        for share in (PART,) if name in SETS.far else (1, PART):
            change(guard, known, name, other, share, kind, arguments.runs, random)


if __name__ == "__main__":
    main()
