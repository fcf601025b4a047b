"""A solver's sign of life, in memory that it shares with its rank."""

import contextlib
import math
import mmap
import time
from collections.abc import Iterator

# Work that has been timed is allowed this many times as long.
SLOWDOWN = 10


class Heartbeat:
    """A deadline that a solver renews and its rank reads. Make it before the solver is forked."""

    def __init__(self) -> None:
        self._due_at = memoryview(mmap.mmap(-1, 8)).cast("d")
        self._due_at[0] = math.inf
        self._allowed_s = 0.0

    @property
    def overdue_s(self) -> float:
        """The time since the last beat, less what the solver's present work was allowed."""
        return time.monotonic() - self._due_at[0]

    @property
    def is_waiting(self) -> bool:
        """Whether the solver waits for others, and so has no deadline."""
        return self._due_at[0] == math.inf

    def beat(self) -> None:
        self._due_at[0] = time.monotonic() + self._allowed_s

    @contextlib.contextmanager
    def allowing(self, duration_s: float) -> Iterator[None]:
        """Allow this much more time between beats."""
        before = self._allowed_s
        self._allowed_s += duration_s
        self.beat()
        try:
            yield
        finally:
            self._allowed_s = before
            self.beat()
