"""Text files as lines, and texts as batches."""

import codecs
import io
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from oodscope.data.batches import Batch, Reading, chunks
from oodscope.data.items import Items, stand_in
from oodscope.data.media import Entry, batch_of
from oodscope.errors import OodscopeError

STANDARD_INPUT = Path("-")
SAMPLE_BYTES = 2**20
ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1250", "cp1251", "cp1252", "cp932", "gb18030", "cp949")
LONGEST_LINE = 2**24


def lines_of(path: Path, encoding: str | None) -> Iterator[str]:
    """With their line ends. Standard input is UTF-8 unless told; a file's encoding is detected."""
    try:
        if path == STANDARD_INPUT:
            file = io.TextIOWrapper(sys.stdin.buffer, encoding or "utf-8-sig", newline="")
        else:
            file = path.open(encoding=encoding or _encoding_of(path), newline="")
        with file:
            line = file.readline(LONGEST_LINE).removeprefix(codecs.BOM_UTF8.decode())
            while line:
                if len(line) == LONGEST_LINE:
                    raise OodscopeError(f"{path} has a line of over {LONGEST_LINE:,} characters. Split it.")
                yield line
                line = file.readline(LONGEST_LINE)
    except (UnicodeError, LookupError) as error:
        raise OodscopeError(f"Cannot read {path} as text ({error}). Name its encoding with --encoding.") from error


def _encoding_of(path: Path) -> str:
    import chardet

    with path.open("rb") as file:
        found = chardet.detect(file.read(SAMPLE_BYTES), max_bytes=SAMPLE_BYTES, include_encodings=ENCODINGS)["encoding"]
    return "utf-8" if found in (None, "ascii") else str(found)


def text_batches(entries: Iterable[Entry], reading: Reading) -> Iterator[Batch]:
    """Each text is its own name."""
    for chunk in chunks(entries, reading.items_per_batch("text")):
        # JSON can spell half of a surrogate pair, which no tokenizer or output file accepts.
        texts = ["" if e.content is None else str(e.content).encode(errors="replace").decode() for e in chunk]
        texts = [text.replace("\r\n", "\n") for text in texts]
        empty = {row: "is empty" for row, text in enumerate(texts) if not text.strip()}
        inputs = Items("text", [stand_in("text") if row in empty else text for row, text in enumerate(texts)])
        yield batch_of(inputs, [entry._replace(name=text) for entry, text in zip(chunk, texts, strict=True)], empty)
