"""Options and output that several commands have in common."""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from oodscope.errors import OodscopeError

if TYPE_CHECKING:
    from oodscope.guard.guard import Guard
    from oodscope.report.tables import Table
    from oodscope.studies.report import Report

DATA_HELP = "A folder of images or sounds, a table, a text file (- for standard input), or a NumPy file."
SOME_INVALID = 3  # the exit status
UNWRAPPED_WIDTH = 200  # when output goes to a file or pipe

GuardFile = Annotated[Path, typer.Argument(metavar="GUARD", help="A file written by `oodscope fit`.")]
Model = Annotated[
    str | None, typer.Option(help="A file from `oodscope train`, a hub name, a model's folder, or MODULE:CALLABLE.")
]
Weights = Annotated[
    Path | None, typer.Option(help="For MODULE:CALLABLE, its state_dict, as .safetensors or from torch.save.")
]
Function = Annotated[
    str | None, typer.Option("--preprocess", metavar="MODULE:CALLABLE", help="Applied to each batch of inputs.")
]
ClassNames = Annotated[str | None, typer.Option(help="Class names in the model's order, with commas between.")]
ImageSize = Annotated[str | None, typer.Option(help="Resize and crop images to this: 224, or 240x320 (HxW).")]
Mean = Annotated[str | None, typer.Option(help="Subtracted from inputs: one number, or one a channel.")]
Std = Annotated[str | None, typer.Option(help="Then divides them. Both are saved with the result.")]
EmbeddingLayer = Annotated[str | None, typer.Option(help="The layer that gives the embedding.")]
StyleLayer = Annotated[str | None, typer.Option(help="The layer that gives the style statistics.")]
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
DataFolder = Annotated[Path, typer.Option(help="The folder of the data: .npz files, or OpenOOD's image lists.")]
Download = Annotated[bool, typer.Option("--download", help="Fetch missing sets into it, through torchvision.")]
ResultsFolder = Annotated[Path | None, typer.Option(help="A folder for results.json, results.md and report.html.")]
Preset = Annotated[str, typer.Option(help="small, for a CPU; or paper, the published schedules, for a GPU.")]
Seeds = Annotated[list[int] | None, typer.Option("--seed", min=0, help="Of a training run; repeat it for several.")]
Epochs = Annotated[int | None, typer.Option(min=1, help="The length of every training, in place of the preset's.")]
CacheFolder = Annotated[Path | None, typer.Option(help="For networks and features. By default ~/.cache/oodscope.")]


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
    from oodscope.models.opening import import_name, is_model_file, open_model

    is_code = model is not None and ":" in model and not Path(model).exists()
    if not is_code and (weights or (preprocess and not is_model_file(model))):
        raise OodscopeError(
            "--weights and --preprocess need --model MODULE:CALLABLE, to say what builds the classifier."
        )
    function = None if preprocess is None else import_name(preprocess)
    return open_model(model, weights, function, device) if model and is_code else model, function


def normalised(function: Any, mean: str | None, std: str | None) -> Any:
    """The preprocessing: the `function` of --preprocess, or else that of --mean and --std."""
    from oodscope import Normalize

    if function and (mean or std):
        raise OodscopeError("Give either --preprocess or --mean and --std; the function can normalise too.")
    return Normalize(_numbers(mean or "0", "--mean"), _numbers(std or "1", "--std")) if mean or std else function


def image_size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    sides = _numbers(text.lower().replace("x", ","), "--image-size")
    if len(sides) > 2 or not all(side.is_integer() for side in sides):
        raise OodscopeError(f"--image-size must be one whole number, or two such as 240x320, not `{text}`.")
    return int(sides[0]), int(sides[-1])


def names(text: str | None) -> list[str] | None:
    return None if text is None else [each.strip() for each in text.split(",")]


def _numbers(text: str, option: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise OodscopeError(f"{option} must be given in numbers, not `{text}`. See --help.") from None


def open_guard(
    path: Path, model: str | None, weights: Path | None, preprocess: str | None, device: str | None
) -> "Guard":
    from oodscope.guard.guard import load

    network, function = model_and_preprocess(model, weights, preprocess, device)
    return load(path, network, preprocess=function, device=device)


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """Refuse, before any long work, an output that cannot be written or that would replace an input."""
    # --model is text, as it may also be a name, or the files of an ensemble with + between.
    taken = {Path(part).resolve() for path in inputs if path for part in (path, *str(path).split("+"))}
    for path in filter(None, outputs):
        if path.resolve() in taken:
            raise OodscopeError(f"Writing {path} would replace another file of this command. Choose another name.")
        if path.is_dir() or not path.resolve().parent.is_dir():
            raise OodscopeError(f"Cannot write {path}. Name a file in a folder that exists.")
        taken.add(path.resolve())


def require_csv(out: Path | None) -> None:
    if out is not None and out.suffix.lower() not in ("", ".csv"):
        raise OodscopeError(f"This command writes CSV, not {out.suffix}. End the name of --out in .csv.")


def check_folder(out: Path | None) -> None:
    if out is not None and not next(each for each in (out, *out.absolute().parents) if each.exists()).is_dir():
        raise OodscopeError(f"Cannot write into {out}, as a file is in the way. Name a folder.")


def leads() -> bool:
    """Of the processes that a launcher starts, only the first writes and speaks."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def publish(report: "Report", out: Path | None) -> None:
    show(report.tables())
    if out is not None and leads():
        report.write(out)
        say(f"Saved results.json, results.md and report.html in {out}")


def show(tables: "Iterable[Table]") -> None:
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else UNWRAPPED_WIDTH)
    for table in tables if leads() else ():
        console.print(table)


def say(message: str) -> None:
    if leads():
        typer.echo(message, err=True)
