"""A rank's listening port, which lets in only callers that prove the key."""

import asyncio
import errno
import logging
import socket
import time
from collections.abc import Callable

from ibsync import forks
from ibsync.cluster.control_pb2 import Envelope
from ibsync.cluster.event_loop import within
from ibsync.cluster.tcp.connection import (
    HANDSHAKE_TIMEOUT_S,
    Connection,
    ConnectionLostError,
    StrangerError,
    describe_os_error,
)
from ibsync.cluster.tcp.key import Key
from ibsync.errors import ClusterError

log = logging.getLogger("ibsync")

_MAX_CALLERS = 256  # Of those still proving themselves. One more pushes the oldest out.
_WARNING_INTERVAL_S = 5.0

Handler = Callable[[Connection, Envelope], None]


def listen(port: int, host: str | None = None) -> socket.socket:
    """Listen on `host`, or on every address of both families.

    A forked child inherits the socket, until a `Listener` has taken it over.
    """
    try:
        if host is None and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        family = socket.AF_INET6 if host and ":" in host else socket.AF_INET
        return socket.create_server((host or "", port), family=family)
    except OSError as error:
        taken = error.errno == errno.EADDRINUSE
        fix = "Stop the program that has it, or choose" if taken else "Choose"
        raise ClusterError(
            f"Cannot listen on port {port}: {describe_os_error(error)}. {fix} another port."
        ) from None


class BaseListener:
    """Hands each proven caller and its first message to a handler, once there is one."""

    def __init__(self, sock: socket.socket, key: Key) -> None:
        self.key = key
        self.last_refusal = ""
        self._socket = sock
        self._handler: Handler | None = None
        self._waiting: list[tuple[Connection, Envelope]] = []
        self._callers: list[Connection] = []
        self._warned_at = -_WARNING_INTERVAL_S

    def serve(self, handler: Handler | None) -> None:
        """Set the handler. Callers wait while it is None."""
        self._handler = handler
        while handler and self._waiting:
            handler(*self._waiting.pop(0))

    def close(self) -> None:
        self._handler = lambda connection, _: connection.close()
        self._socket.close()
        for connection in self._callers + [connection for connection, _ in self._waiting]:
            connection.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = Connection(reader, writer)
        self._callers.append(connection)
        if len(self._callers) > _MAX_CALLERS:
            self._callers.pop(0).close()
        proven = False
        try:
            await connection.prove_as_listener(self.key)
            proven = True
            first = await within(connection.receive(), HANDSHAKE_TIMEOUT_S)
        except (ConnectionLostError, asyncio.TimeoutError, asyncio.CancelledError) as error:
            connection.close()
            if isinstance(error, StrangerError) and not proven:
                self._note_refusal(f"Refused a connection from {connection.remote_host}: {error}")
            return
        finally:
            if connection in self._callers:
                self._callers.remove(connection)
        if self._handler:
            self._handler(connection, first)
        elif len(self._waiting) < _MAX_CALLERS:
            self._waiting.append((connection, first))
        else:
            connection.close()

    def _note_refusal(self, text: str) -> None:
        self.last_refusal = text
        if time.monotonic() >= self._warned_at + _WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning("%s", text)


class Listener(BaseListener):
    """A listener on a TCP port. `host` is an address by which its own machine reaches it."""

    def __init__(self, sock: socket.socket, key: Key) -> None:
        host, port = sock.getsockname()[:2]
        self.host: str = "127.0.0.1" if host in ("0.0.0.0", "::") else host
        self.port: int = port
        super().__init__(forks.Socket(fileno=sock.detach()), key)
        self._server: asyncio.Server | None = None

    @classmethod
    def on_port(cls, port: int, host: str | None, key: Key) -> "Listener":
        with forks.blocked():
            return cls(listen(port, host), key)

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._answer, sock=self._socket, backlog=1024)

    def detach(self) -> socket.socket:
        """Close, but return the socket, which goes on listening. New callers wait in its queue."""
        with forks.blocked():
            kept = self._socket.dup()
        self.close()
        return kept

    def close(self) -> None:
        if self._server:
            self._server.close()
        super().close()
