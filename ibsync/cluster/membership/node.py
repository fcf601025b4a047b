"""A member of a running job: carries out what the membership logic decides, over TCP."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Protocol

from ibsync.cluster.control_pb2 import (
    Address,
    Admission,
    Envelope,
    Failure,
    Forward,
    Greeting,
    Member,
    View,
)
from ibsync.cluster.event_loop import within
from ibsync.cluster.membership import protocol
from ibsync.cluster.tcp.connection import (
    Connection,
    ConnectionLostError,
    StrangerError,
    describe_os_error,
    dial,
    format_address,
)
from ibsync.cluster.tcp.key import Key
from ibsync.errors import CutOffError

log = logging.getLogger("ibsync")

_MEMBERSHIP_MESSAGES = {"proposal", "acceptance", "commit", "suspicion", "expulsion", "departure"}
_LINGER_S = 2.0
_BEATS_PER_TIMEOUT = 10


class Observer(Protocol):
    """Is told what happens on a cluster."""

    def on_view(self, view: View) -> None: ...
    def on_message(self, sender: int, payload: bytes) -> None: ...
    def fail(self, error: BaseException) -> None: ...


def reject(connection: Connection, first: Envelope, process: int) -> None:
    """Close a connection that is not for this rank. Say so if it was for another process."""
    if first.HasField("greeting") and first.greeting.callee_process != process:
        connection.send(Envelope(refusal=Failure(reason="This port now has another rank.")))
    connection.close()


class Node:
    """Runs `Membership` for one rank, on that rank's connections."""

    def __init__(
        self,
        admission: Admission,
        connections: Mapping[int, Connection],
        key: Key,
        timeout_s: float,
        observer: Observer,
    ) -> None:
        self.rank, self._job = admission.rank, admission.job
        self.view_changed = asyncio.Event()  # Also at a proposal. For one task, which clears it.
        self.older_job: Address | None = None  # Set once this job has given way to another.
        self.mapped: Mapping[
            int, tuple[str, int]
        ] = {}  # By rank: addresses that are not the view's.
        self.on_call_back: Callable[[Forward], None] = lambda _: None
        self._process = next(m.process for m in admission.view.members if m.rank == self.rank)
        self._key, self._timeout_s, self._observer = key, timeout_s, observer
        self._membership = protocol.Membership(
            self.rank, admission.view, timeout_s, time.monotonic()
        )
        # Two ranks that call each other at once have two connections; each sends on its first.
        self._connections: dict[int, list[Connection]] = {}
        self._unsent: dict[int, list[Envelope]] = {}  # While a rank is being called.
        self._joiners: set[int] = set()  # Those that this rank is letting in.
        self._heard_at: dict[int, float] = {}  # Empty until heartbeats are needed.
        self._beat_at = 0.0
        self._readers: set[asyncio.Task[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = False
        self._halt_reason = ""
        for rank, connection in connections.items():
            self._adopt(rank, connection)

    @property
    def view(self) -> View:
        return self._membership.view

    @property
    def settled(self) -> bool:
        return self._membership.settled

    @property
    def accepted(self) -> list[View]:
        return self._membership.accepted

    @property
    def has_halted(self) -> bool:
        return bool(self._halt_reason)

    @property
    def admits(self) -> bool:
        """Whether this rank can let another in now."""
        return self.settled and not self._closing

    def address_of(self, member: Member) -> tuple[str, int]:
        """The address by which this rank calls a member."""
        return self.mapped.get(member.rank, (member.host, member.port))

    def send(self, rank: int, envelope: Envelope) -> None:
        """Send to the leader, or from it. What cannot be sent is lost with the view."""
        if connections := self._connections.get(rank):
            connections[0].send(envelope)

    def tick(self, silent_s: Mapping[int, float] | None) -> None:
        """Call often, with each rank's silence on the data path, or None to use heartbeats."""
        self._tell(self._membership.tick, self._send_heartbeats() if silent_s is None else silent_s)

    def admit(self, member: Member, connection: Connection) -> None:
        """On the leader: bring a rank in with the next view."""
        self._joiners.add(member.rank)
        self._adopt(member.rank, connection)
        self._tell(self._membership.admit, member)

    def give_up(self, rank: int, reason: str) -> None:
        """On the leader: go on without a rank that is known to have left."""
        self._disconnect(rank)
        self._tell(self._membership.connection_lost, rank, reason)

    def give_way(self, older_job: Address) -> None:
        """End this job on every rank, so that all join the one that has a member there."""
        if self._closing:
            return
        self._closing, self.older_job = True, older_job
        self._halt_reason = "it has given way to an older job."
        for rank in self._connections:
            self.send(rank, Envelope(older_job=older_job))
        address = format_address(older_job.host, older_job.port)
        self._observer.fail(
            CutOffError(f"An older job of the same command runs at {address}. This one gives way.")
        )

    def answer(self, connection: Connection, first: Envelope) -> None:
        """Take a call that begins with a greeting."""
        greeting = first.greeting
        meant = greeting.job, greeting.callee, greeting.callee_process
        if meant != (self._job.id, self.rank, self._process):
            reject(connection, first, self._process)
            return
        connection.send(first)
        if greeting.probing:
            connection.close()
        else:
            self._adopt(greeting.rank, connection)

    def stop_deciding(self) -> None:
        """The job is over, so ranks that go away from now on are not missed."""
        self._closing = True

    async def close(self, reason: str | None) -> None:
        """Leave for good, for this reason. With None, leave as a rank that is still counted."""
        self._closing = True
        for task in self._tasks:
            task.cancel()
        for rank in self._connections:
            last = self._membership.last_message(rank, self._halt_reason or reason or "")
            if reason is not None or not last.HasField("departure"):
                self.send(rank, last)
        # Closing with unread data would reset a link, and could take our last words with it.
        if self._readers and reason is not None:
            await asyncio.wait(self._readers, timeout=_LINGER_S)
        for rank in list(self._connections):
            self._disconnect(rank)

    def spawn(self, work: Coroutine[Any, Any, None], reader: bool = False) -> None:
        """Run a task until `close`. If it raises, the observer is told."""
        tasks = self._readers if reader else self._tasks
        task = asyncio.create_task(work)
        tasks.add(task)

        def reap(_: object) -> None:
            tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._observer.fail(error)

        task.add_done_callback(reap)

    def _tell(self, event: Callable[..., None], *arguments: object) -> None:
        """Give the membership logic an event, and do what it says."""
        if self._closing:
            return
        event(*arguments, time.monotonic())
        while self._membership.actions:
            match self._membership.actions.pop(0):
                case protocol.Send(member, envelope):
                    if envelope.HasField("acceptance"):
                        self.view_changed.set()
                    self._send_or_call(member, envelope)
                case protocol.Disconnect(rank, envelope):
                    self.send(rank, envelope)
                    self._disconnect(rank)
                case protocol.Probe(member):
                    self.spawn(self._probe(member))
                case protocol.Install(view):
                    for rank in self._joiners & {member.rank for member in view.members}:
                        admission = Admission(job=self._job, view=view, rank=rank)
                        self.send(rank, Envelope(admission=admission))
                    self._joiners.clear()
                    self.view_changed.set()
                    self._observer.on_view(view)
                case protocol.Halt(reason):
                    self._closing = True
                    self._halt_reason = "it was cut off from the other ranks."
                    self._observer.fail(CutOffError(reason))

    def _send_heartbeats(self) -> dict[int, float]:
        """Return the silence of each rank to which this one is connected."""
        now = time.monotonic()
        if now > self._beat_at + self._timeout_s / _BEATS_PER_TIMEOUT:
            self._beat_at = now
            for rank in self._connections:
                self.send(rank, Envelope(heartbeat=True))
        self._heard_at = {rank: self._heard_at.get(rank, now) for rank in self._connections}
        return {rank: now - heard_at for rank, heard_at in self._heard_at.items()}

    def _adopt(self, rank: int, connection: Connection) -> None:
        # The engines' heartbeats come first; this covers a fault of the control network alone.
        connection.keep_alive(2 * self._timeout_s + protocol.VERDICT_S)
        self._connections.setdefault(rank, []).append(connection)
        for envelope in self._unsent.pop(rank, []):
            self.send(rank, envelope)
        self.spawn(self._read(rank, connection), reader=True)

    def _disconnect(self, rank: int) -> None:
        self._unsent.pop(rank, None)
        for connection in self._connections.pop(rank, []):
            connection.close()

    async def _read(self, rank: int, connection: Connection) -> None:
        reason = ""
        try:
            while not reason:
                envelope = await connection.receive()
                kind = envelope.WhichOneof("body")
                if connection not in self._connections.get(rank, []):
                    return
                if kind in _MEMBERSHIP_MESSAGES:
                    self._tell(self._membership.receive, rank, envelope)
                    reason = envelope.departure
                elif kind == "older_job":
                    self.give_way(envelope.older_job)
                elif kind == "call_back":
                    self.on_call_back(envelope.call_back)
                elif kind == "payload":
                    self._observer.on_message(rank, envelope.payload)
                if rank in self._heard_at:
                    self._heard_at[rank] = time.monotonic()
        except ConnectionLostError as error:
            reason = str(error)
        if connection in self._connections.get(rank, []):
            self._disconnect(rank)
            self._tell(self._membership.connection_lost, rank, reason)

    def _send_or_call(self, member: Member, envelope: Envelope) -> None:
        if member.rank in self._connections:
            self.send(member.rank, envelope)
            return
        if member.rank not in self._unsent:
            self.spawn(self._call(member))
        self._unsent.setdefault(member.rank, []).append(envelope)

    async def _greet(self, member: Member, probing: bool = False) -> Connection:
        connection = await dial(*self.address_of(member), self._key, self._timeout_s)
        try:
            greeting = Greeting(
                job=self._job.id,
                rank=self.rank,
                callee=member.rank,
                callee_process=member.process,
                probing=probing,
            )
            connection.send(Envelope(greeting=greeting))
            if not (await connection.receive()).HasField("greeting"):
                raise StrangerError("another process has taken its port.")
        except BaseException:
            connection.close()
            raise
        return connection

    async def _call(self, member: Member) -> None:
        try:
            self._adopt(member.rank, await self._greet(member))
        except (OSError, ConnectionLostError) as error:
            if self._unsent.pop(member.rank, None):
                reason = str(error)
                if isinstance(error, OSError):
                    reason = f"it cannot be reached ({describe_os_error(error)})."
                self._tell(self._membership.connection_lost, member.rank, reason)

    async def _probe(self, member: Member) -> None:
        # A dying process closes its links a moment before its port.
        deadline, pause_s = time.monotonic() + protocol.PROBE_S, 0.02
        while time.monotonic() < deadline:
            try:
                (await within(self._greet(member, probing=True), protocol.PROBE_S)).close()
            except (ConnectionRefusedError, StrangerError):
                self._tell(self._membership.refused, member.rank)
                return
            except (OSError, ConnectionLostError, asyncio.TimeoutError):
                pass
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.5)
