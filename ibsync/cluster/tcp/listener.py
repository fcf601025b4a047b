"""A rank's listening port, which lets in only callers that prove the key."""

import asyncio
import errno
import logging
import socket
import time
from collections.abc import Callable

from ibsync import forks
from ibsync.cluster.control_pb2 import Envelope, Failure
from ibsync.cluster.event_loop import within
from ibsync.cluster.tcp.connection import HANDSHAKE_TIMEOUT_S, Link, LinkError, describe_os_error
from ibsync.cluster.tcp.key import Key
from ibsync.errors import ClusterError

log = logging.getLogger("ibsync")

_MAX_CALLERS = 256  # Of those still proving themselves. One more pushes the oldest out.
_WARNING_INTERVAL_S = 5.0

Handler = Callable[[Link, Envelope], None]


def listen(port: int, host: str | None = None) -> socket.socket:
    """Listen on `host`, or on every address of both families.

    A forked child inherits the socket, until a `Door` has taken it over.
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


def turn_away(link: Link, first: Envelope) -> None:
    """Tell a rank that its peer is no longer here. An applicant just tries again."""
    if first.HasField("greeting"):
        link.send(Envelope(refusal=Failure(reason="This port now has another rank.")))
    link.close()


class Door:
    """Hands each proven caller and its first message to a handler, once there is one."""

    def __init__(self, listener: socket.socket, key: Key) -> None:
        self.port: int = listener.getsockname()[1]
        self.last_refusal = ""
        self._listener = forks.Socket(fileno=listener.detach())
        self._key = key
        self._handler: Handler | None = None
        self._waiting: list[tuple[Link, Envelope]] = []
        self._callers: list[Link] = []
        self._server: asyncio.Server | None = None
        self._warned_at = -_WARNING_INTERVAL_S

    @classmethod
    def on_port(cls, port: int, host: str | None, key: Key) -> "Door":
        with forks.blocked():
            return cls(listen(port, host), key)

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._answer, sock=self._listener, backlog=1024)

    def serve(self, handler: Handler | None) -> None:
        """Set the handler. Callers wait while it is None."""
        self._handler = handler
        while handler and self._waiting:
            handler(*self._waiting.pop(0))

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._listener.close()
        for link in self._callers + [link for link, _ in self._waiting]:
            link.close()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link = Link(reader, writer)
        self._callers.append(link)
        if len(self._callers) > _MAX_CALLERS:
            self._callers.pop(0).close()
        proven = False
        try:
            await link.prove_as_listener(self._key)
            proven = True
            first = await within(link.receive(), HANDSHAKE_TIMEOUT_S)
        except (LinkError, asyncio.TimeoutError, asyncio.CancelledError) as error:
            link.close()
            if isinstance(error, LinkError) and not proven:
                self._note_refusal(f"Refused a connection from {link.remote_host}: {error}")
            return
        finally:
            if link in self._callers:
                self._callers.remove(link)
        if self._handler:
            self._handler(link, first)
        elif len(self._waiting) < _MAX_CALLERS:
            self._waiting.append((link, first))
        else:
            link.close()

    def _note_refusal(self, text: str) -> None:
        self.last_refusal = text
        if time.monotonic() >= self._warned_at + _WARNING_INTERVAL_S:
            self._warned_at = time.monotonic()
            log.warning("%s", text)
