"""The connection between a host's first process and another, and the messages on it."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ibsync.cluster.control_pb2 import Envelope, View
from ibsync.cluster.tcp.connection import Connection, ConnectionLostError
from ibsync.cluster.tcp.session import KeyedSocket
from ibsync.errors import ChannelError, ClusterError, CutOffError, DivergedError, InputError

_ERRORS = (CutOffError, InputError, ChannelError, DivergedError)


class Message(NamedTuple):
    kind: str
    attempt: int  # At a job. Each end counts its own.
    value: Any = None  # As JSON.
    body: bytes = b""


class RelayLink:
    """One end of the connection. It outlives the jobs, and belongs to their event loop.

    `on_message` gets each message, and last one of the kind "lost".
    """

    def __init__(self, connected: KeyedSocket, on_message: Callable[[Message], None]) -> None:
        (self._socket, self._session), self._on_message = connected, on_message
        self._connection: Connection | None = None

    async def open(self) -> None:
        if not self._connection:
            self._connection = Connection(*await asyncio.open_connection(sock=self._socket))
            self._connection.begin(self._session)
            self._reader = asyncio.create_task(self._read(self._connection))

    def send(self, message: Message) -> None:
        if self._connection:
            header = json.dumps(message[:3]).encode()
            self._connection.send(Envelope(payload=b"\n".join([header, message.body])))

    def close(self) -> None:
        if self._connection:
            self._reader.cancel()
        (self._connection or self._socket).close()

    async def _read(self, connection: Connection) -> None:
        try:
            while True:
                header, _, body = (await connection.receive()).payload.partition(b"\n")
                kind, attempt, value = json.loads(header)
                self._on_message(Message(kind, attempt, value, body))
        except ConnectionLostError:
            self._on_message(Message("lost", 0))


def encode_error(error: BaseException) -> list[str]:
    """An error as it travels between the processes of a host."""
    kind = next((each for each in _ERRORS if isinstance(error, each)), ClusterError)
    return [kind.__name__, str(error) or "Another process of this host was stopped."]


def decode_error(encoded: list[str]) -> Exception:
    kind, text = encoded
    return next((each for each in _ERRORS if each.__name__ == kind), ClusterError)(text)


def view_of_share(view: View, index: int) -> View:
    """The view with each host's endpoint, of one line for each process, cut to one line."""
    own = View()
    own.CopyFrom(view)
    for member in own.members:
        member.endpoint = member.endpoint.split(b"\n")[index]
    return own
