"""The audit's page: its tables, and the suspicious inputs themselves."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from torch import Tensor

from oodscope import progress, storage
from oodscope.arrays import Array
from oodscope.data.batches import Source
from oodscope.errors import listing
from oodscope.evaluation.page import picture
from oodscope.evaluation.previews import Preview, preview
from oodscope.models.observing import Arrival
from oodscope.report.page import Gallery, Section, write_page
from oodscope.report.tables import Table

COLUMNS_SHOWN = 16


def write_audit_page(
    path: storage.PathLike,
    headline: str,
    tables: Sequence[Table],
    captions: Mapping[int, Sequence[str]],
    names: Array,
    source: Source | None,
) -> None:
    """`captions` holds the rows to show, in order. With no `source`, only their `names` can be shown."""
    found = {} if source is None else _previews(source, captions)
    pictures = [picture(found.get(row) or _name_only(names[row]), *lines) for row, lines in captions.items()]
    note = f"The {len(pictures)} most suspicious, each with its label, the likeliest other class and its suspicion."
    note += (
        " The data is a stream, which may not come in the same order again, so they are only named."
        if source is None
        else ""
    )
    suspects = Section("Suspicious inputs", galleries=[Gallery("", pictures)], note=note)
    write_page(path, "oodscope audit", headline, [Section("Summary", tables), suspects])


def _previews(source: Source, wanted: Collection[int]) -> dict[int, Preview]:
    columns = source.columns.inputs if source.columns and source.columns.holding == "numbers" else ()
    found, start, rows = {}, 0, np.array(sorted(wanted))
    for batch in progress.track(source.batches, "Finding the inputs to show", source.rows):
        seen, end = Arrival.of(batch, start), start + len(batch)
        for row in (rows[(start <= rows) & (rows < end)] - start).tolist():
            found[start + row] = shown = preview(seen, row)
            if columns and isinstance(inputs := seen.inputs, Tensor):
                cells = (f"{name} = {value:.4g}" for name, value in zip(columns, inputs[row].tolist(), strict=True))
                found[start + row] = Preview(shown.name, text=listing(cells, COLUMNS_SHOWN))
        if (start := end) > rows[-1]:
            break
    return found


def _name_only(name: object) -> Preview:
    return Preview("", text=name) if isinstance(name, str) else Preview(f"row {name}")
