"""A rank's side of the ordering of loads. `StatusAggregator` is the leader's.

A rank reports the load that it wants to make. The leader announces one load at a time, and every
rank *fences* it: it waits until the deltas that it has merged so far have reached their owners.
Then the load is granted, so no older delta can land on the loaded values, and two loads never mix.
All of it is state in reports and summaries, which are sent again in each new view.
"""

import asyncio
from collections.abc import Callable, Sequence

from ibsync.sync.job_pb2 import Load, Summary


class LoadFence:
    """The load that this rank wants to make, and the last one that it has fenced."""

    def __init__(self) -> None:
        self.wanted: Load | None = None
        self.is_granted = False
        self.fenced = 0
        self._notify: Callable[[Sequence[Load.Span]], int] = lambda _: 0
        self._count = 0
        self._announced = Load()
        self._waiting: tuple[int, int] | None = None  # A load, and the ticket that it waits for.

    def watch(self, notify: Callable[[Sequence[Load.Span]], int]) -> None:
        """Tell a solver of each load. `notify` returns the solver's last ticket before it."""
        self._notify = notify

    def close(self) -> None:
        """Let go of the solver."""
        self._notify = lambda _: 0

    def request(self, rank: int, spans: Sequence[Load.Span]) -> None:
        self._count += 1
        self.wanted = Load(id=rank << 32 | self._count, spans=spans)

    def release(self) -> None:
        self.wanted, self.is_granted = None, False

    def take_summary(self, summary: Summary) -> bool:
        """Return whether there is a new load to fence."""
        is_new = summary.load.id not in (0, self._announced.id)
        if is_new:
            self._announced = summary.load
        if self.wanted and summary.load.id == self.wanted.id:
            self.is_granted |= summary.load_granted
        return is_new

    async def advance(self, is_settled: Callable[[int], bool]) -> bool:
        """Fence the announced load. Return True while that waits for the engines."""
        load = self._announced
        if load.id == self.fenced:
            return False
        if self._waiting is None or self._waiting[0] != load.id:
            self._waiting = load.id, await asyncio.to_thread(self._notify, load.spans)
        if not is_settled(self._waiting[1]):
            return True
        self.fenced = load.id
        return False
