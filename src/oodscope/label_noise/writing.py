"""Named columns as CSV, in a file or a stream."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from typing import BinaryIO

from oodscope import storage
from oodscope.arrays import Array
from oodscope.guard.writing import csv_cells


def write_columns(batches: Iterable[Mapping[str, Array]], target: storage.PathLike | BinaryIO) -> None:
    if isinstance(target, str | os.PathLike):
        with storage.replacing(target) as draft, draft.open("wb") as stream:
            write_columns(batches, stream)
        return
    for index, columns in enumerate(batches):
        text, rows = io.StringIO(), zip(*map(csv_cells, columns.values()), strict=True)
        csv.writer(text).writerows(rows if index else [list(columns), *rows])
        target.write(text.getvalue().encode(errors="surrogateescape"))
        target.flush()
