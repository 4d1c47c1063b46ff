"""Options and output that several commands have in common."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from oodscope.errors import OodscopeError

if TYPE_CHECKING:
    from oodscope.guard.guard import Guard
    from oodscope.report.tables import Table

DATA_HELP = "A folder of images or sounds, a table, a text file (- for standard input), or a NumPy file."
UNWRAPPED_WIDTH = 200  # when output goes to a file or pipe

GuardFile = Annotated[Path, typer.Argument(metavar="GUARD", help="A file written by `oodscope fit`.")]
Model = Annotated[str | None, typer.Option(help="A hub name, a model's folder, or MODULE:CALLABLE that builds it.")]
Weights = Annotated[
    Path | None, typer.Option(help="For MODULE:CALLABLE, its state_dict, as .safetensors or from torch.save.")
]
Function = Annotated[
    str | None, typer.Option("--preprocess", metavar="MODULE:CALLABLE", help="Applied to each batch of inputs.")
]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU, if there is one.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Rows for each forward pass.")]
InputColumn = Annotated[
    list[str] | None, typer.Option("--input-column", help="A table's column of inputs; repeat it for numbers.")
]
LabelColumn = Annotated[str | None, typer.Option(help="A table's column of class labels.")]
NoLabels = Annotated[bool, typer.Option("--no-labels", help="Read no labels from columns or subfolders.")]
Encoding = Annotated[str | None, typer.Option(help="Of a text file, such as cp1252. Detected by default.")]
Decimal = Annotated[str | None, typer.Option(help="A table's decimal mark, . or ,")]
Sheet = Annotated[str | None, typer.Option(help="The sheet of a workbook.")]


def data_reader(
    inputs: list[str] | None,
    label: str | None,
    no_labels: bool,
    encoding: str | None,
    decimal: str | None,
    sheet: str | None,
) -> Callable[[Path | None], Any]:
    """A function that attaches these options to a path."""
    from oodscope import Table

    return lambda path: path and Table(path, inputs, False if no_labels else label, encoding, decimal, sheet)


def model_and_preprocess(
    model: str | None, weights: Path | None, preprocess: str | None, device: str | None
) -> tuple[Any, Any]:
    from oodscope.models.opening import import_name, open_model

    is_code = model is not None and ":" in model and not Path(model).is_dir()
    if not is_code and (weights or preprocess):
        raise OodscopeError(
            "--weights and --preprocess need --model MODULE:CALLABLE, to say what builds the classifier."
        )
    return (
        open_model(model, weights, device) if model and is_code else model,
        None if preprocess is None else import_name(preprocess),
    )


def open_guard(
    path: Path, model: str | None, weights: Path | None, preprocess: str | None, device: str | None
) -> "Guard":
    from oodscope.guard.guard import load

    network, function = model_and_preprocess(model, weights, preprocess, device)
    return load(path, network, preprocess=function, device=device)


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any long work, an output that cannot be written or that would replace an input."""
    taken = {path.resolve() for path in inputs if path is not None}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise OodscopeError(f"Writing {path} would replace another file of this command. Choose another name.")
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise OodscopeError(f"Cannot write {path}. Name a file in a folder that exists.")
        taken.add(path.resolve())


def show(tables: "Iterable[Table]") -> None:
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else UNWRAPPED_WIDTH)
    for table in tables:
        console.print(table)


def say(message: str) -> None:
    typer.echo(message, err=True)
