"""Progress bars on standard error. The library is silent except inside `shown()`."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Step = TypeVar("Step", bound=Sized)

_shown: ContextVar[bool] = ContextVar("progress_shown", default=False)


@contextmanager
def shown(visible: bool = True) -> Iterator[None]:
    """Show, or hide, progress bars for the work done in this block."""
    token = _shown.set(visible)
    try:
        yield
    finally:
        _shown.reset(token)


def track(batches: Iterable[Step], title: str, total: int | None) -> Iterator[Step]:
    """Pass batches through, counting their rows on a bar."""
    if not _shown.get():
        yield from batches
        return
    # Imported here, to keep `oodscope COMMAND --help` quick.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    with Progress(*columns, TimeElapsedColumn(), console=Console(stderr=True), redirect_stdout=False) as bars:
        task = bars.add_task(title, total=total)
        for batch in batches:
            yield batch
            bars.advance(task, len(batch))
