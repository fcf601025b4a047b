"""A member of a running job: carries out what the membership logic decides, over TCP."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Protocol

from ibsync.cluster.control_pb2 import Envelope, Greeting, JoinRequest, Member, View
from ibsync.cluster.event_loop import within
from ibsync.cluster.membership import protocol
from ibsync.cluster.rendezvous.join_handler import JoinHandler
from ibsync.cluster.rendezvous.server import Entry, Fabric
from ibsync.cluster.tcp.connection import (
    Connection,
    ConnectionLostError,
    StrangerError,
    describe_os_error,
    dial,
)
from ibsync.cluster.tcp.key import Key
from ibsync.cluster.tcp.listener import reject
from ibsync.errors import ClusterError

log = logging.getLogger("ibsync")

_MEMBERSHIP_MESSAGES = {"proposal", "acceptance", "commit", "suspicion", "expulsion", "farewell"}
_LINGER_S = 2.0


class Observer(Protocol):
    def on_view(self, view: View) -> None: ...
    def on_message(self, sender: int, envelope: Envelope) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class Node:
    def __init__(
        self,
        entry: Entry,
        key: Key,
        application: JoinRequest,
        fabric: Fabric,
        timeout_s: float,
        observer: Observer,
    ) -> None:
        self.rank = entry.rank
        self._job = entry.plan.job
        self._listener = entry.listener
        self._key = key
        self._timeout_s = timeout_s
        self._observer = observer
        self._membership = protocol.Membership(self.rank, entry.view, timeout_s, time.monotonic())
        self.reception = JoinHandler(entry.plan, application, fabric, self._membership, self._admit)
        # Two ranks that call each other at once have two links; each sends on its first.
        self._connections: dict[int, list[Connection]] = {}
        self._unsent: dict[int, list[Envelope]] = {}  # While a rank is being called.
        self._readers: set[asyncio.Task[None]] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing = False
        self._halt_reason = ""
        for rank, connection in entry.connections.items():
            self._adopt(rank, connection)
        self._spawn(self.reception.run())
        asyncio.get_running_loop().call_soon(self._listener.serve, self._answer)

    @property
    def settled(self) -> bool:
        return self._membership.settled

    def send(self, rank: int, envelope: Envelope) -> None:
        """Send to the leader, or from it. What cannot be sent is lost with the view."""
        if connections := self._connections.get(rank):
            connections[0].send(envelope)

    def tick(self, silent_s: Mapping[int, float]) -> None:
        self._tell(self._membership.tick, silent_s)

    def stop_deciding(self) -> None:
        """The job is over, so ranks that go away from now on are not missed."""
        self._closing = True

    async def close(self, farewell: str) -> None:
        self._closing = True
        self._listener.close()
        self.reception.close()
        for task in self._tasks:
            task.cancel()
        for rank in self._connections:
            self.send(rank, self._membership.last_words(rank, self._halt_reason or farewell))
        # Closing with unread data would reset a link, and could take our last words with it.
        if self._readers:
            await asyncio.wait(self._readers, timeout=_LINGER_S)
        for rank in list(self._connections):
            self._disconnect(rank)

    def _spawn(self, work: Coroutine[Any, Any, None], reader: bool = False) -> None:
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
                    self._send_or_call(member, envelope)
                case protocol.Disconnect(rank, envelope):
                    self.send(rank, envelope)
                    self._disconnect(rank)
                case protocol.Probe(member):
                    self._spawn(self._probe(member))
                case protocol.Install(view):
                    self.reception.on_view(view)
                    self._observer.on_view(view)
                case protocol.Halt(reason):
                    self._closing = True
                    self._halt_reason = "it was cut off from the other ranks."
                    self._observer.fail(ClusterError(reason))

    def _admit(self, member: Member, connection: Connection) -> None:
        self._adopt(member.rank, connection)
        self._tell(self._membership.admit, member)

    def _answer(self, connection: Connection, first: Envelope) -> None:
        greeting = first.greeting
        if first.HasField("application"):
            self.reception.add(connection, first.application)
        elif (greeting.job, greeting.callee) == (self._job, self.rank):
            connection.send(first)
            if greeting.probing:
                connection.close()
            else:
                self._adopt(greeting.rank, connection)
        else:
            reject(connection, first)

    def _adopt(self, rank: int, connection: Connection) -> None:
        # The engines' heartbeats come first; this covers a fault of the control network alone.
        connection.keep_alive(2 * self._timeout_s + protocol.VERDICT_S)
        self._connections.setdefault(rank, []).append(connection)
        for envelope in self._unsent.pop(rank, []):
            self.send(rank, envelope)
        self._spawn(self._read(rank, connection), reader=True)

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
                    reason = envelope.farewell
                else:
                    self._observer.on_message(rank, envelope)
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
            self._spawn(self._call(member))
        self._unsent.setdefault(member.rank, []).append(envelope)

    async def _greet(self, member: Member, probing: bool = False) -> Connection:
        connection = await dial(member.host, member.port, self._key, self._timeout_s)
        try:
            greeting = Greeting(job=self._job, rank=self.rank, callee=member.rank, probing=probing)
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
