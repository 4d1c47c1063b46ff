"""Each file format and table object as a `Grid`."""

import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from oodscope.data.batches import Table
from oodscope.data.tables import delimited
from oodscope.data.tables.grid import SAMPLE_ROWS, Broken, Grid, Row, from_sheet, is_blank, key
from oodscope.data.text import lines_of
from oodscope.errors import OodscopeError, decoding, listing

SUFFIXES = {".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm"}
ARROW_ROWS = 256
MOST_SHEET_ROWS = 2**24  # sixteen times what Excel allows


def is_table_object(data: object) -> bool:
    return type(data).__name__ == "DataFrame" or any(
        kind.__module__.startswith("datasets.") and kind.__name__.endswith(("Dataset", "DatasetDict"))
        for kind in type(data).__mro__
    )


def open_grid(table: Table, known_names: set[str], fitted_sheet: str | None) -> Grid:
    if not isinstance(table.data, Path):
        return _from_frame(table.data) if type(table.data).__name__ == "DataFrame" else _from_dataset(table.data)
    path, suffix = table.data, table.data.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return _from_json_lines(path, table.encoding)
    if suffix == ".parquet":
        return _from_parquet(path)
    if suffix in (".xlsx", ".xlsm"):
        return from_sheet(path, _workbook_cells(path, table.sheet, fitted_sheet), known_names)
    return from_lines(path, lines_of(path, table.encoding), known_names)


def from_lines(path: Path, lines: Iterator[str], known_names: set[str]) -> Grid:
    return from_sheet(path, delimited.cells_of(path, lines, known_names), known_names)


def _from_json_lines(path: Path, encoding: str | None) -> Grid:
    def parsed(number: int, line: str) -> dict[str, Any] | Broken:
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            return Broken(f"is not JSON (line {number}: {error})")
        return value if isinstance(value, dict) else {"text" if isinstance(value, str) else "embedding": value}

    records = (parsed(number, line) for number, line in enumerate(lines_of(path, encoding), 1) if line.strip())
    first = list(islice(records, SAMPLE_ROWS))
    names = {key(name): name for record in first if isinstance(record, dict) for name in record}

    def cells(record: dict[str, Any] | Broken) -> Row:
        if isinstance(record, Broken):
            return record
        if not record.keys() <= spellings:
            record = {names.get(key(name), name): value for name, value in record.items()}
        return [record.get(name) for name in names.values()]

    spellings = set(names.values())
    return Grid(str(path), list(names.values()), map(cells, chain(first, records)), folder=path.parent)


def _from_parquet(path: Path) -> Grid:
    from pyarrow import parquet

    def rows(file: Any) -> Iterator[Row]:
        with decoding(f"{path} is damaged", "Save it again."):
            for batch in file.iter_batches(ARROW_ROWS):
                yield from zip(*map(_arrow_cells, batch.columns), strict=True)

    with decoding(f"{path} is truncated, or is not a Parquet file", "Save it again."):
        file = parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        described = about.get("info", {}).get("features", {})
        classes = {
            name: tuple(kind["names"]) for name, kind in described.items() if isinstance(kind, dict) and "names" in kind
        }
        return Grid(str(path), file.schema_arrow.names, rows(file), file.metadata.num_rows, path.parent, classes)


def _arrow_cells(column: Any) -> Any:
    """Lists of numbers stay arrays, which saves making a Python object of each number."""
    return column.to_numpy(zero_copy_only=False) if "list<" in str(column.type)[:20] else column.to_pylist()


def _workbook_cells(path: Path, sheet: str | None, fitted_sheet: str | None) -> Iterator[tuple[Any, ...]]:
    import openpyxl

    with path.open("rb") as file, decoding(f"{path} is truncated, or is not an .xlsx workbook", "Save it again."):
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        for each in sheets:
            each.reset_dimensions()  # some writers state them wrongly
        used = [s for s in sheets if any(not is_blank(cell) for row in _sheet_rows(s) for cell in row)]
        chosen = [s for s in used if (key(s.title) == key(sheet) if sheet else s.sheet_state == "visible")]
        chosen = [s for s in chosen if key(s.title) == key(fitted_sheet or "")] or chosen
        if len(chosen) != 1 and used:
            raise OodscopeError(f"{path} has the sheets {listing(s.title for s in used)}. Choose one with --sheet.")
        yield from (row for each in chosen for row in _sheet_rows(each))


def _sheet_rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    """openpyxl fills a gap in the row numbers with empty rows, however wide it is."""
    for number, row in enumerate(sheet.values, start=1):
        if number > MOST_SHEET_ROWS:
            raise ValueError(f"it has rows past {MOST_SHEET_ROWS:,}")
        yield row


def _from_frame(frame: Any) -> Grid:
    parts = (frame.iloc[start : start + SAMPLE_ROWS].astype(object) for start in range(0, len(frame), SAMPLE_ROWS))
    rows = (row for part in parts for row in part.where(part.notna(), None).itertuples(index=False, name=None))
    return Grid("the DataFrame", [str(name) for name in frame.columns], rows, len(frame))


def _from_dataset(dataset: Any) -> Grid:
    """A Hugging Face dataset. Its pictures and sounds are decoded here, so that a bad one spoils only its row."""
    if isinstance(dataset, dict):
        raise OodscopeError(f"The dataset has the splits {listing(dataset)}. Pass one, such as dataset['train'].")
    features = dataset.features or {}
    for name, feature in features.items():
        if getattr(feature, "decode", False):
            dataset = dataset.cast_column(name, type(feature)(decode=False))
    records = iter(dataset.with_format(None))
    first = list(islice(records, 1))
    rows = (list(record.values()) for record in chain(first, records))
    classes = {name: tuple(feature.names) for name, feature in features.items() if hasattr(feature, "names")}
    return Grid(
        "the dataset", list(first[0] if first else ()), rows, getattr(dataset, "num_rows", None), classes=classes
    )
