import sys
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from oodscope.cli import shared
from oodscope.errors import OodscopeError

DRIFTED = 4  # the exit status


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
    false_discovery: Annotated[
        float | None, typer.Option(help="Add a column `flagged`: novel inputs, of which about this share is ordinary.")
    ] = None,
    drift: Annotated[  # not --monitor, which torchrun would take for one of its own options
        bool, typer.Option("--drift", help="Monitor DATA, which must be in order of arrival, for drift.")
    ] = False,
    drift_state: Annotated[
        Path | None, typer.Option(help="Monitor, going on from this file if it exists, and save to it.")
    ] = None,
    drift_false_alarm: Annotated[
        float | None, typer.Option(help="Monitor, with this chance of ever raising a false alarm; by default 0.05.")
    ] = None,
    input_column: shared.InputColumn = None,
    encoding: shared.Encoding = None,
    decimal: shared.Decimal = None,
    sheet: shared.Sheet = None,
    device: shared.Device = None,
    batch_size: shared.BatchSize = None,
) -> None:
    """Give each input a verdict. Exits with 4 after a drift alarm, or else with 3 if any input is invalid."""
    shared.check_outputs([out, report, drift_state], [guard, data, model, weights, examples])
    chosen = format or (out.suffix.lower().lstrip(".") if out else "") or Format.CSV
    if chosen not in list(Format):
        raise OodscopeError(f"Cannot tell the format of {out}. End it in .csv, .jsonl or .parquet, or give --format.")
    if examples is not None and report is None:
        raise OodscopeError("--examples fills the page of --report. Give both, or neither.")

    from oodscope import progress, storage
    from oodscope.guard.checking import Checking
    from oodscope.guard.writing import WRITERS
    from oodscope.processes import Team

    with Team.launched() as team, ExitStack() as stack:
        opened = shared.open_guard(guard, model, weights, preprocess, device)
        job = Checking(opened, team, false_discovery=false_discovery)
        if drift or drift_state is not None or drift_false_alarm is not None:
            job.monitor = opened.monitor() if drift_false_alarm is None else opened.monitor(drift_false_alarm)
            job.on_alarm = lambda alarm: shared.say(f"Drift alarm. {alarm}")
            if drift_state is not None and drift_state.exists() and job.monitor.resume(drift_state).alarm:
                shared.say(f"Drift alarm from an earlier run. {job.monitor.alarm}")
            if data.is_dir():
                shared.say("The monitor takes files in the order of their paths, which must be that of their arrival.")
        review = None
        if report is not None:
            from oodscope.evaluation.review import Review

            review = Review(opened, examples)
            job.review = review.add
        rows = job.rows(shared.data_reader(input_column, None, False, encoding, decimal, sheet)(data), batch_size)
        if not team.leads:
            return
        stream = sys.stdout.buffer
        if out is not None:
            stream = stack.enter_context(stack.enter_context(storage.replacing(out)).open("wb"))
        elif stream.isatty():
            stack.enter_context(progress.shown(False))  # a bar would be drawn over the rows
        WRITERS[chosen](rows, stream)
    if review is not None and report is not None:
        review.write_html(report)
    shared.say(", ".join(f"{count:,} {verdict}" for verdict, count in job.counts.items()))
    if job.drifted(drift_state):
        raise typer.Exit(DRIFTED)
    if job.monitor is not None:
        shared.say(f"No drift alarm in {job.monitor.inputs:,} inputs.")
    if job.counts["invalid"]:
        raise typer.Exit(shared.SOME_INVALID)
