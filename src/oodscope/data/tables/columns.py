"""Deciding which columns are the inputs and the label: by option, by name, or where only one reading is left."""

import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, get_args

import numpy as np
from PIL import Image

from oodscope.data.batches import Columns, Holding, Reading, Table
from oodscope.data.media import medium_of
from oodscope.data.tables.grid import SAMPLE_ROWS, Grid, is_blank, key
from oodscope.data.tables.numbers import MISSING, looks_numeric, parse
from oodscope.errors import OodscopeError, listing

SURE_LABEL_NAMES = {"label", "labels", "class", "target", "y"}
LABEL_NAMES = SURE_LABEL_NAMES | {"category", "intent", "sentiment", "topic", "outcome", "class name", "label name"}
INPUT_NAMES = {"text", "sentence", "review", "message", "query", "utterance", "image", "img", "audio", "embedding"}
INPUT_NAMES |= {"embeddings", "path", "file", "filename", "file name", "filepath", "file path", "input", "vector"}
HEADER_WORDS = {"body", "comment", "content", "description", "id", "prompt", "question", "subject", "ticket", "tweet"}
ID_NAME = re.compile(r"(.* )?(id|idx|uuid)|index|row|unnamed: \d+|index level \d+|#|")
VECTOR = re.compile(r"\[[\d\s,.eE+-]+\]")
DATE = re.compile(r"\d{1,4}[./-]\d{1,2}[./-]\d{1,4}([ T][\d:.+ZAPM -]+)?")
SURVEYED_CELLS = 100


@dataclass(frozen=True)
class _Column:
    name: str
    holding: Holding | Literal["other"]
    distinct: int
    filled: int
    sparse: bool
    fractional: bool
    words: float
    """The mean number in a cell of text, taking eight characters as a word in scripts without spaces."""

    @property
    def is_id(self) -> bool:
        return _is_id(self.name)

    @property
    def class_like(self) -> bool:
        return (
            self.holding in ("text", "numbers")
            and self.distinct <= self.filled / 2
            and self.words < 4
            and not self.sparse
        )


def known_names(table: Table, reading: Reading) -> set[str]:
    """Names by which a header can be recognised."""
    fitted = () if reading.columns is None else (*reading.columns.inputs, reading.columns.label)
    return (
        LABEL_NAMES
        | INPUT_NAMES
        | HEADER_WORDS
        | {key(name) for name in (*_named(table), table.label, *fitted) if name}
    )


def choose_columns(grid: Grid, sample: list[Sequence[Any]], table: Table, reading: Reading) -> Columns:
    columns = [_survey(name, [row[index] for row in sample]) for index, name in enumerate(grid.names)]
    fitted = reading.columns
    label = _by_name(grid, columns, [table.label])[0] if table.label else _label_by_name(columns, table, fitted)
    free = [column for column in columns if column is not label]
    if names := _named(table):
        inputs = _by_name(grid, columns, names)
    elif fitted is not None and (
        fitted.holding == "numbers" or any(key(c.name) == key(fitted.inputs[0]) for c in free)
    ):
        inputs = _by_name(grid, columns, fitted.inputs)
    elif fitted is None:
        inputs = _inputs_by_content(grid, free, reading.kind)
    else:  # another name will do only where nothing else could be meant
        inputs = _inputs_by_content(grid, free, fitted.holding)
        if key(inputs[0].name) not in INPUT_NAMES and sum(not column.is_id for column in free) > 1:
            inputs = _by_name(grid, columns, fitted.inputs)
    holding = _holding(grid, inputs, reading)
    if holding == "numbers" and fitted is not None and {*map(key, fitted.inputs)} == {key(c.name) for c in inputs}:
        inputs = _by_name(grid, columns, fitted.inputs)
    if not reading.labels:
        label = None
    elif label is None and (fitted is None or fitted.label is not None):
        label = _label_by_content(grid, [column for column in free if column not in inputs])
    if reading.labels and fitted is None and not table.label:
        _require_plausible(grid, label, [] if names else inputs)
    read = {column.name for column in (*inputs, label) if column is not None}
    ignored = [name for name in grid.names if name and name not in read]
    return Columns(
        [column.name for column in inputs], label.name if label else None, holding, ignored, sheet=table.sheet
    )


