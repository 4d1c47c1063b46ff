import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared


class Name(StrEnum):
    DIGITS = "digits"


def benchmark(
    name: Annotated[Name, typer.Argument(metavar="NAME", help="The benchmark: digits.")],
    data: Annotated[Path, typer.Option(help="The folder of its .npz files.")],
    out: Annotated[Path | None, typer.Option(help="A folder for results.json and the default guard's report.")] = None,
    epochs: Annotated[int, typer.Option(min=1, help="How long to train.")] = 10,
    seed: Annotated[int, typer.Option(min=0, help="For the holdout split and the training.")] = 0,
    device: shared.Device = None,
) -> None:
    """Train a reference network and compare every detector on it."""
    from oodscope import storage
    from oodscope.models.opening import choose_device
    from oodscope.studies.digits import run_digits

    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
    result = run_digits(data, epochs, seed, choose_device(device))
    shared.show(result.tables())
    if out is not None:
        storage.write_text(out / "results.json", json.dumps(result.to_dict(), indent=2) + "\n")
        result.evaluation.write_html(out / "report.html")
        shared.say(f"Saved results.json and report.html in {out}")
