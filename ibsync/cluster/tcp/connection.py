"""A TCP connection between two ranks: sealed protobuf messages, after a key exchange."""

import asyncio
import hmac
import ipaddress
import os
import socket
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from ibsync import forks
from ibsync.cluster.control_pb2 import Envelope, Handshake
from ibsync.cluster.event_loop import within
from ibsync.cluster.tcp.key import Key
from ibsync.cluster.tcp.key_exchange import KeyExchange
from ibsync.cluster.tcp.session import TAG_BYTES, ForgeryError, KeyedSocket, Session
from ibsync.engine import cipher

# Covers the control messages and the datagrams alike.
PROTOCOL_VERSION = 5
MAX_MESSAGE_BYTES = 16 << 20
HANDSHAKE_TIMEOUT_S = 20.0

_MAGIC = "ibsync"
_MAX_HANDSHAKE_BYTES = 256
_IDLE_S = 60
_MAX_BACKLOG_BYTES = 4 * MAX_MESSAGE_BYTES

_M = TypeVar("_M", bound=Message)


class ConnectionLostError(Exception):
    """The connection is no longer of use. The text says why, as the end of a sentence."""


class StrangerError(ConnectionLostError):
    """The other end is not a rank that this one can work with, and trying again will not help."""


class Connection:
    """Sends and receives messages, once it has a session: from a proof, or by `begin`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.local_host = _plain_host(writer.get_extra_info("sockname"))
        self.remote_host = _plain_host(peer := writer.get_extra_info("peername"))
        self.remote_port: int = peer[1] if peer else 0

    def begin(self, session: Session) -> None:
        self._session, self._records = session, session.records("control messages")

    def send(self, message: Envelope) -> None:
        """Queue a message. A failure shows in `receive`."""
        self._write(self._records.seal(message.SerializeToString()))

    async def receive(self) -> Envelope:
        try:
            record = await self._read(MAX_MESSAGE_BYTES + TAG_BYTES)
            return _parse(Envelope(), self._records.open(record))
        except ForgeryError as error:
            self._writer.transport.abort()
            raise ConnectionLostError(str(error)) from None

    def close(self) -> None:
        """Close, once what was queued has been sent."""
        self._writer.close()

    def detach(self) -> KeyedSocket:
        """Give up the socket, for a caller that knows nothing more has been sent on it yet."""
        detached: socket.socket = self._writer.get_extra_info("socket").dup()
        self._writer.transport.abort()
        return KeyedSocket(detached, self._session)

    def keep_alive(self, timeout_s: float) -> None:
        """Have the kernel notice a machine that has gone, with no help from Python."""
        if self._writer.is_closing():
            return
        connection = self._writer.get_extra_info("socket")
        interval_s = min(max(1, round(timeout_s / 4)), 3600)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, interval_s)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval_s)
        limit_ms = min(round(timeout_s * 1000), 2**31 - 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit_ms)

    async def prove_as_caller(self, key: Key) -> None:
        exchange = KeyExchange(key.secret, is_caller=True)
        challenge = await self._read_handshake()
        secret = exchange.finish(challenge.share)
        session = Session(secret or b"", True, challenge.has_aes and cipher.has_aes())
        own, expected = session.proofs()
        self._send_handshake(exchange.share, own if secret else b"")
        _check_version(challenge)
        if not (secret and hmac.compare_digest((await self._read_handshake()).proof, expected)):
            raise StrangerError(f"it has a different key. {key.advice}")
        self.begin(session)

    async def prove_as_listener(self, key: Key) -> None:
        exchange = KeyExchange(key.secret, is_caller=False)
        self._send_handshake(exchange.share, b"")
        answer = await self._read_handshake()
        _check_version(answer)
        secret = exchange.finish(answer.share)
        session = Session(secret or b"", False, answer.has_aes and cipher.has_aes())
        own, expected = session.proofs()
        if not (secret and hmac.compare_digest(answer.proof, expected)):
            self._send_handshake(b"", b"")
            raise StrangerError(f"it has a different key. {key.advice}")
        self._send_handshake(b"", own)
        self.begin(session)

    def _send_handshake(self, share: bytes, proof: bytes) -> None:
        message = Handshake(magic=_MAGIC, protocol=PROTOCOL_VERSION, share=share, proof=proof)
        message.has_aes = cipher.has_aes()
        self._write(message.SerializeToString())

    async def _read_handshake(self) -> Handshake:
        reading = self._read(_MAX_HANDSHAKE_BYTES)
        try:
            handshake = _parse(Handshake(), await within(reading, HANDSHAKE_TIMEOUT_S))
        except asyncio.TimeoutError:
            raise ConnectionLostError("it says nothing on its connection.") from None
        if handshake.magic != _MAGIC:
            raise StrangerError("it does not speak ibsync's protocol.")
        return handshake

    def _write(self, frame: bytes) -> None:
        if self._writer.transport.get_write_buffer_size() > _MAX_BACKLOG_BYTES:
            self._writer.transport.abort()
        if not self._writer.is_closing():
            self._writer.write(len(frame).to_bytes(4, "big") + frame)

    async def _read(self, limit_bytes: int) -> bytes:
        size = None
        try:
            size = int.from_bytes(await self._reader.readexactly(4), "big")
            if size > limit_bytes:
                raise StrangerError("it does not speak ibsync's protocol.")
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError as error:
            cut = size is not None or error.partial
            raise ConnectionLostError(
                "its connection was cut in mid-message." if cut else "it closed its connection."
            ) from None
        except OSError as error:
            raise ConnectionLostError(
                f"its connection failed ({describe_os_error(error)})."
            ) from None


async def resolve(host: str, port: int) -> list[tuple[int, tuple[Any, ...]]]:
    """Return a host's families and socket addresses, best first. Raises OSError."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # All ranks must end up in one address family, so a name that has both means IPv4.
    found.sort(key=lambda entry: entry[0] != socket.AF_INET)
    return [(family, address) for family, _, _, _, address in found]


