"""Brings the other solvers' histories to the lead solver, for a snapshot in async mode.

A solver hands its history over at its next step's boundary. The lead solver waits only briefly,
and the snapshot goes without those that are late.
"""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Sequence

from ibsync.cluster.event_loop import within
from ibsync.train.pool import WorkerPool
from ibsync.train.protocol.messages import CollectSnapshotData, History, SendHistory
from ibsync.train.scheduler.coordinator import SolverId
from ibsync.train.train_pb2 import (
    HistoryPiece,
    HistoryRequest,
    LeaderMessage,
    RankMessage,
    StatePiece,
)

log = logging.getLogger("ibsync")

_IN_FLIGHT_BYTES = 8 << 20  # From all solvers together.


class HistoryCollector:
    """Fetches the solvers' histories in pieces, on the leader."""

    def __init__(self, send: Callable[[int, LeaderMessage], None]) -> None:
        self._send = send
        self._request = HistoryRequest()
        self._coming: dict[SolverId, bytearray] = {}
        self._whole: dict[SolverId, bytes] = {}
        self._done = asyncio.Event()

    async def collect(
        self, solvers: Sequence[SolverId], request: CollectSnapshotData
    ) -> list[bytes]:
        """Return, in order, the histories that come in time."""
        if not solvers:
            return []
        self._request = HistoryRequest(
            ticket=secrets.randbits(62),  # Answers to an earlier leader may still come.
            max_bytes=_IN_FLIGHT_BYTES // len(solvers),
            slowest_step_s=request.slowest_step_s,
        )
        self._coming, self._whole = {solver: bytearray() for solver in solvers}, {}
        self._done.clear()
        for solver in solvers:
            self._ask(solver)
        with contextlib.suppress(asyncio.TimeoutError):
            await within(self._done.wait(), request.timeout_s)
        whole, self._coming, self._whole = self._whole, {}, {}
        found = [whole[solver] for solver in solvers if whole.get(solver)]
        if missing := len(solvers) - len(found):
            log.info("The snapshot goes without the histories of %d slow or dead solvers", missing)
        return found

    def on_piece(self, rank: int, reply: HistoryPiece) -> None:
        """Store a piece of a history, and ask for the next."""
        solver = rank, reply.solver
        if reply.ticket != self._request.ticket or solver not in self._coming:
            return
        self._coming[solver] += reply.part.piece
        if len(self._coming[solver]) < reply.part.total_bytes:
            self._ask(solver)
            return
        history = self._coming.pop(solver)
        self._whole[solver] = bytes(history) if reply.part.total_bytes else b""
        if not self._coming:
            self._done.set()

    def cancel(self) -> None:
        """Stop waiting, as when a change of view has lost what was on its way."""
        self._done.set()

    def _ask(self, solver: SolverId) -> None:
        request = HistoryRequest(solver=solver[1], offset=len(self._coming[solver]))
        request.MergeFrom(self._request)
        self._send(solver[0], LeaderMessage(history=request))


class HistoryServer:
    """Serves a rank's histories to the leader. That of a solver that cannot be asked is empty."""

    def __init__(self, pool: WorkerPool, send: Callable[[RankMessage], None]) -> None:
        self._pool, self._send = pool, send
        self._pending: dict[int, HistoryRequest] = {}
        self._held: dict[int, bytes] = {}

    def on_request(self, request: HistoryRequest, busy_s: float) -> None:
        """Send a piece, or ask the solver first. Its present step may last `busy_s`."""
        solver = self._pool.solvers[request.solver]
        if request.offset:
            self._reply(request, self._held.pop(solver.index, b""))
        elif busy_s > request.slowest_step_s or solver.error or solver.index in self._pending:
            self._reply(request, b"")
        else:
            self._pending[solver.index] = request
            solver.send(SendHistory())

    def on_history(self, solver: int, history: History) -> None:
        """Send the first piece of the history that a solver has given."""
        self._reply(self._pending.pop(solver), history.encoded)

    def forget(self) -> None:
        """Drop the histories that are partly sent, as nobody asks for the rest in a new view."""
        self._held.clear()

    def _reply(self, request: HistoryRequest, history: bytes) -> None:
        stop = request.offset + request.max_bytes
        if stop < len(history):
            self._held[request.solver] = history
        part = StatePiece(total_bytes=len(history), piece=history[request.offset : stop])
        self._send(
            RankMessage(
                history=HistoryPiece(ticket=request.ticket, solver=request.solver, part=part)
            )
        )
