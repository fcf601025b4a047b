"""Listeners with no port of their own, which are called through the port of a rank.

The rank passes each such connection on, as a descriptor, and has no more to do with it. The caller
then proves the key once more, to the inner listener.
"""

import asyncio
import contextlib
import os
import secrets
import socket
from typing import NamedTuple

from ibsync import forks
from ibsync.cluster.control_pb2 import Envelope, Forward
from ibsync.cluster.event_loop import within
from ibsync.cluster.tcp.connection import Connection, ConnectionLostError, StrangerError, dial
from ibsync.cluster.tcp.key import Key
from ibsync.cluster.tcp.listener import BaseListener

_PREFIX = "\0ibsync-inner-"
_ROUTE_TIMEOUT_S = 2.0  # To connect, while there is another way to try.


class Gateway(NamedTuple):
    """A rank's port, as the processes of its own machine reach it."""

    rank: int
    host: str
    port: int


class InnerListener(BaseListener):
    """Takes the connections that a rank of this machine passes to its `name`."""

    def __init__(self, key: Key) -> None:
        super().__init__(
            forks.Socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK), key
        )
        self.name = secrets.token_hex(16)
        self._socket.bind(_PREFIX + self.name)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def open(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket, self._receive)

    def close(self) -> None:
        if self._loop:
            self._loop.remove_reader(self._socket)
            self._loop = None
        super().close()

    def _receive(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for fd in socket.recv_fds(self._socket, 1, 1)[1]:
                try:
                    passed = forks.Socket(fileno=fd)
                except OSError:
                    os.close(fd)
                else:
                    passed.set_inheritable(False)
                    self._tasks.add(task := asyncio.create_task(self._take(passed)))
                    task.add_done_callback(self._tasks.discard)

    async def _take(self, passed: socket.socket) -> None:
        if passed.family == socket.AF_UNIX or passed.type != socket.SOCK_STREAM:
            passed.close()
        else:
            await self._answer(*await asyncio.open_connection(sock=passed))


def find_listener(name: str) -> socket.socket:
    """Return a socket for `pass_on`. Raises OSError if this machine has no such listener."""
    found = forks.Socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    try:
        found.connect(_PREFIX + name)
    except OSError:
        found.close()
        raise
    return found


async def pass_on(connection: Connection, listener: socket.socket) -> None:
    """Give a connection on which nothing is unread to an inner listener."""
    with connection.detach().socket as passed:
        while True:
            try:
                socket.send_fds(listener, [b"!"], [passed.fileno()])
                return
            except BlockingIOError:  # Its queue is short.
                await asyncio.sleep(0.01)


class InnerDialer:
    """Calls inner listeners: through their rank's port, or else through the leader's."""

    def __init__(self, gateway: Gateway, key: Key, timeout_s: float) -> None:
        self.relayed: set[int] = set()  # The ranks that were last reached through the leader.
        self._gateway, self._key, self._timeout_s = gateway, key, timeout_s

    async def dial(self, rank: int, name: str) -> Connection:
        """Raises OSError or ConnectionLostError."""
        _, host, port = self._gateway
        with contextlib.closing(await dial(host, port, self._key, self._timeout_s)) as own:
            own.send(Envelope(route_request=rank))
            routes = (await self._receive(own)).routes
        request = Envelope(forward=Forward(rank=rank, listener=name))
        if routes.HasField("direct") and rank not in self.relayed:
            timeout_s = min(_ROUTE_TIMEOUT_S, self._timeout_s / 4)
            with contextlib.suppress(OSError, _WrongRankError):
                return await self._forward(
                    routes.direct.host, routes.direct.port, request, timeout_s
                )
        connection = await self._forward(
            routes.leader.host, routes.leader.port, request, self._timeout_s
        )
        if routes.HasField("direct"):
            self.relayed.add(rank)
        return connection

    async def _forward(
        self, host: str, port: int, request: Envelope, timeout_s: float
    ) -> Connection:
        try:
            connection = await dial(host, port, self._key, timeout_s)
        except StrangerError as error:  # Behind NAT, a rank's address may be anybody's.
            raise _WrongRankError(error) from None
        try:
            connection.send(request)
            if (answer := await self._receive(connection)).HasField("refusal"):
                kind = _WrongRankError if answer.refusal.transient else ConnectionLostError
                raise kind(answer.refusal.reason)
            await connection.prove_as_caller(self._key)
        except BaseException:
            connection.close()
            raise
        return connection

    async def _receive(self, connection: Connection) -> Envelope:
        try:
            return await within(connection.receive(), 2 * self._timeout_s)
        except asyncio.TimeoutError:
            raise ConnectionLostError("the rank on the way to it says nothing.") from None


class _WrongRankError(ConnectionLostError):
    """The address leads to some other program or rank."""
