import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oodscope.cli import shared
from oodscope.errors import OodscopeError

if TYPE_CHECKING:
    from oodscope.guard.findings import Findings


class Format(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    PARQUET = "parquet"


def check(
    guard: shared.GuardFile,
    data: Annotated[Path, typer.Argument(metavar="DATA", help=shared.DATA_HELP)],
    model: shared.Model = None,
    weights: shared.Weights = None,
    preprocess: shared.Function = None,
    out: Annotated[Path | None, typer.Option(help="A .csv, .jsonl or .parquet file, not standard output.")] = None,
    format: Annotated[Format | None, typer.Option(help="By default that of --out, or else CSV.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write an HTML page of the flagged inputs here.")] = None,
    examples: Annotated[Path | None, typer.Option(help="The training data, to show beside them.")] = None,
    input_column: shared.InputColumn = None,
    encoding: shared.Encoding = None,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
    device: shared.Device = None,
    batch_size: shared.BatchSize = None,
) -> None:
    """Give each input a verdict. Exits with 3 if any is invalid."""
    shared.check_outputs([out, report], [guard, data, model, weights, examples])
    chosen = format or (out.suffix.lower().lstrip(".") if out else "") or Format.CSV
    if chosen not in list(Format):
        raise OodscopeError(f"Cannot tell the format of {out}. End it in .csv, .jsonl or .parquet, or give --format.")
    if examples is not None and report is None:
        raise OodscopeError("--examples fills the page of --report. Give both, or neither.")

    from oodscope import progress, storage
    from oodscope.guard.writing import WRITERS

    opened = shared.open_guard(guard, model, weights, preprocess, device)
    counts: Counter[str] = Counter()
    review = None
    if report is not None:
        from oodscope.evaluation.review import Review

        review = Review(opened, examples)
    batches = opened.stream(
        shared.data_reader(input_column, None, False, encoding, decimal, sheet)(data), batch_size=batch_size
    )

    def findings() -> "Iterator[Findings]":
        for seen, found in batches:
            counts.update(found.counts())
            if opened.cut is not None:
                counts["accepted"] += int(opened.cut.accepts(found).sum())
            if review is not None:
                review.add(seen, found)
            yield found

    with ExitStack() as stack:
        stream = sys.stdout.buffer
        if out is not None:
            stream = stack.enter_context(stack.enter_context(storage.replacing(out)).open("wb"))
        elif stream.isatty():
            stack.enter_context(progress.shown(False))  # a bar would be drawn over the rows
        WRITERS[chosen](findings(), stream, opened.cut)
    if review is not None and report is not None:
        review.write_html(report)
    shared.say(", ".join(f"{count:,} {verdict}" for verdict, count in counts.items()))
    if counts["invalid"]:
        raise typer.Exit(shared.SOME_INVALID)
