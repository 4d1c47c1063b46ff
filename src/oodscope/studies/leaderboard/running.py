"""`leaderboard`: each setting in turn, with the results written after each."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oodscope import options, progress
from oodscope.arrays import as_array
from oodscope.detectors import REGISTRY, Detector
from oodscope.detectors.base import detector_from
from oodscope.guard.findings import VERDICTS
from oodscope.studies.benchmarks.scoring import Run
from oodscope.studies.lab import Lab
from oodscope.studies.leaderboard.contest import AUTO, Contest, peer_library, peer_version
from oodscope.studies.leaderboard.settings import SETTINGS
from oodscope.studies.leaderboard.standing import Standing
from oodscope.studies.leaderboard.summary import summarise
from oodscope.studies.report import Report

ROWS = {"even": slice(0, None, 2), "odd": slice(1, None, 2)}


def leaderboard(
    lab: Lab, settings: Sequence[str] = (), detectors: Sequence[str] = (), rows: str = "odd", out: Path | None = None
) -> Report:
    """By default every setting and detector. Detectors are names with any options; the peer's always take part."""
    half = ROWS[options.choice(rows, "The rows", ROWS)]
    names = [options.choice(name, "Each setting", SETTINGS) for name in dict.fromkeys(settings or SETTINGS)]
    chosen = {label: detector_from(label) for label in detectors or sorted(REGISTRY)}
    library = peer_library()
    peer = f"pytorch-ood {peer_version()}" if library else "none, since pytorch-ood is not installed"
    standings = {}
    for number, name in enumerate(names, 1):
        progress.say(f"Setting {number} of {len(names)}: {name}")
        standings[name] = _measure(Contest(SETTINGS[name].bench(lab)), chosen, library, half)
        report = summarise(standings)
        report.settings |= {"rows": rows, "finished_settings": f"{number} of {len(names)}", "peer": peer}
        report.settings |= lab.record()
        if out is not None:
            report.write(out)
    return report


def _measure(contest: Contest, detectors: Mapping[str, Detector], library: Any, half: slice) -> Standing:
    bench = contest.bench
    ours, theirs = contest.ours(detectors), contest.theirs(library) if library else {}
    right = {}
    for name in bench.problem.pool:
        features = bench.features[name][half]
        assert features.logits is not None
        right[name] = as_array(features.logits.argmax(dim=1) == features.labels)
    run = Run("", 0, list(right), {name: float(each.mean()) for name, each in right.items()})
    run.scores = {label: {name: each[half] for name, each in sets.items()} for label, sets in (ours | theirs).items()}
    if AUTO in ours:
        verdicts = {name: each[half] for name, each in contest.verdicts().items()}
        verdicts |= {f"{name}, classified rightly": verdicts[name][rows] for name, rows in right.items() if rows.any()}
        run.verdicts = {
            name: {verdict: float((each == code).mean()) for code, verdict in enumerate(VERDICTS)}
            for name, each in verdicts.items()
        }
    return Standing(run, list(theirs), contest.left_out)
