from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared


def cut(
    guard: shared.GuardFile,
    data: Annotated[
        Path, typer.Argument(metavar="DATA", help=f"Labelled, and new to the model and the guard. {shared.DATA_HELP}")
    ],
    error_rate: Annotated[float, typer.Option(help="The share of accepted inputs that may be wrong: 0.01 for 1%.")],
    out: Annotated[Path | None, typer.Option(help="Save the guard with its cut here; it may be GUARD itself.")] = None,
    assurance: Annotated[float, typer.Option(help="The chance that the rate holds.")] = 0.95,
    any_verdict: Annotated[
        bool, typer.Option("--any-verdict", help="Also accept shifted and novel inputs, if confident enough.")
    ] = False,
    model: shared.Model = None,
    weights: shared.Weights = None,
    preprocess: shared.Function = None,
    input_column: shared.InputColumn = None,
    label_column: shared.LabelColumn = None,
    encoding: shared.Encoding = None,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
    device: shared.Device = None,
    batch_size: shared.BatchSize = None,
) -> None:
    """Certify a confidence cut for a target error rate. `check` then adds the column `accepted`."""
    shared.check_outputs([out], [data, weights, model])
    opened = shared.open_guard(guard, model, weights, preprocess, device)
    rows = shared.data_reader(input_column, label_column, False, encoding, decimal, sheet)(data)
    chosen = opened.choose_cut(rows, error_rate, assurance=assurance, known_only=not any_verdict, batch_size=batch_size)
    shared.show([chosen.describe()])
    if out is not None:
        opened.save(out)
    shared.say("Not saved; give --out to keep the cut with the guard." if out is None else f"Saved {out}")