def _require_plausible(grid: Grid, label: _Column | None, guessed_inputs: list[_Column]) -> None:
    remedy = "Choose with --label-column, or give --no-labels."
    if label is not None and not label.class_like and (label.fractional or label.distinct > 0.9 * label.filled > 45):
        raise OodscopeError(
            f"In {grid.origin}, the column {label.name} holds no classes, as it rarely repeats. {remedy}"
        )
    discrete = [column for column in guessed_inputs if column.class_like and not column.fractional]
    if (
        label is None
        and len(discrete) == 1 < len(guessed_inputs)
        and discrete[0] in (guessed_inputs[0], guessed_inputs[-1])
    ):
        raise OodscopeError(f"In {grid.origin}, the column {discrete[0].name} may be the label or an input. {remedy}")


def id_column(grid: Grid) -> int | None:
    found = [index for index, name in enumerate(grid.names) if _is_id(name)]
    return found[0] if len(found) == 1 else None


def _is_id(name: str) -> bool:
    return bool(ID_NAME.fullmatch(key(name)) or re.search(r"[a-z](ID|Id)$", name))


def _named(table: Table) -> Sequence[str]:
    return [table.inputs] if isinstance(table.inputs, str) else table.inputs or []


def _by_name(grid: Grid, columns: list[_Column], names: Sequence[str]) -> list[_Column]:
    by_key: dict[str, list[_Column]] = {}
    for column in columns:
        by_key.setdefault(key(column.name), []).append(column)
    if missing := [name for name in names if key(name) not in by_key]:
        raise OodscopeError(
            f"{grid.origin} has no column {listing(missing)}. Its columns are {listing(grid.names, 20)}. "
            "Rename them, or choose with --input-column and --label-column."
        )
    if repeated := [name for name in names if len(by_key[key(name)]) > 1]:
        raise OodscopeError(f"{grid.origin} has several columns named {listing(repeated)}. Rename all but one.")
    return [by_key[key(name)][0] for name in names]


def _label_by_name(columns: list[_Column], table: Table, fitted: Columns | None) -> _Column | None:
    inputs = {*map(key, _named(table) or (fitted.inputs if fitted else ()))}
    for names in ({key(fitted.label)} if fitted and fitted.label else set(), {"label"}, SURE_LABEL_NAMES, LABEL_NAMES):
        found = [column for column in columns if key(column.name) in names - inputs]
        if any(key(column.name) == "x" for column in columns):  # beside x, y may be a coordinate
            found = [column for column in found if key(column.name) != "y" or column.class_like]
        if len(found) == 1:
            return found[0]
        if found:
            break
    return None


def _label_by_content(grid: Grid, columns: list[_Column]) -> _Column | None:
    # One value throughout a full sample may be the first class of a sorted table.
    found = [c for c in columns if c.class_like and not c.is_id and (c.distinct > 1 or c.filled == SAMPLE_ROWS)]
    if len(found) > 1:
        raise OodscopeError(
            f"In {grid.origin}, any of {listing(column.name for column in found)} could be the label. "
            "Choose with --label-column, or give --no-labels."
        )
    return found[0] if found else None


