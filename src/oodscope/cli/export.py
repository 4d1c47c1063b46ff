from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared


def export(
    guard: shared.GuardFile,
    examples: Annotated[
        Path, typer.Argument(metavar="EXAMPLES", help=f"A few inputs, to trace and test the graph. {shared.DATA_HELP}")
    ],
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    model: shared.Model = None,
    weights: shared.Weights = None,
    preprocess: shared.Function = None,
    input_column: shared.InputColumn = None,
    encoding: shared.Encoding = None,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
) -> None:
    """Write the model and its guard as one ONNX graph, which runs without PyTorch."""
    shared.check_outputs([out], [guard, examples, model, weights])
    opened = shared.open_guard(guard, model, weights, preprocess, "cpu")
    opened.export_onnx(out, shared.data_reader(input_column, None, False, encoding, decimal, sheet)(examples))
    shared.say(f"Saved {out}, which agrees with `check` on the examples")
