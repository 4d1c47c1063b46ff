import shlex
from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli.shared import say, show


def demo(out: Annotated[Path, typer.Option(help="The folder for its files.")] = Path("oodscope-demo")) -> None:
    """Train a small digit classifier, guard it and write a report."""
    from oodscope.evaluation.tables import verdicts
    from oodscope.studies.demo import MODEL, run_demo

    evaluation = run_demo(out)
    show([evaluation.guard, verdicts(evaluation)])
    guard, data, weights = (str(out / name) for name in ("guard.safetensors", "unseen.npz", "model.safetensors"))
    say(f"The report is {out / 'report.html'}. To see a verdict for each input, try:")
    say("  " + shlex.join(["oodscope", "check", guard, data, "--model", MODEL, "--weights", weights]))