async def dial(host: str, port: int, key: Key, timeout_s: float) -> Connection:
    """Connect and prove the key. Raises OSError or ConnectionLostError."""
    errors: list[OSError] = []
    for family, address in await resolve(host, port):
        try:
            connection = await within(_connect(family, address), timeout_s)
        except asyncio.TimeoutError:
            errors.append(TimeoutError("no answer"))
        except OSError as error:
            errors.append(error)
        else:
            try:
                await connection.prove_as_caller(key)
            except BaseException:
                connection.close()
                raise
            return connection
    raise errors[0]


async def _connect(family: int, address: tuple[Any, ...]) -> Connection:
    # asyncio turns Nagle's algorithm off only where the protocol is named.
    connection = forks.Socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        connection.setblocking(False)
        # NAT forgets a connection that is idle for a few minutes.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_S)
        await asyncio.get_running_loop().sock_connect(connection, address)
        return Connection(*await asyncio.open_connection(sock=connection))
    except BaseException:
        connection.close()
        raise


def describe_os_error(error: OSError) -> str:
    """The cause alone, without the call and the address that asyncio wraps around it."""
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or str(error)


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _plain_host(name: tuple[str, int] | None) -> str:
    """Return a socket's host, with an IPv4 peer of a dual-stack socket shown as IPv4."""
    host = name[0] if name else "0.0.0.0"
    return host.removeprefix("::ffff:") if "." in host else host


def _parse(message: _M, data: bytes) -> _M:
    try:
        message.ParseFromString(data)
    except DecodeError:
        raise StrangerError("it does not speak ibsync's protocol.") from None
    return message


def _check_version(handshake: Handshake) -> None:
    if handshake.protocol != PROTOCOL_VERSION:
        raise StrangerError(
            f"it speaks protocol version {handshake.protocol}, and this rank {PROTOCOL_VERSION}. "
            "Install the same ibsync on every machine."
        )
