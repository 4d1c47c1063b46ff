"""The one entry point for data of any kind."""

import os
from pathlib import Path
from typing import Any

from oodscope.data import images
from oodscope.data.batches import Reading, Source
from oodscope.data.memory import from_memory
from oodscope.data.npz import from_npz
from oodscope.errors import OodscopeError
from oodscope.features import Features


def open_data(data: Any, reading: Reading) -> Source:
    if reading.batch_size is not None and reading.batch_size < 1:
        raise OodscopeError(f"The batch size must be at least 1, not {reading.batch_size}.")
    if isinstance(data, Source):
        return data
    if not isinstance(data, str | os.PathLike):
        return from_memory(data, reading)
    path = Path(data).expanduser()
    suffix = path.suffix.lower()
    if not path.exists():
        raise OodscopeError(f"There is no file or folder at {path}. Check the path.")
    if path.is_dir():
        return images.from_folder(path, reading)
    if suffix in images.SUFFIXES:
        return images.from_files([path], None, reading)
    if suffix == ".npz":
        return from_npz(path, reading)
    if suffix == ".safetensors":
        return from_memory(Features.load(path), reading)
    raise OodscopeError(
        f"Cannot read {path}. Data is a folder of images, one image, an .npz file or a .safetensors "
        "file of saved features."
    )
