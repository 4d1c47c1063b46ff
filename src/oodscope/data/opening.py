"""The one entry point for data of any kind."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from oodscope.data import media, text
from oodscope.data.batches import Reading, Source, Table
from oodscope.data.memory import from_memory, is_indexed
from oodscope.data.numpy_files import from_npy, from_npz
from oodscope.data.sharing import Dealt
from oodscope.data.tables import formats
from oodscope.data.tables.source import from_table, from_text_file
from oodscope.errors import OodscopeError
from oodscope.features import Features

FORMATS = (
    "Data is a folder or file of images or sounds; a .csv, .tsv, .jsonl, .parquet or .xlsx table; a .txt file "
    "or - for standard input, with one text a line; a .npy or .npz array; or saved .safetensors features."
)


def open_data(data: Any, reading: Reading) -> Source:
    if reading.batch_size is not None and reading.batch_size < 1:
        raise OodscopeError(f"The batch size must be at least 1, not {reading.batch_size}.")
    if isinstance(data, Dealt):
        return replace(open_data(data.data, reading), turn=(data.rank, data.size))
    table = data if isinstance(data, Table) else Table(data)
    if table.label is False:
        reading = replace(reading, labels=False)
    if isinstance(table.data, str | os.PathLike):
        return _open_path(Path(table.data), table, reading)
    return from_table(table, reading) if formats.is_table_object(table.data) else from_memory(table.data, reading)


def is_dataset(data: object) -> bool:
    """Whether `open_data` reads this sample by sample, by its row numbers."""
    return not formats.is_table_object(data) and is_indexed(data)


def _open_path(path: Path, table: Table, reading: Reading) -> Source:
    if path != text.STANDARD_INPUT and not os.path.exists(path := Path(os.path.expanduser(path))):
        hint = " To check one text, put it in a list." if reading.kind == "text" else ""
        raise OodscopeError(f"There is no file or folder at {path}. Check the path.{hint}")
    suffix = path.suffix.lower()
    if path == text.STANDARD_INPUT or (suffix in (".txt", ".text") and path.is_file()):
        return from_text_file(path, table, reading)
    if path.is_dir():
        return media.from_folder(path, reading)
    if media.medium_of(path):
        return from_memory([path], reading)
    if suffix in formats.SUFFIXES:
        return from_table(replace(table, data=path), reading)
    if suffix in (".npz", ".npy"):
        return (from_npz if suffix == ".npz" else from_npy)(path, reading)
    if suffix == ".safetensors":
        return from_memory(Features.load(path), reading)
    raise OodscopeError(f"Cannot read {path}. {FORMATS}")
