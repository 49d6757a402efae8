"""A progress bar on standard error, where that is a terminal or a notebook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(title: str, total_bytes: int, is_wanted: bool) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with each count of bytes done."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    with progress.Progress(
        title,
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        # A thread that redraws could hold a lock while a process pool forks.
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not (is_wanted and (console.is_terminal or console.is_jupyter)),
    ) as bar:
        task = bar.add_task(title, total=total_bytes)
        yield lambda done: bar.update(task, advance=done, refresh=True)
