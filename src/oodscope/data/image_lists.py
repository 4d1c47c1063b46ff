"""OpenOOD's image lists: text files with a relative path and a class number on each line."""

import os
from itertools import islice
from pathlib import Path, PurePosixPath

import numpy as np

from oodscope.arrays import Array
from oodscope.data.media import medium_of
from oodscope.data.text import lines_of
from oodscope.errors import OodscopeError

ROOTS = ("images_classic", "images_largescale", "images", "covid_images")


def is_image_list(path: Path) -> bool:
    """As against a file of texts: one of its first lines starts with an image's name."""
    first = (
        islice(filter(str.strip, lines_of(path, None)), 5) if path.suffix.lower() == ".txt" and path.is_file() else ()
    )
    return any(medium_of(line.strip().rsplit(maxsplit=1)[0]) == "image" for line in first)


def read_image_list(path: Path, root: Path | None = None) -> tuple[list[Path], Array]:
    """The files and their labels. Without a `root`, the list must lie where OpenOOD keeps its own."""
    names, labels = [], []
    for number, line in enumerate(lines_of(path, None), start=1):
        if not (parts := line.strip().rsplit(maxsplit=1)):
            continue
        name, label = PurePosixPath(parts[0].replace("\\", "/")), parts[-1]
        if len(parts) < 2 or not (label == "-1" or (label.isdecimal() and len(label) < 10)) or name.is_absolute():
            raise OodscopeError(
                f"Line {number} of {path} is {line.strip()[:200]!r}. Each line must be a relative path, a space, "
                "and a class number (-1 for none)."
            )
        names.append(name)
        labels.append(int(label))
    if not names:
        raise OodscopeError(f"{path} lists no images. Give one relative path and label a line.")
    roots = [root] if root is not None else [path.absolute().parent.parent.parent / name for name in ROOTS]
    found = next((each for each in roots if os.path.isfile(each / names[0])), None)
    if found is None:
        raise OodscopeError(
            f"{path} lists {names[0]}, which is not under {' or '.join(map(str, roots))}. Put the images there."
        )
    return [found / name for name in names], np.array(labels)
