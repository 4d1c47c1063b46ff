import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, TextIO

import typer

from oodscope.cli import shared

SOME_INVALID = 3


def check(
    guard: shared.GuardFile,
    data: Annotated[Path, typer.Argument(metavar="DATA", help=shared.DATA_HELP)],
    model: shared.Model = None,
    weights: shared.Weights = None,
    preprocess: shared.Function = None,
    out: Annotated[Path | None, typer.Option(help="Write the CSV here, not to standard output.")] = None,
    device: shared.Device = None,
    batch_size: shared.BatchSize = None,
) -> None:
    """Give each input a verdict, as CSV. Exits with 3 if any is invalid."""
    shared.check_outputs([out], [guard, data, weights])

    from oodscope import progress, storage

    counts: Counter[str] = Counter()
    with ExitStack() as stack:
        batches = shared.open_guard(guard, model, weights, preprocess, device).stream(data, batch_size=batch_size)
        stream: TextIO = sys.stdout
        if out is not None:
            draft = stack.enter_context(storage.replacing(out))
            stream = stack.enter_context(draft.open("w", encoding="utf-8", errors="surrogateescape", newline=""))
        elif stream.isatty():
            stack.enter_context(progress.shown(False))  # a bar would be drawn over the rows
        for _, found in batches:
            found.write_csv(stream, header=not counts)
            counts.update(found.counts())
    shared.say(", ".join(f"{count:,} {verdict}" for verdict, count in counts.items()))
    if counts["invalid"]:
        raise typer.Exit(SOME_INVALID)
