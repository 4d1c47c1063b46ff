"""Progress bars on standard error. The library is silent except inside `shown()`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sized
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


@contextmanager
def bar(title: str, total: int | None, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield a function that moves a bar on by some rows, and sets the note beside it."""
    if not _shown.get():
        yield lambda rows, note: None
        return
    # Imported here, to keep `oodscope COMMAND --help` quick.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    title_column, note_column = (
        TextColumn(f"{{task.{part}}}", markup=False) for part in ("description", "fields[note]")
    )
    columns = title_column, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), note_column
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        task = bars.add_task(title, total=total, completed=done, note="")
        yield lambda rows, note: bars.update(task, advance=rows, note=note)


def track(batches: Iterable[Step], title: str, total: int | None) -> Iterator[Step]:
    """Pass batches through, counting their rows on a bar."""
    with bar(title, total) as advance:
        for batch in batches:
            yield batch
            advance(len(batch), "")


def say(message: str) -> None:
    """One line about the work, where progress is shown."""
    if _shown.get():
        print(message, file=sys.stderr, flush=True)
