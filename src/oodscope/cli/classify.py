import sys
from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared


def classify(
    classifier: Annotated[Path, typer.Argument(metavar="CLASSIFIER", help="From `oodscope audit --classifier`.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help=shared.DATA_HELP)],
    model: shared.Model = None,
    weights: shared.Weights = None,
    preprocess: shared.Function = None,
    out: Annotated[Path | None, typer.Option(help="Write the CSV here, not to standard output.")] = None,
    input_column: shared.InputColumn = None,
    encoding: shared.Encoding = None,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
    device: shared.Device = None,
    batch_size: shared.BatchSize = None,
) -> None:
    """Label each input with an audit's robust classifier. Exits with 3 if any is invalid."""
    shared.check_outputs([out], [classifier, data, weights, model])
    shared.require_csv(out)

    import oodscope
    from oodscope import progress

    network, function = shared.model_and_preprocess(model, weights, preprocess, device)
    opened = oodscope.RobustClassifier.load(classifier, network, preprocess=function, device=device)
    inputs = shared.data_reader(input_column, None, False, encoding, decimal, sheet)(data)
    with progress.shown(out is not None or not sys.stdout.isatty()):  # a bar would be drawn over the rows
        invalid = opened.write_csv(inputs, out or sys.stdout.buffer, batch_size=batch_size)
    if invalid:
        raise typer.Exit(shared.SOME_INVALID)
