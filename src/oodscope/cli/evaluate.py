from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared
from oodscope.errors import OodscopeError


def evaluate(
    guard: shared.GuardFile,
    known: Annotated[Path, typer.Option(help=f"Ordinary test data. {shared.DATA_HELP}")],
    shifted: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]DATA", help="Known classes in another style; repeatable.")
    ] = None,
    novel: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]DATA", help="Other classes; repeatable. near/NAME groups sets.")
    ] = None,
    model: shared.Model = None,
    weights: shared.Weights = None,
    preprocess: shared.Function = None,
    out: Annotated[Path | None, typer.Option(help="Write the HTML report here.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write every figure here, as JSON.")] = None,
    correct_only: Annotated[
        bool, typer.Option("--correct-only", help="Rank only correctly classified inputs.")
    ] = False,
    trapezoid: Annotated[bool, typer.Option("--trapezoid", help="AUPR by trapezoids, as in OpenOOD.")] = False,
    input_column: shared.InputColumn = None,
    label_column: shared.LabelColumn = None,
    no_labels: shared.NoLabels = False,
    encoding: shared.Encoding = None,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
    device: shared.Device = None,
    batch_size: shared.BatchSize = None,
) -> None:
    """Measure a guard on known, shifted and novel test sets."""
    shifted_sets, novel_sets = _named(shifted or []), _named(novel or [])
    shared.check_outputs([out, json], [guard, known, model, weights, *shifted_sets.values(), *novel_sets.values()])

    import oodscope

    read = shared.data_reader(input_column, label_column, no_labels, encoding, decimal, sheet)
    evaluation = oodscope.evaluate(
        shared.open_guard(guard, model, weights, preprocess, device),
        read(known),
        {name: read(path) for name, path in shifted_sets.items()},
        {name: read(path) for name, path in novel_sets.items()},
        correct_only=correct_only,
        trapezoid=trapezoid,
        batch_size=batch_size,
    )
    shared.show(evaluation.tables())
    for path, write in ((out, evaluation.write_html), (json, evaluation.write_json)):
        if path is not None:
            write(path)
            shared.say(f"Saved {path}")


def _named(arguments: list[str]) -> dict[str, Path]:
    sets: dict[str, Path] = {}
    for argument in arguments:
        name, equals, path = argument.partition("=")
        if not equals or Path(argument).exists():
            name, path = Path(argument).resolve().stem, argument
        if name in sets:
            raise OodscopeError(f"Two sets are named `{name}`. Give each a name of its own, as NAME=DATA.")
        sets[name] = Path(path)
    return sets
