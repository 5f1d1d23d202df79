"""Progress bars for long work."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Advance = Callable[[int], object]


@contextlib.contextmanager
def bar(title: str, total: int | None, show: bool | None, *, in_bytes: bool = False) -> Iterator[Advance]:
    """Yields a function to call with each further count of steps or bytes. With None, it shows only on a terminal."""
    if not (sys.stderr.isatty() if show is None else show):
        yield lambda count: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, MofNCompleteColumn, Progress

    counts = DownloadColumn() if in_bytes else MofNCompleteColumn()
    with Progress(*Progress.get_default_columns(), counts, console=Console(stderr=True)) as progress:
        task = progress.add_task(title, total=total)
        yield lambda count: progress.advance(task, count)
