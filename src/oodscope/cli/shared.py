"""Options and output that several commands have in common."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oodscope.errors import OodscopeError

if TYPE_CHECKING:
    from torch import nn

    from oodscope.guard.guard import Guard
    from oodscope.models.extractor import Preprocess
    from oodscope.report.tables import Table

DATA_HELP = "A folder of images (a subfolder per class), an .npz file, or saved features."
UNWRAPPED_WIDTH = 200  # when output goes to a file or pipe

GuardFile = Annotated[Path, typer.Argument(metavar="GUARD", help="A file written by `oodscope fit`.")]
Model = Annotated[str | None, typer.Option(metavar="MODULE:CALLABLE", help="What builds the classifier.")]
Weights = Annotated[Path | None, typer.Option(help="Its state_dict, as .safetensors or from torch.save.")]
Function = Annotated[
    str | None, typer.Option("--preprocess", metavar="MODULE:CALLABLE", help="Applied to each batch of inputs.")
]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. By default a GPU, if there is one.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Rows for each forward pass.")]


def model_and_preprocess(
    model: str | None, weights: Path | None, preprocess: str | None, device: str | None
) -> "tuple[nn.Module | None, Preprocess | None]":
    from oodscope.models.opening import import_name, open_model

    if model is None and (weights or preprocess):
        raise OodscopeError("--weights and --preprocess need --model, to say what builds the classifier.")
    return (
        None if model is None else open_model(model, weights, device),
        None if preprocess is None else import_name(preprocess),
    )


def open_guard(
    path: Path, model: str | None, weights: Path | None, preprocess: str | None, device: str | None
) -> "Guard":
    from oodscope.guard.guard import load

    network, function = model_and_preprocess(model, weights, preprocess, device)
    return load(path, network, preprocess=function)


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
