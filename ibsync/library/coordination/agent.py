"""A rank's link between the user's loop and the leader."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from typing import Protocol, TypeVar

from ibsync.library.coordination.leader import LoopLeader
from ibsync.library.coordination.leases import LeaseHolder, LedgerKey, key_of
from ibsync.library.library_pb2 import (
    Call,
    CallResult,
    LeaseReport,
    LoopMessage,
    LoopReport,
    LoopUpdate,
    RankStatus,
    StatePiece,
)
from ibsync.sync.job.job import Job

log = logging.getLogger("ibsync")
_T = TypeVar("_T")

_TICK_S = 0.02  # So much of a dead rank's work may be unreported, and is then done again.
_REPORTS_PER_S = 2000  # The most that the leader of a large job is sent.
_CHECK_INTERVAL_S = 0.05
_NOTABLE_WAIT_S = 30.0
_LAST_SERVICE_S = 10.0
_PIECE_BYTES = 4 << 20
_STEP_WAIT_S = 0.2  # For the loop to export its state, before another thread does.


class Loop(Protocol):
    """What an agent needs of the user's loop."""

    def poll(self) -> tuple[float, int]:
        """On any thread: the safe steps, and the position below which no call will come."""

    def check(self) -> None:
        """Called while a thread waits. It may raise, or enter a new job."""

    def serve_state(self) -> None:
        """On any thread: call `offer_state`, unless a step is under way."""


