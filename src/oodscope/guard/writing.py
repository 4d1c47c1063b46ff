"""Findings as CSV, JSON Lines or Parquet, written batch by batch."""

import csv
import io
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import BinaryIO

from oodscope import storage
from oodscope.arrays import Array
from oodscope.guard.cut import Cut
from oodscope.guard.findings import Findings

COLUMNS = ("input", "label", "confidence", "verdict", "p_value", "shift_p_value", "score", "prediction", "reason")
FORMULA = re.compile(r"[\t\r]|\s*(?![+-]\d+(\.\d+)?\Z)[=+\-@]")


def columns_of(found: Findings, cut: Cut | None) -> dict[str, Array]:
    columns = {name: getattr(found, name) for name in COLUMNS}
    return columns if cut is None else columns | {"accepted": cut.accepts(found)}


def write_columns(batches: Iterable[Mapping[str, Array]], target: storage.PathLike | BinaryIO) -> None:
    """Batches of named columns as CSV, in a file or a stream."""
    if isinstance(target, str | os.PathLike):
        with storage.replacing(target) as draft, draft.open("wb") as stream:
            write_columns(batches, stream)
        return
    for index, columns in enumerate(batches):
        text, rows = io.StringIO(), zip(*map(_csv_cells, columns.values()), strict=True)
        csv.writer(text).writerows(rows if index else [list(columns), *rows])
        target.write(text.getvalue().encode(errors="surrogateescape"))
        target.flush()


def write_json_lines(batches: Iterable[Mapping[str, Array]], stream: BinaryIO) -> None:
    for columns in batches:
        rows = zip(*map(_plain, columns.values()), strict=True)
        lines = (json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False) for row in rows)
        stream.write("".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
        stream.flush()


def write_parquet(batches: Iterable[Mapping[str, Array]], stream: BinaryIO) -> None:
    import pyarrow
    from pyarrow import parquet

    kinds = {"prediction": "int64", "accepted": "bool", "flagged": "bool"}
    kinds |= dict.fromkeys(("input", "label", "verdict", "reason"), "string")
    remaining = iter(batches)
    first = next(remaining)
    schema = pyarrow.schema([(column, kinds.get(column, "float64")) for column in first])
    with parquet.ParquetWriter(stream, schema) as writer:
        for batch in chain([first], remaining):
            columns = {name: _plain(values) for name, values in batch.items()}
            columns["input"] = [str(name).encode(errors="backslashreplace") for name in columns["input"]]
            writer.write_table(pyarrow.table(columns, schema))


WRITERS: dict[str, Callable[[Iterable[Mapping[str, Array]], BinaryIO], None]] = {
    "csv": write_columns,
    "jsonl": write_json_lines,
    "parquet": write_parquet,
}


def _plain(column: Array) -> list[object]:
    values: list[object] = column.tolist()
    return [None if value != value else value for value in values] if column.dtype.kind == "f" else values


def _csv_cells(column: Array) -> list[object]:
    values = column.tolist()
    if column.dtype.kind == "f":
        return ["" if math.isnan(value) else f"{value:.8g}" for value in values]
    # The apostrophe keeps a spreadsheet from running a text as a formula.
    return [f"'{value}" if isinstance(value, str) and FORMULA.match(value) else value for value in values]
