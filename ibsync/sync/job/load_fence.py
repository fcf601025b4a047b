"""A rank's side of the ordering of loads. `StatusAggregator` is the leader's.

A rank reports the load that it wants to make. The leader announces one load at a time, and every
rank *fences* it: it waits until the deltas that it has merged so far have reached their owners.
Then the load is granted, so no older delta can land on the loaded values, and two loads never mix.
If its rank leaves before it has finished, the next leader puts back the values from the fence.
A load may also *fill* the places of frozen tensors. Those count as *thawed* only once every rank
has found the values there, so fills need no taking back.
All of it is state in reports and summaries, which are sent again in each new view.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Sequence

from ibsync.sync.job.data_path import DataPath
from ibsync.sync.job_pb2 import Load, Summary

log = logging.getLogger("ibsync")

_LOOKING_S = 0.1  # At a time, since the job's ticks wait for it.


class LoadFence:
    """The load that this rank wants to make, and the last one that it has fenced."""

    def __init__(self, path: DataPath) -> None:
        self._path = path
        self._undo: Callable[[], None] | None = None  # Of the announced load, while it lasts.
        self.wanted: Load | None = None
        self.is_granted = self.is_filled = False
        self.fenced = self.filled = 0
        self.is_replacing = False  # Whether any rank's load of merged values is under way.
        self._awaited: list[Load.Fill] | None = None  # Of the announced load, once it is granted.
        self._notify: Callable[[Sequence[Load.Span]], int] = lambda _: 0
        self._count = 0
        self._announced = Load()
        self._waiting: tuple[int, int] | None = None  # A load, and the ticket that it waits for.

    def watch(self, notify: Callable[[Sequence[Load.Span]], int]) -> None:
        """Tell a solver of each load. `notify` returns the solver's last ticket before it."""
        self._notify = notify

    def close(self) -> None:
        """Let go of the solver."""
        self._notify, self._undo = lambda _: 0, None

    def request(self, rank: int, spans: Sequence[Load.Span], fills: Sequence[Load.Fill]) -> None:
        self._count += 1
        self.wanted = Load(id=rank << 32 | self._count, spans=spans, fills=fills)

    def release(self) -> None:
        self.wanted, self.is_granted, self.is_filled = None, False, False

    def take_summary(self, summary: Summary) -> bool:
        """Return whether there is a new load to fence, or to wait for."""
        self._path.thawed |= int.from_bytes(summary.thawed, "little")
        self.is_replacing = bool(summary.load.spans)
        is_new = summary.load.id not in (0, self._announced.id)
        if summary.load.id != self._announced.id:
            self._undo = self._awaited = None
        if is_new:
            self._announced = summary.load
        if summary.load_granted and summary.load.fills and self._awaited is None:
            self._awaited, is_new = list(reversed(summary.load.fills)), True
        if self.wanted and summary.load.id == self.wanted.id:
            self.is_granted |= summary.load_granted
            self.is_filled |= summary.load_filled
        return is_new

    def on_view(self, ranks: Collection[int]) -> bool:
        """Take back a load whose rank has gone before finishing it. Return whether that was so."""
        if self._undo is None or self._announced.id >> 32 in ranks:
            return False
        undo, self._undo = self._undo, None
        undo()
        log.warning("A rank has gone in the middle of a load, which is taken back")
        return True

    async def advance(self, rank: int, ranks: Collection[int]) -> bool:
        """Fence the announced load. Return True while that waits for the engines."""
        load = self._announced
        if load.id == self.fenced:
            return await self._look_for_fills(load.id)
        if self._waiting is None or self._waiting[0] != load.id:
            self._waiting = load.id, await asyncio.to_thread(self._notify, load.spans)
        if not self._path.is_settled(self._waiting[1]):
            return True
        if rank == min({*ranks} - {load.id >> 32}, default=None):
            spans = [(span.start, span.end) for span in load.spans]
            self._undo = await asyncio.to_thread(self._path.save, spans)
        self.fenced = load.id
        return False

    async def _look_for_fills(self, load_id: int) -> bool:
        """Return True while some have not come."""
        if not (awaited := self._awaited):
            return False

        def drop_arrived() -> None:
            deadline = time.monotonic() + _LOOKING_S
            while awaited and time.monotonic() < deadline:
                if self._path.checksum(awaited[-1].start, awaited[-1].end) != awaited[-1].checksum:
                    return
                awaited.pop()

        await asyncio.to_thread(drop_arrived)
        if not awaited:
            self.filled = load_id
        return bool(awaited)
