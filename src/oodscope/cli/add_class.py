from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared


def add_class(
    guard: shared.GuardFile,
    name: Annotated[str, typer.Argument(metavar="NAME", help="What to call the new class.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help=f"Its examples. {shared.DATA_HELP}")],
    out: Annotated[Path, typer.Option(help="Where to save the guard; this may be GUARD itself.")],
    holdout: Annotated[Path | None, typer.Option(help="Other inputs of the class, to set its threshold.")] = None,
    model: shared.Model = None,
    weights: shared.Weights = None,
    preprocess: shared.Function = None,
    input_column: shared.InputColumn = None,
    label_column: shared.LabelColumn = None,
    no_labels: shared.NoLabels = False,
    encoding: shared.Encoding = None,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
    device: shared.Device = None,
    batch_size: shared.BatchSize = None,
) -> None:
    """Teach a guard a new class from a few examples, without training."""
    shared.check_outputs([out], [data, holdout, weights, model])
    read = shared.data_reader(input_column, label_column, no_labels, encoding, decimal, sheet)
    opened = shared.open_guard(guard, model, weights, preprocess, device)
    opened.add_class(name, read(data), read(holdout), batch_size=batch_size).save(out)
    shared.show([opened.describe()])
    shared.say(f"Saved {out}")
