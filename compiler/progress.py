"""What a compile shows on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
)


class Bar:
    def __init__(self, progress: Progress, task: TaskID) -> None:
        self._progress = progress
        self._task = task

    def advance(self, amount: int) -> None:
        self._progress.advance(self._task, amount)

    def show(self, done: int, total: int) -> None:
        self._progress.update(self._task, completed=done, total=total)


class Reporter:
    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self._console = Console(stderr=True, quiet=not enabled)

    def note(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False, soft_wrap=True)

    @contextmanager
    def bar(self, title: str, total_bytes: int | None = None, *, transient: bool = False) -> Iterator[Bar]:
        """Counts bytes if their total is given, and otherwise steps. A transient bar leaves nothing in a log."""
        amount = MofNCompleteColumn() if total_bytes is None else DownloadColumn()
        columns = TextColumn("{task.description:<20}"), BarColumn(), amount, TimeElapsedColumn()
        hidden = not self.enabled or (transient and not self._console.is_terminal)
        progress = Progress(*columns, console=self._console, transient=transient, redirect_stdout=False, disable=hidden)
        task = progress.add_task(title, total=total_bytes)
        if hidden:
            yield Bar(progress, task)
        else:
            with progress:
                yield Bar(progress, task)
