"""Connects the coordinator to the job and to the lead solver, on the rank that leads."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable

from ibsync.cluster.control_pb2 import View
from ibsync.errors import IBSyncError
from ibsync.monitor.events import Event, timestamp
from ibsync.sync.job.spans import Spans
from ibsync.train.histories import HistoryCollector
from ibsync.train.pool import WorkerPool
from ibsync.train.protocol.messages import CollectSnapshotData, SnapshotData
from ibsync.train.scheduler.coordinator import Coordinator, SolverId
from ibsync.train.train_pb2 import LeaderMessage, RankMessage, StatePiece, StepReport

# Ranks ask for one piece at a time, so that no link's queue grows with the model.
_PIECE_BYTES = 4 << 20


class Leader:
    """Does the coordinator's I/O, and serves the solver state to ranks that join."""

    def __init__(
        self,
        coordinator: Coordinator,
        pool: WorkerPool,
        export_state: Callable[[], Awaitable[bytes]],
        deliver_all: Callable[[], Awaitable[None]],
        send: Callable[[int, LeaderMessage], None],
        show: Callable[[Event], None],
    ) -> None:
        self.coordinator = coordinator
        self._pool, self._export_state, self._send, self._show = pool, export_state, send, show
        self._deliver_all = deliver_all
        self._delivery: asyncio.Future[None] | None = None
        self._is_closed = False
        self._last_reports: dict[SolverId, StepReport] = {}
        self._state: bytes | None = None
        self._exporting: asyncio.Task[None] | None = None
        self._asked: dict[int, int] = {}  # The offset that each rank waits for.
        self._solvers: list[SolverId] = []
        self._histories = HistoryCollector(send)
        self._collecting: asyncio.Task[None] | None = None

    def on_view(self, view: View) -> None:
        self.coordinator.on_view({member.rank for member in view.members})
        self._solvers = [(m.rank, index) for m in view.members for index in range(m.solvers)]
        self._last_reports = {
            solver: self._last_reports[solver]
            for solver in self._last_reports.keys() & self._solvers
        }
        self._asked.clear()
        self._histories.cancel()

    def close(self) -> None:
        """Stop waiting for other ranks. The lead solver gets the histories that have come."""
        self._asked.clear()
        self._histories.cancel()
        self._is_closed = True
        if self._delivery:
            self._delivery.cancel()

    def collect_snapshot_data(self, lead_solver: SolverId, request: CollectSnapshotData) -> None:
        """Start gathering the `SnapshotData` for which the lead solver waits."""

        async def fetch() -> None:
            others = [solver for solver in self._solvers if solver != lead_solver]
            found = await self._histories.collect(others[: request.max_histories], request)
            done = Spans(self.coordinator.done)
            if request.others_train:
                for solver in self._last_reports.keys() & others:
                    done.remove(self._last_reports[solver].unmerged)
                await self._wait_for_delivery()
            self._pool.solvers[lead_solver[1]].send(SnapshotData(found, list(done)))

        if self._collecting:  # For a lead solver that has died since.
            self._collecting.cancel()
        self._collecting = asyncio.create_task(fetch())

    async def _wait_for_delivery(self) -> None:
        """If this rank loses the job meanwhile, the snapshot goes with what has come."""
        if not self._is_closed:
            self._delivery = asyncio.ensure_future(self._deliver_all())
            await asyncio.gather(self._delivery, return_exceptions=True)

    def on_message(self, rank: int, message: RankMessage) -> None:
        coordinator, now = self.coordinator, time.monotonic()
        match message.WhichOneof("body"):
            case "lease_state":
                coordinator.on_lease_state(rank, message.lease_state, now)
            case "status":
                coordinator.on_status(rank, message.status, now)
            case "step_report":
                self._last_reports[rank, message.step_report.solver] = message.step_report
                coordinator.on_step_report(rank, message.step_report, now)
            case "snapshot":
                coordinator.request_snapshot()
            case "run_number":
                progress = coordinator.progress
                progress.run_number = max(progress.run_number, message.run_number)
            case "event":
                # The machines' clocks may differ, so all events go by this one's.
                self.publish(json.loads(message.event) | {"time": timestamp()})
            case "state_offset":
                self._asked[rank] = message.state_offset
            case "history":
                self._histories.on_piece(rank, message.history)
        self.flush()

    def tick(self) -> None:
        coordinator = self.coordinator
        coordinator.tick(time.monotonic())
        if coordinator.has_all_states and all(each.ready for each in coordinator.statuses.values()):
            self._state = None  # A rank that joins later gets a fresh one.
        self.flush()

    def publish(self, event: Event) -> None:
        """Show an event here, and send it to the ranks that want events."""
        self._show(event)
        for rank, status in self.coordinator.statuses.items():
            if status.wants_events:
                self._send(rank, LeaderMessage(event=json.dumps(event)))

    def flush(self) -> None:
        """Send the coordinator's outbox, and the pieces of state that ranks have asked for."""
        while self.coordinator.outbox:
            match self.coordinator.outbox.pop(0):
                case (rank, message):
                    self._send(rank, message)
                case task if self._pool.alive:
                    self._pool.alive[0].send(task)
        if self._asked and self._state is None and self._exporting is None:
            self._exporting = asyncio.create_task(self._export())
        while self._asked and self._state is not None:
            rank, offset = self._asked.popitem()
            piece = self._state[offset : offset + _PIECE_BYTES]
            self._send(
                rank, LeaderMessage(state=StatePiece(total_bytes=len(self._state), piece=piece))
            )

    async def _export(self) -> None:
        try:
            self._state = await self._export_state()
        except IBSyncError:
            return  # This rank is ending, and the next leader will be asked.
        self._exporting = None
        self.flush()
