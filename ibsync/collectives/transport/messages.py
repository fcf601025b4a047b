"""Tagged messages from one rank to another, in which the other ranks take no part.

Each sender dials a TCP connection of its own to each receiver. A receiver reads at once, and keeps
what has not been asked for. So a send never waits for its receive, and tags may come in any order.
All of it runs on the connector's loop.
"""

import asyncio
import logging
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibsync.cluster.tcp.connection import ConnectionLostError
from ibsync.cluster.tcp.session import TAG_BYTES, ForgeryError, KeyedSocket, Records, pieces
from ibsync.collectives.transport.connector import Connector
from ibsync.engine._collective import GroupFailure
from ibsync.errors import ClosedError, ClusterError, InputError

log = logging.getLogger("ibsync")

_HEADER = struct.Struct("!qQ")  # The tag, and the size in bytes.
_CHECK_INTERVAL_S = 0.1
_GRACE_S = 1.0  # A rank may end abruptly just after a send, whose bytes are still on their way.
_WARNING_INTERVAL_S = 60.0

Bytes = NDArray[np.uint8]


@dataclass(eq=False)
class _Entry:
    """A receive that waits for its message, or a message that waits for its receive."""

    peer: int | None  # None stands for any.
    tag: int
    memory: Bytes
    done: asyncio.Future[int] = field(default_factory=asyncio.Future)  # Gives the sender.

    def matches(self, peer: int | None, tag: int) -> bool:
        return self.tag == tag and (self.peer == peer or None in (self.peer, peer))


class _Stream(NamedTuple):
    """A connection on which one rank sends to another."""

    socket: socket.socket
    records: Records | None  # None if encryption is off.

    async def write(self, memory: memoryview) -> None:
        parts = (
            (self.records.seal(bytes(each)) for each in pieces(memory))
            if self.records
            else [memory]
        )
        for part in parts:
            await asyncio.get_running_loop().sock_sendall(self.socket, part)


