"""Connects the coordinator to the job and to the chief, on the rank that leads."""

import asyncio
import json
import time
from collections.abc import Callable

from ibsync.cluster.control_pb2 import View
from ibsync.errors import IBSyncError
from ibsync.monitor.events import Event, timestamp
from ibsync.train.histories import HistoryCollector
from ibsync.train.pool import WorkerPool
from ibsync.train.protocol.messages import OtherHistories, WantHistories
from ibsync.train.scheduler.coordinator import Coordinator, SolverId
from ibsync.train.train_pb2 import Note, Order, StatePiece

# Ranks ask for one piece at a time, so that no link's queue grows with the model.
_PIECE_BYTES = 4 << 20


class Leader:
    def __init__(
        self,
        coordinator: Coordinator,
        pool: WorkerPool,
        send: Callable[[int, Order], None],
        show: Callable[[Event], None],
    ) -> None:
        self.coordinator = coordinator
        self._pool, self._send, self._show = pool, send, show
        self._state: bytes | None = None
        self._exporting: asyncio.Task[None] | None = None
        self._asked: dict[int, int] = {}  # The offset that each rank waits for.
        self._solvers: list[SolverId] = []
        self._histories = HistoryCollector(send)
        self._collecting: asyncio.Task[None] | None = None

    def on_view(self, view: View) -> None:
        self.coordinator.on_view({member.rank for member in view.members})
        self._solvers = [(m.rank, index) for m in view.members for index in range(m.solvers)]
        self._asked.clear()
        self._histories.give_up()

    def close(self) -> None:
        """Stop waiting for other ranks. A chief that waits for histories gets those that came."""
        self._asked.clear()
        self._histories.give_up()

    def fetch_histories(self, chief: SolverId, wish: WantHistories) -> None:
        async def fetch() -> None:
            others = [solver for solver in self._solvers if solver != chief]
            found = await self._histories.collect(others[: wish.most], wish)
            self._pool.solvers[chief[1]].send(OtherHistories(found))

        if self._collecting:  # For a chief that has died since.
            self._collecting.cancel()
        self._collecting = asyncio.create_task(fetch())

    def take_note(self, rank: int, note: Note) -> None:
        coordinator, now = self.coordinator, time.monotonic()
        match note.WhichOneof("body"):
            case "holdings":
                coordinator.take_holdings(rank, note.holdings, now)
            case "standing":
                coordinator.take_standing(rank, note.standing, now)
            case "progress":
                coordinator.take_progress(rank, note.progress, now)
            case "snapshot":
                coordinator.want_snapshot()
            case "event":
                # The machines' clocks may differ, so all events go by this one's.
                self.publish(json.loads(note.event) | {"time": timestamp()})
            case "state_offset":
                self._asked[rank] = note.state_offset
            case "history":
                self._histories.take(rank, note.history)
        self.carry_out()

    def tick(self) -> None:
        coordinator = self.coordinator
        coordinator.tick(time.monotonic())
        if coordinator.informed and all(each.ready for each in coordinator.standings.values()):
            self._state = None  # A rank that joins later gets a fresh one.
        self.carry_out()

    def publish(self, event: Event) -> None:
        self._show(event)
        for rank, standing in self.coordinator.standings.items():
            if standing.watching:
                self._send(rank, Order(event=json.dumps(event)))

    def carry_out(self) -> None:
        while self.coordinator.outbox:
            match self.coordinator.outbox.pop(0):
                case (rank, order):
                    self._send(rank, order)
                case duty if self._pool.alive:
                    self._pool.alive[0].send(duty)
        if self._asked and self._state is None and self._exporting is None:
            self._exporting = asyncio.create_task(self._export())
        while self._asked and self._state is not None:
            rank, offset = self._asked.popitem()
            piece = self._state[offset : offset + _PIECE_BYTES]
            self._send(rank, Order(state=StatePiece(total_bytes=len(self._state), piece=piece)))

    async def _export(self) -> None:
        try:
            self._state = await self._pool.call_first("export_state")
        except IBSyncError:
            return  # This rank is ending, and the next leader will be asked.
        self._exporting = None
        self.carry_out()
