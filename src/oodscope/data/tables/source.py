"""The chosen columns of a table as batches."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oodscope.data.batches import Batch, Columns, Reading, Source, Table, chunks
from oodscope.data.items import Items, encoded_row
from oodscope.data.media import Entry, batch_of, media_batches
from oodscope.data.memory import from_memory
from oodscope.data.tables import numbers
from oodscope.data.tables.columns import choose_columns, id_column, known_names
from oodscope.data.tables.delimited import is_header
from oodscope.data.tables.formats import from_lines, open_grid
from oodscope.data.tables.grid import Broken, Grid, is_blank
from oodscope.data.text import lines_of, text_batches
from oodscope.errors import OodscopeError

ENCODED_NAMES = ("input_ids", "pixel_values", "input_values", "input_features")
MOST_CELLS = 2**19  # in a batch, while each is still a Python object


def from_table(table: Table, reading: Reading) -> Source:
    fitted_sheet = reading.columns.sheet if reading.columns else None
    return _from_grid(open_grid(table, known_names(table, reading), fitted_sheet), table, reading)


def from_text_file(path: Path, table: Table, reading: Reading) -> Source:
    """One input a line, unless the first line is a table's header."""
    lines, names = lines_of(path, table.encoding), known_names(table, reading)
    first = list(islice(lines, 1))
    if first and (table.inputs or is_header(first[0].strip(), names)):
        return _from_grid(from_lines(path, chain(first, lines), names), table, reading)
    return from_memory((line.rstrip("\r\n") for line in chain(first, lines) if line.strip()), reading)


def _from_grid(grid: Grid, table: Table, reading: Reading) -> Source:
    if table.decimal not in (None, ".", ","):
        raise OodscopeError(f"The decimal mark must be . or , and not `{table.decimal}`.")
    sample = grid.sample()
    if table.inputs is None and reading.model_device is not None and set(ENCODED_NAMES) & set(grid.names):
        return _encoded(grid, reading)
    columns = choose_columns(grid, sample, table, reading)
    broken: dict[int, str] = {}
    entries = _entries(grid, columns, broken)
    if columns.holding == "text":
        batches = text_batches(entries, reading)
    elif columns.holding in ("image", "audio"):
        batches = media_batches(columns.holding, (_located(entry, grid.folder) for entry in entries), reading)
    else:
        places = [grid.names.index(name) for name in columns.inputs]
        cells = (row[place] for row in sample for place in places if columns.holding == "numbers")
        decimal = table.decimal or numbers.decimal_mark(
            cells, grid.origin, reading.columns.decimal if reading.columns else None
        )
        batches = _number_batches(entries, columns, decimal, reading)
        columns = replace(columns, decimal=decimal)
    return Source(
        _with_reasons(batches, broken), grid.count, classes=grid.classes.get(columns.label or ""), columns=columns
    )


def _entries(grid: Grid, columns: Columns, broken: dict[int, str]) -> Iterator[Entry]:
    """A broken row becomes an empty entry, and its reason is left in `broken` under its position."""
    places = [grid.names.index(name) for name in columns.inputs]
    content = itemgetter(*places)
    label = None if columns.label is None else grid.names.index(columns.label)
    classes, identifier = grid.classes.get(columns.label or ""), id_column(grid)
    for position, row in enumerate(grid.rows):
        if isinstance(row, Broken):
            broken[position], row = row.reason, [None] * len(grid.names)
        name = position if identifier is None else _text_of(row[identifier])
        yield Entry(content(row), None if label is None else _label_of(row[label], classes), name)


def _with_reasons(batches: Iterator[Batch], broken: dict[int, str]) -> Iterator[Batch]:
    start = 0
    for batch in batches:
        for row in [row for row in batch.unreadable if start + row in broken]:
            batch.unreadable[row] = broken.pop(start + row)
        start += len(batch)
        yield batch


def _text_of(cell: Any) -> str:
    """A spreadsheet's 7.0 is the label 7."""
    return "" if is_blank(cell) else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()


def _label_of(cell: Any, classes: Sequence[str] | None) -> str:
    if classes is not None and isinstance(cell, int):
        return classes[cell] if 0 <= cell < len(classes) else ""
    return unicodedata.normalize("NFC", _text_of(cell))  # or an accent spelt in two ways would make two classes


def _located(entry: Entry, folder: Path) -> Entry:
    content = entry.content
    if isinstance(content, Mapping) and "array" not in content:
        name = content.get("path") or entry.name
        return _located(entry._replace(content=content.get("bytes") or content.get("path"), name=name), folder)
    if not isinstance(content, str) or not content.strip():
        return entry
    path = Path(os.path.expanduser(content.strip().replace("\\", "/")))
    return entry._replace(
        content=path if os.path.exists(path) and not os.path.exists(folder / path) else folder / path, name=content
    )


def _number_batches(entries: Iterable[Entry], columns: Columns, decimal: str, reading: Reading) -> Iterator[Batch]:
    width = len(columns.inputs) if columns.holding == "numbers" else None
    for chunk in chunks(entries, min(reading.rows_per_batch((width or 1024,)), 1 + MOST_CELLS // (width or 1024))):
        if columns.holding == "numbers":
            values = numbers.matrix([e.content if len(columns.inputs) > 1 else [e.content] for e in chunk], decimal)
            bad = np.flatnonzero(~np.isfinite(values).all(axis=1)).tolist()
            first_bad = {row: columns.inputs[int(np.argmin(np.isfinite(values[row])))] for row in bad}
            reasons = {row: f"has no finite number in the column {name}" for row, name in first_bad.items()}
        else:
            vectors = [_vector(entry.content) for entry in chunk]
            width = width or int(np.bincount([len(vector) for vector in vectors if len(vector)] or [1]).argmax())
            reasons = {r: f"has {len(v)} numbers, not {width}" for r, v in enumerate(vectors) if len(v) != width}
            values = np.stack([np.zeros(width, np.float32) if r in reasons else v for r, v in enumerate(vectors)])
        yield batch_of(torch.from_numpy(values), chunk, reasons)


def _vector(cell: Any) -> np.ndarray[Any, Any]:
    try:
        cell = cell.strip(" []").replace(",", " ").split() if isinstance(cell, str) else cell
        return np.asarray([] if cell is None else cell, dtype=np.float32).ravel()
    except (TypeError, ValueError, OverflowError):
        return np.zeros(0, np.float32)


def _encoded(grid: Grid, reading: Reading) -> Source:
    """A dataset that has been through the model's tokenizer or processor already."""
    wanted = [name for name in grid.names if name in (*ENCODED_NAMES, "attention_mask", "token_type_ids")]
    label = next((name for name in ("label", "labels") if name in grid.names and reading.labels), None)
    columns = Columns([*wanted, wanted[0]], label, "vectors")  # a repeat, so that even one name gives a tuple

    def batches() -> Iterator[Batch]:
        for chunk in chunks(_entries(grid, columns, {}), reading.items_per_batch("encoded")):
            rows = [encoded_row(dict(zip(wanted, entry.content, strict=False))) for entry in chunk]
            yield batch_of(Items("encoded", rows), chunk, {})

    return Source(batches(), grid.count, classes=grid.classes.get(label or ""))
