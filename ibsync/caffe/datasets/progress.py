"""Progress on standard error: a bar on a terminal, and a few plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as columns
from rich.console import Console

from ibsync.text import printable

_LINE_INTERVAL_S = 10.0


def say(message: str) -> None:
    """Print a line on standard error."""
    print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each amount of work done, out of `total` if it is known."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _Lines(description, total).advance
        return
    with columns.Progress(
        columns.TextColumn("{task.description}", markup=False),
        columns.BarColumn(),
        columns.TaskProgressColumn(),
        columns.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
    ) as bar:
        task = bar.add_task(printable(description), total=total)
        yield lambda amount: bar.advance(task, amount)


class _Lines:
    """Shows progress in a log file: a line at the start, and one now and then."""

    def __init__(self, description: str, total: int | None) -> None:
        self._description = description
        self._total = total
        self._done = 0
        self._said_at_s = time.monotonic()
        say(description)

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() - self._said_at_s >= _LINE_INTERVAL_S:
            self._said_at_s = time.monotonic()
            done = f"{self._done / self._total:.0%}" if self._total else f"{self._done:,}"
            say(f"{self._description}: {done}")