class Mailbox:
    """One rank's sends and receives. Those with one sender, receiver and tag keep their order."""

    def __init__(self, connector: Connector) -> None:
        self._connector, self._names = connector, connector.peer_table.names
        self._receives: list[_Entry] = []
        self._messages: list[_Entry] = []
        self._outgoing: dict[int, asyncio.Task[_Stream]] = {}
        self._turns: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._reading: set[int] = set()
        self._gone: set[int] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._sends: set[Future[int]] = set()
        self._read_at = 0.0
        self._is_closed = False
        connector.submit(self._accept_all())

    def send(self, memory: Bytes, peer: int, tag: int) -> Future[int]:
        """The future ends when the memory is free again."""
        what = f"send to {self._name(peer)}"
        sending = self._start(self._send(memory, peer, tag), what)
        self._sends.add(sending)
        sending.add_done_callback(self._sends.discard)
        return sending

    def receive(self, memory: Bytes, peer: int | None, tag: int) -> Future[int]:
        """The future gives the sender, which with no `peer` may be any rank."""
        what = f"recv from {self._name(peer)} with tag {tag}"
        return self._start(self._receive(memory, peer, tag), what)

    def close(self) -> None:
        """Finish the sends. The receives end when the connector closes."""
        self._is_closed = True
        wait(self._sends.copy())

    def _name(self, peer: int | None) -> str:
        if peer is not None and not 0 <= peer < len(self._names):
            raise InputError(f"The peer is {peer}; it must be a rank, 0 to {len(self._names) - 1}.")
        return "any rank" if peer is None else self._names[peer]

    def _start(self, work: Coroutine[Any, Any, int], what: str) -> Future[int]:
        if self._is_closed:
            work.close()
            raise ClosedError("This group has been closed. Make a new one.")
        return self._connector.submit(self._supervise(work, what))

    async def _supervise(self, work: Coroutine[Any, Any, int], what: str) -> int:
        """Wait for the work as long as the group is sound and the call's time limit allows."""
        task, limit_s = self._spawn(work), self._connector.settings.call_timeout
        own = self._names[self._connector.rank]
        started = warned = sound = time.monotonic()
        try:
            while not (await asyncio.wait([task], timeout=_CHECK_INTERVAL_S))[0]:
                now = time.monotonic()
                try:
                    self._connector.native.check()
                    sound = now
                except GroupFailure as failure:
                    if now > max(sound, self._read_at) + _GRACE_S:
                        raise ClusterError(f"The group has failed: {failure}.") from None
                text = f"{own} has waited {now - started:.3g} s in {what}"
                if limit_s is not None and now > started + limit_s:
                    self._connector.abort(text)
                    raise ClusterError(f"The group has failed: {text}.")
                if now > warned + _WARNING_INTERVAL_S:
                    log.warning("%s", text)
                    warned = now
            return int(task.result())
        except ForgeryError as error:
            raise ClusterError(f"The {what} has failed: {error}") from None
        except (ConnectionLostError, OSError):
            raise ClusterError(f"The {what} has failed: that rank has left the group.") from None
        finally:
            task.cancel()

    async def _send(self, memory: Bytes, peer: int, tag: int) -> int:
        async with self._turns[peer]:
            stream = await asyncio.shield(self._connection_to(peer))
            await stream.write(memoryview(_HEADER.pack(tag, memory.size)))
            await stream.write(memory.data)
        return peer

    async def _receive(self, memory: Bytes, peer: int | None, tag: int) -> int:
        if message := _take(self._messages, peer, tag):
            sender = await message.done
            if message.memory.size != memory.size:
                raise self._misfit(sender, message.memory.size, memory.size)
            memory[:] = message.memory
            return sender
        self._receives.append(entry := _Entry(peer, tag, memory))
        if peer is not None:
            self._connection_to(peer)  # Its end shows that the peer has left.
        self._fail_abandoned()
        try:
            return await entry.done
        finally:
            with suppress(ValueError):
                self._receives.remove(entry)

    def _connection_to(self, peer: int) -> asyncio.Task[_Stream]:
        if peer not in self._outgoing:
            self._outgoing[peer] = self._spawn(self._open(self._connector.dial_stream, peer))
            self._spawn(self._watch(peer))
        return self._outgoing[peer]

    async def _open(self, connect: Callable[[int], Awaitable[KeyedSocket]], peer: int) -> _Stream:
        connected, session = await connect(peer)
        encrypts = self._connector.peer_table.encrypt == "on"
        return _Stream(connected, session.records("data") if encrypts else None)

    async def _watch(self, peer: int) -> None:
        with (
            suppress(ConnectionLostError, OSError),
            (await self._outgoing[peer]).socket as connection,
        ):
            await asyncio.get_running_loop().sock_recv(connection, 1)
            async with self._turns[peer]:
                pass  # A send that is under way must end before its socket is closed.
        self._gone.add(peer)
        self._fail_abandoned()

    def _fail_abandoned(self) -> None:
        """A peer's send ends only after its connection has been accepted here."""
        for each in self._receives:
            if each.peer in self._gone - self._reading and not each.done.done():
                each.done.set_exception(ConnectionLostError())

    async def _accept_all(self) -> None:
        while True:
            peer = await self._connector.next_stream()
            self._reading.add(peer)
            self._spawn(self._read_all(peer))

    async def _read_all(self, peer: int) -> None:
        header, entry = np.empty(_HEADER.size, np.uint8), None
        try:
            stream = await self._open(self._connector.accept_stream, peer)
            with stream.socket:
                while True:
                    await self._read(stream, header.data)
                    entry = self._entry_for(peer, *_HEADER.unpack(header.data))
                    await self._read(stream, entry.memory.data)
                    if not entry.done.done():
                        entry.done.set_result(peer)
        except (ConnectionLostError, OSError) as error:
            if entry and not entry.done.done():
                entry.done.set_exception(error)
        self._reading.discard(peer)
        self._gone.add(peer)
        self._fail_abandoned()

    def _entry_for(self, peer: int, tag: int, size: int) -> _Entry:
        """Return the receive into which a message goes, or else a place to keep it."""
        entry = _take(self._receives, peer, tag)
        if entry and entry.memory.size == size:
            return entry
        kept = _Entry(peer, tag, np.empty(size, np.uint8))
        if entry is None:
            self._messages.append(kept)
        elif not entry.done.done():
            entry.done.set_exception(self._misfit(peer, size, entry.memory.size))
        return kept

    async def _read(self, stream: _Stream, memory: memoryview) -> None:
        if not stream.records:
            return await self._fill(stream.socket, memory)
        for piece in pieces(memory):
            record = bytearray(len(piece) + TAG_BYTES)
            await self._fill(stream.socket, memoryview(record))
            piece[:] = stream.records.open(bytes(record))

    async def _fill(self, connection: socket.socket, rest: memoryview) -> None:
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(connection, rest)):
                raise ConnectionLostError
            rest, self._read_at = rest[count:], time.monotonic()

    def _misfit(self, peer: int, sent: int, room: int) -> InputError:
        return InputError(
            f"{self._names[peer]} has sent {sent} bytes, but the tensor of the recv has {room}. "
            "Give both the same size and type."
        )

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _take(entries: list[_Entry], peer: int | None, tag: int) -> _Entry | None:
    """Remove and return the oldest entry that matches."""
    if found := next((each for each in entries if each.matches(peer, tag)), None):
        entries.remove(found)
    return found