class LoopAgent:
    """Reports to the leader and takes its answers, on the job's thread.

    The other methods are for the loop's thread. Hold `lock` to use a lease holder.
    """

    def __init__(self, loop: Loop) -> None:
        self.lock = threading.Condition()
        self.closed_ranks: frozenset[int] = frozenset()
        self.state_wanted_since: float | None = None  # On the leader, while a joiner waits.
        self._loop = loop
        self._job: Job | None = None
        self._events: asyncio.AbstractEventLoop
        self._timer: asyncio.TimerHandle | None = None
        self._leader: LoopLeader | None = None
        self._holders: dict[LedgerKey, LeaseHolder] = {}
        self._status = RankStatus()
        self._sent: RankStatus | None = None  # In this view.
        self._result = CallResult()
        self._tickets = 0
        self._offered: bytes | None = None
        self._offsets: dict[int, int] = {}  # That joiners wait for.
        self._pieces: bytearray | None = None  # While this rank fetches the state.
        self._fetched: bytearray | None = None
        self._exporting: asyncio.Future[None] | None = None

    @property
    def stopped(self) -> bool:
        return self._status.stop

    @property
    def catching_up(self) -> bool:
        return self._status.catching_up

    def set_status(self, **fields: bool) -> None:
        """Set these fields of the `RankStatus`, and report it."""
        with self.lock:
            for name, value in fields.items():
                setattr(self._status, name, value)
        self.wake()

    def add_holder(self, holder: LeaseHolder) -> None:
        with self.lock:
            self._holders[holder.key] = holder

    def remove_holder(self, holder: LeaseHolder) -> None:
        with self.lock:
            del self._holders[holder.key]

    def wake(self) -> None:
        """Have the job's thread report now."""
        if not self._events.is_closed():
            self._events.call_soon_threadsafe(self._report)

    def until(self, attempt: Callable[[], _T | None], awaited: str) -> _T:
        """Call `attempt` under the lock, now and after each event, until it has a result."""
        logged_at = time.monotonic()
        while True:
            with self.lock:
                if (result := attempt()) is not None:
                    return result
                self.lock.wait(_CHECK_INTERVAL_S)
            self._loop.check()
            if time.monotonic() > logged_at + _NOTABLE_WAIT_S:
                logged_at = time.monotonic()
                log.info("Waiting for %s", awaited)

    def call(self, call: Call) -> CallResult | None:
        """Wait for a call's result. There is none if this rank has lost its place meanwhile."""
        with self.lock:
            self._tickets += 1
            self._status.call.CopyFrom(call)
            self._status.call.ticket = self._tickets
        self.wake()
        try:
            self.until(
                lambda: self.catching_up or not self._status.call.ticket or None,
                f"the other ranks, in {call.key}",
            )
            return None if self._status.call.ticket else self._result
        finally:
            with self.lock:
                self._status.ClearField("call")

    def fetch_state(self) -> bytearray | None:
        """Return the leader's state, or None once this rank has to lead without it."""
        job = self._job
        assert job
        self._events.call_soon_threadsafe(self._ask_for_state)
        try:
            while self._fetched is None and not job.is_leader:
                job.check()
                with self.lock:
                    self.lock.wait_for(lambda: self._fetched is not None, _CHECK_INTERVAL_S)
            return self._fetched
        finally:
            self._fetched = self._pieces = None

    def offer_state(self, state: bytes) -> None:
        """Send this to the ranks that join. It stays the same while any is fetching it."""
        with self.lock:
            self._offered, self.state_wanted_since = self._offered or state, None
        self._events.call_soon_threadsafe(self._send_pieces)

    def serve_joiners(self, offer: Callable[[], None]) -> None:
        """Before the leader leaves: wait for a while until all ranks have the state."""
        job, deadline = self._job, time.monotonic() + _LAST_SERVICE_S
        assert job
        while (leader := self._leader) and not (leader.all_have_state or job.error):
            if time.monotonic() > deadline:
                return
            if self.state_wanted_since:
                offer()
            time.sleep(_TICK_S)

    def on_view(self, job: Job) -> None:
        with self.lock:
            if job is not self._job:
                self._job, self._events = job, asyncio.get_running_loop()
                self._status.has_state, self._status.catching_up = False, job.joined_late
                self._result, self._offered, self.closed_ranks = CallResult(), None, frozenset()
            elif self._leader:
                for holder in self._holders.values():
                    self._leader.pass_on(holder)
            self._leader = LoopLeader(job.ranks) if job.is_leader else None
            self._sent, self._offsets, self.state_wanted_since = None, {}, None
            for holder in self._holders.values():
                holder.on_view()
        if self._pieces is not None:
            self._ask_for_state()
        self._tick()

    def on_payload(self, sender: int, payload: bytes) -> None:
        message = LoopMessage.FromString(payload)
        match message.WhichOneof("body"):
            case "report" if self._leader:
                self._take_report(self._leader, sender, message.report)
            case "update":
                self._take_update(message.update)
            case "state_offset":
                self._offsets[sender] = message.state_offset
                self._send_pieces()
            case "state" if self._pieces is not None:
                self._take_piece(self._pieces, message.state)

    def _send(self, rank: int, message: LoopMessage) -> None:
        assert self._job
        self._job.send(rank, message.SerializeToString())

    def _tick(self) -> None:
        job = self._job
        assert job
        if self._timer:
            self._timer.cancel()
        if job.error:
            return
        busy_s = max(_TICK_S, len(job.ranks) / _REPORTS_PER_S)
        self._timer = self._events.call_later(busy_s * (1 if self._holders else 5), self._tick)
        self._report()
        self._answer(to_all=True)
        since = self.state_wanted_since
        is_idle = self._exporting is None or self._exporting.done()
        if since and is_idle and self._status.has_state and time.monotonic() > since + _STEP_WAIT_S:
            self._exporting = self._events.run_in_executor(None, self._loop.serve_state)

    def _report(self) -> None:
        job = self._job
        if job is None or job.error:
            return
        with self.lock:
            status = self._status
            leases: list[LeaseReport] = []
            if status.has_state:
                settled_steps, status.position = self._loop.poll()
                for holder in self._holders.values():
                    holder.tick(settled_steps, time.monotonic())
                    leases += filter(None, [holder.report()])
            if status == self._sent and not leases:
                return
            is_first = self._sent is None and self._result.tickets
            report = LoopReport(
                status=status, leases=leases, last_result=self._result if is_first else None
            )
            self._sent = report.status
        if self._leader:  # At once, since this rank may be about to leave.
            self._take_report(self._leader, job.rank, report)
        else:
            self._send(job.leader, LoopMessage(report=report))

    def _take_report(self, leader: LoopLeader, sender: int, report: LoopReport) -> None:
        leader.add(sender, report)
        self._answer(to_all=False)

    def _answer(self, *, to_all: bool) -> None:
        if leader := self._leader:
            for rank, update in leader.updates(to_all=to_all).items():
                self._send(rank, LoopMessage(update=update))
            if leader.all_have_state:
                self._offered = None  # A rank that joins later gets a fresh one.

    def _take_update(self, update: LoopUpdate) -> None:
        assert self._job
        with self.lock:
            status = self._status
            self.closed_ranks = frozenset(update.closed)
            status.stop |= update.stop
            for lease in update.leases:
                if holder := self._holders.get(key_of(lease.ledger)):
                    holder.on_update(lease, time.monotonic())
                    status.catching_up &= not lease.granted
            if update.result.tickets.get(self._job.rank) == status.call.ticket:
                self._result = update.result
                status.ClearField("call")
            self.lock.notify_all()

    def _ask_for_state(self) -> None:
        if self._job and not self._job.is_leader:
            self._pieces = bytearray()
            self._send(self._job.leader, LoopMessage(state_offset=0))

    def _take_piece(self, pieces: bytearray, piece: StatePiece) -> None:
        assert self._job
        pieces += piece.piece
        if len(pieces) < piece.total_bytes:
            self._send(self._job.leader, LoopMessage(state_offset=len(pieces)))
            return
        with self.lock:
            self._fetched, self._pieces = pieces, None
            self.lock.notify_all()

    def _send_pieces(self) -> None:
        """Each joiner asks for one piece at a time, so no queue grows with the state."""
        if (state := self._offered) is None:
            if self._offsets:
                self.state_wanted_since = self.state_wanted_since or time.monotonic()
            return
        while self._offsets:
            rank, offset = self._offsets.popitem()
            piece = StatePiece(total_bytes=len(state), piece=state[offset : offset + _PIECE_BYTES])
            self._send(rank, LoopMessage(state=piece))