def _inputs_by_content(grid: Grid, columns: list[_Column], wanted: str | None) -> list[_Column]:
    lone = len(columns) == 1 and not (columns[0].is_id and columns[0].holding == "numbers")
    usable = [column for column in columns if lone or not (column.is_id or column.sparse)]
    numbers = [column for column in usable if column.holding == "numbers"]
    ambiguous = [column.name for column in numbers if key(column.name) in SURE_LABEL_NAMES - {"y"}]
    if ambiguous and wanted in (None, "tensor"):
        raise OodscopeError(f"In {grid.origin}, {listing(ambiguous)} may be a label. Choose with --input-column.")
    kinds = {None: get_args(Holding), "tensor": ("image", "vectors", "numbers")}.get(wanted, (wanted,))
    singles = [column for column in usable if column.holding in kinds and column.holding != "numbers"]
    named = [column for column in singles if key(column.name) in INPUT_NAMES]
    rich = [c for c in singles if c.holding != "text" or (c.words > 1.5 and not c.class_like)]
    options = [[column] for column in named or rich or ([] if numbers and "numbers" in kinds else singles)]
    # One or two numbers beside a text or file are its metadata, such as a rating; more may be the data.
    terse = any(column.holding == "text" and column.words < 3 for column in rich)
    if "numbers" in kinds and numbers and (not options or (not named and (len(numbers) > 2 or terse))):
        options.append(numbers)
    if len(options) == 1:
        return options[0]
    choices = listing(" + ".join(column.name for column in option[:3]) for option in options)
    problem = f"the input could be any of {choices}" if options else f"no column holds {wanted or 'usable'} input"
    raise OodscopeError(
        f"In {grid.origin}, {problem}. Its columns are {listing(grid.names, 20)}. Choose with --input-column."
    )


def _holding(grid: Grid, inputs: list[_Column], reading: Reading) -> Holding:
    if reading.columns is not None and reading.columns.holding == "numbers":
        return "numbers"
    if len(inputs) == 1 and reading.kind == "text":
        return "text"
    holding = inputs[0].holding
    if holding == "other" or (len(inputs) > 1 and any(column.holding != "numbers" for column in inputs)):
        raise OodscopeError(
            f"In {grid.origin}, the input must be one column of texts, files or embeddings, or any number of "
            f"numeric columns, not {listing(column.name for column in inputs)}. Choose with --input-column."
        )
    return holding


def _survey(name: str, cells: list[Any]) -> _Column:
    filled = [cell for cell in cells if not is_blank(cell)]
    spread = filled[:: max(1, len(filled) // SURVEYED_CELLS)]
    counts = Counter(_holding_of(cell) for cell in spread if not (isinstance(cell, str) and key(cell) in MISSING))
    holding = counts.most_common(1)[0][0] if counts else "text" if filled else "other"
    scalar = holding in ("text", "numbers")
    words = fmean(max(len(str(cell).split()), len(str(cell)) // 8) for cell in spread) if holding == "text" else 0
    fractional = holding == "numbers" and any(parse(cell, ".") % 1 > 0 or parse(cell, ",") % 1 > 0 for cell in spread)
    return _Column(
        name,
        holding,
        len(set(map(str, filled))) if scalar else len(filled),
        len(filled),
        2 * len(filled) < len(cells),
        fractional,
        words,
    )


def _holding_of(cell: Any) -> Holding | Literal["other"]:
    if looks_numeric(cell):
        return "numbers"
    if isinstance(cell, str):
        if VECTOR.fullmatch(cell.strip()):
            return "vectors"
        return "other" if DATE.fullmatch(cell.strip()) else medium_of(cell.strip()) or "text"
    if isinstance(cell, list | np.ndarray):
        return "vectors" if len(cell) and isinstance(cell[0], int | float | np.number) else "other"
    if isinstance(cell, Mapping) and cell.keys() == {"path", "bytes"}:  # how Hugging Face stores media
        return medium_of(str(cell["path"])) or ("image" if _is_image(cell["bytes"]) else "audio")
    if isinstance(cell, Mapping) and "sampling_rate" in cell:
        return "audio"
    return "image" if isinstance(cell, Image.Image) else "other"


def _is_image(content: bytes | None) -> bool:
    try:
        Image.open(io.BytesIO(content or b""))
    except OSError:
        return False
    return True
