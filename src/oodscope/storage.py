"""Writing files whole or not at all, and the safetensors container that every saved object uses."""

import errno
import hashlib
import json
import math
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from oodscope.errors import OodscopeError, decoding

PathLike: TypeAlias = str | os.PathLike[str]
Json: TypeAlias = dict[str, Any]
Tensors: TypeAlias = dict[str, Tensor]

FORMAT_VERSION = 1
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only if the block succeeds."""
    if Path(path).exists() and not Path(path).is_file():
        yield Path(path)  # a device or pipe, such as /dev/null, must not be replaced
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise OodscopeError(f"Cannot write {path}: its folder does not exist. Create the folder first.")
    draft = target.with_name(f".oodscope-{secrets.token_hex(8)}.part")
    try:
        draft.touch()
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)
    except OSError as error:
        if error.filename == str(draft) or (error.filename is None and error.errno in NO_ROOM):
            raise OSError(error.errno, os.strerror(error.errno or 0), os.fspath(path)) from error  # not the draft
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: PathLike, content: Json) -> None:
    write_text(path, json.dumps(plain(content), indent=2) + "\n")


def plain(value: Any) -> Any:
    """As JSON can hold it: arrays as lists, and None for NaN and infinity."""
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_tensors(path: PathLike, kind: str, content: Json, tensors: Mapping[str, Tensor]) -> None:
    """Save tensors and a JSON description as one file of the given kind."""
    # Copies, because safetensors refuses views and tensors that share memory.
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    text = json.dumps(content)
    metadata = {
        "format": f"oodscope-{kind}",
        "format_version": str(FORMAT_VERSION),
        "content": text,
        "checksum": _checksum(text, copies),
    }
    with replacing(path) as draft:
        draft.write_bytes(save(copies, metadata))


@contextmanager
def reading_tensors(path: PathLike, kind: str) -> Iterator[tuple[Json, Tensors]]:
    """Yield what `write_tensors` saved. Any error of the block but an `OodscopeError` is reported as damage."""
    if not Path(path).is_file():
        raise OodscopeError(f"There is no {kind} file at {path}. Check the path.")
    damaged = f"{path} is truncated or damaged, or is not an oodscope {kind} file"
    with decoding(damaged, "Copy it again from its source, or save it again."):
        with safe_open(os.fspath(path), framework="pt") as file:
            metadata = file.metadata() or {}
            _check_format(path, kind, metadata)
            names = file.keys()
            # Cloned out of the memory map, so that the file may be overwritten later.
            tensors = {name: file.get_tensor(name).clone() for name in names}
        if metadata["checksum"] != _checksum(metadata["content"], tensors):
            raise ValueError("its checksum does not match")
        yield json.loads(metadata["content"]), tensors


def kind_of(path: PathLike) -> str | None:
    """What `write_tensors` called the file; None for any other file."""
    try:
        with safe_open(os.fspath(path), framework="pt") as file:
            stated: str = (file.metadata() or {}).get("format", "")
    except (SafetensorError, OSError):
        return None
    return stated.removeprefix("oodscope-") if stated.startswith("oodscope-") else None


def nest(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def unnest(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    start = f"{prefix}."
    return {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}


def tensor_bytes(tensor: Tensor) -> memoryview:
    """The values in row-major order, for hashing."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _check_format(path: PathLike, kind: str, metadata: Mapping[str, str]) -> None:
    found = metadata.get("format", "")
    if found != f"oodscope-{kind}":
        holds = f"an {found} file" if found.startswith("oodscope-") else "another kind of safetensors file"
        raise OodscopeError(f"{path} is {holds}, not an oodscope {kind} file. Check the path.")
    if (version := int(metadata["format_version"])) > FORMAT_VERSION:
        raise OodscopeError(
            f"{path} was saved by a newer oodscope (format version {version}; this one reads up to "
            f"{FORMAT_VERSION}). Upgrade oodscope to open it."
        )


def _checksum(content: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(content.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor_bytes(tensor))
    return digest.hexdigest()
