"""A folder of results, each filed under a digest of everything that it depends on."""

import hashlib
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from torch import Tensor, nn

import oodscope
from oodscope.data.batches import Reading, Table
from oodscope.data.hashing import row_hashes
from oodscope.data.items import Items
from oodscope.data.opening import open_data
from oodscope.features import Features
from oodscope.models.fingerprint import weights_hash
from oodscope.processes import Team
from oodscope.storage import tensor_bytes

SELF_CONTAINED = (".npz", ".npy", ".safetensors")


class Cache:
    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or Path(os.environ.get("OODSCOPE_CACHE") or Path.home() / ".cache" / "oodscope")

    @contextmanager
    def slot(self, kind: str, *dependencies: object, team: Team | None = None) -> Iterator[Path]:
        """The file for a result, which exists if that is finished. Other processes wait for this one, but for
        those of a `team`, which enter together."""
        team = team or Team()
        (self.folder / kind).mkdir(parents=True, exist_ok=True)
        path = self.folder / kind / f"{team.broadcast(digest([oodscope.__version__, *dependencies]))}.safetensors"
        with FileLock(path.with_suffix(".lock")) if team.leads else nullcontext():
            team.wait()
            team.require_same(path.exists(), "The processes must share the cache. Name a folder on a shared disk.")
            yield path


def digest(thing: object, reading: Reading | None = None) -> str:
    """`reading` says how any tables in it are read."""
    hashed = hashlib.sha256()
    for piece in _pieces(thing, reading or Reading()):
        hashed.update(f"{piece}\n".encode(errors="backslashreplace") if isinstance(piece, str) else piece)
    return hashed.hexdigest()[:32]


def _pieces(thing: object, reading: Reading) -> Iterator[str | bytes | memoryview]:
    if isinstance(thing, Tensor):
        yield from (f"{thing.dtype} {tuple(thing.shape)}", tensor_bytes(thing))
    elif isinstance(thing, np.ndarray):
        yield from (f"{thing.dtype} {thing.shape}", thing.tobytes())
    elif isinstance(thing, nn.Module):
        yield from (repr(thing), repr(getattr(thing, "preprocess", None)), weights_hash(thing))
        yield from _users_code(thing)
    elif isinstance(thing, Features):
        yield from _pieces([thing.matrices(), thing.labels], reading)
    elif isinstance(thing, Mapping):
        yield from _pieces(sorted(thing.items()), reading)
    elif isinstance(thing, list | tuple):
        yield f"{len(thing)} parts"
        for part in thing:
            yield from _pieces(part, reading)
    elif isinstance(thing, Table):
        yield from _table_pieces(thing, reading)
    elif isinstance(thing, Path):
        yield from _path_pieces(thing)
    else:
        yield repr(thing)


def _users_code(model: nn.Module) -> Iterator[str]:
    """The files that define the model's own layers, since what a `forward` does shows in nothing else."""
    for name in sorted({type(layer).__module__ for layer in model.modules()}):
        if name.partition(".")[0] not in ("torch", "oodscope"):
            with suppress(OSError, TypeError, KeyError):  # as for a class typed at the prompt
                yield inspect.getsource(sys.modules[name])


def _path_pieces(path: Path) -> Iterator[str | bytes]:
    """Files are known by their path, size and time of change, since reading them all could take hours."""
    files = (Path(folder, name) for folder, _, names in os.walk(path, followlinks=True) for name in names)
    for file in sorted(files) if path.is_dir() else [path]:
        status = file.stat() if file.exists() else None
        yield f"{file.absolute()} {status and (status.st_size, status.st_mtime_ns)}"


def _table_pieces(table: Table, reading: Reading) -> Iterator[str | bytes | memoryview]:
    """A table may name other files, so it is known by what is read from it."""
    path = Path(str(table.data))
    if path.is_dir() or path.suffix.lower() in SELF_CONTAINED:
        yield from (repr(table), *_path_pieces(path))
        return
    for batch in open_data(table, reading).batches:
        content: object = batch.inputs
        if isinstance(batch.inputs, Items):  # a text's row hash ignores its case and spacing
            content = batch.inputs.values if batch.inputs.kind == "text" else row_hashes(batch.inputs)
        yield from _pieces([content, batch.labels], reading)
