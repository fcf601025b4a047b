"""The connections between the processes of a host, and their meetings.

They are sockets, not collectives of the model's group. So a meeting waits for no GPU, ends at once
when a process dies, and can say in the log what it waits for. Their keys come from a random token
that the first process shares through that group.
"""

import contextlib
import hmac
import logging
import os
import secrets
import select
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ibsync import forks
from ibsync.cluster.tcp.connection import describe_os_error
from ibsync.cluster.tcp.session import (
    TAG_BYTES,
    ForgeryError,
    KeyedSocket,
    Session,
    pieces,
)
from ibsync.engine import cipher
from ibsync.errors import ClusterError
from ibsync.library.host.wrap import Wrap
from ibsync.library.model import serialization

log = logging.getLogger("ibsync")

_KINDS = _MEETINGS, _SAMPLES, _RELAY = range(3)  # Each process has one connection of each.
_TOKEN_BYTES = 32
_INVITATION_BYTES = 1024
_NOTABLE_WAIT_S = 30.0
_FAREWELL = 1 << 63  # In a frame's length.


class Pipe:
    """A blocking connection to the process `index`, which carries sealed frames of any size."""

    def __init__(self, connected: KeyedSocket, index: int) -> None:
        self._socket, self._index = connected.socket, index
        self._records = connected.session.records("frames")
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._error: ClusterError | None = None

    def send(self, frame: bytes | bytearray) -> None:
        """A failure shows in `receive`."""
        with contextlib.suppress(OSError):
            size = self._records.seal(len(frame).to_bytes(8, "big"))
            self._socket.sendall(size, socket.MSG_MORE * bool(frame))
            for piece in pieces(memoryview(frame)):
                self._socket.sendall(self._records.seal(bytes(piece)))

    def wait(self, timeout_s: float) -> bool:
        """Return whether a frame or a failure has come."""
        return bool(self._error or self._poller.poll(1000 * timeout_s))

    def receive(self, awaited: str | None) -> bytearray:
        """Wait for a frame, and now and then name what is `awaited` in the log."""
        if self._error:
            raise self._error
        while awaited and not self.wait(_NOTABLE_WAIT_S):
            log.info("Waiting for process %d of this host, in %s", self._index, awaited)
        try:
            size = int.from_bytes(self._read(8), "big")
            if size < _FAREWELL:
                return self._read(size)
            reason = self._read(size - _FAREWELL).decode()
        except ForgeryError as error:
            reason = f"{error} Restart the whole host."
        except OSError:
            reason = "it has ended. Restart the whole host."
        self._error = ClusterError(f"Process {self._index} of this host is gone: {reason}")
        raise self._error

    def close(self, reason: str) -> None:
        with contextlib.suppress(OSError):
            text = reason.encode()
            parts = (_FAREWELL + len(text)).to_bytes(8, "big"), text
            self._socket.send(b"".join(map(self._records.seal, parts)), socket.MSG_DONTWAIT)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Wakes a thread that reads.
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        for piece in pieces(memoryview(data)):
            rest = record = memoryview(bytearray(len(piece) + TAG_BYTES))
            while rest:
                if not (count := self._socket.recv_into(rest)):
                    raise ConnectionResetError
                rest = rest[count:]
            piece[:] = self._records.open(bytes(record))
        return data


class Host:
    """This process among those of a wrap's group. All of them make it at the same point.

    The first process has connections to all others, and each other one to the first.
    """

    def __init__(self, wrap: Wrap, timeout_s: float) -> None:
        self.index, self.size = dist.get_rank(wrap.group), wrap.group.size()
        self.is_first = self.index == 0
        places = _gather_values(wrap, _name_machine())
        self.is_one_machine = len(set(places)) == 1
        try:
            found = self._connect(wrap, timeout_s)
        except OSError as error:
            raise ClusterError(
                f"The processes of this host cannot reach each other: {describe_os_error(error)}. "
                "Let TCP pass between them."
            ) from None
        others = range(1, self.size) if self.is_first else [0]
        self._meetings = [Pipe(found[each, _MEETINGS], each) for each in others]
        self.sample_pipes = [Pipe(found[each, _SAMPLES], each) for each in others]
        self.relay_sockets = [found[each, _RELAY] for each in others]

    def meet(self, point: str, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Return in all processes what `decide` makes, in the first, of all their values."""
        if not self.is_first:
            self._meetings[0].send(serialization.pack(value))
            return serialization.unpack(self._meetings[0].receive(point))
        others = [serialization.unpack(each.receive(point)) for each in self._meetings]
        self.share(point, serialization.pack(decision := decide([value, *others])))
        return decision

    def wait_for_another(self, timeout_s: float) -> bool:
        """In the first process: return whether the second comes to a meeting in time."""
        return all(each.wait(timeout_s) for each in self._meetings[:1])

    def share(self, point: str, data: bytes | bytearray) -> bytes | bytearray:
        """Return the first process's data. Call it right after a meeting."""
        if not self.is_first:
            return self._meetings[0].receive(point)
        for each in self._meetings:
            each.send(data)
        return data

    def close(self, reason: str) -> None:
        """`reason` ends a sentence in the errors of those that wait. The relay has other owners."""
        for each in (*self._meetings, *self.sample_pipes):
            each.close(reason)

    def _connect(self, wrap: Wrap, timeout_s: float) -> dict[tuple[int, int], KeyedSocket]:
        if self.is_first:
            family, address = _own_address(self.is_one_machine)
            with forks.Socket(family) as listener:
                listener.bind((address, 0))
                listener.listen(len(_KINDS) * self.size)
                token = secrets.token_bytes(_TOKEN_BYTES) + bytes([cipher.has_aes()])
                _gather_values(wrap, [int(family), address, listener.getsockname()[1], token])
                found = _accept(listener, token, len(_KINDS) * (self.size - 1), timeout_s)
        else:
            family, address, port, token = _gather_values(wrap, None)[0]
            found = {(0, kind): forks.Socket(family) for kind in _KINDS}
            for (_, kind), each in found.items():
                each.settimeout(timeout_s)
                each.connect((address, port))
                each.sendall(_greeting(token, self.index * len(_KINDS) + kind))
        for each in found.values():
            each.settimeout(None)
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return {
            (other, kind): KeyedSocket(
                each, _session(token, (other or self.index) * len(_KINDS) + kind, not other)
            )
            for (other, kind), each in found.items()
        }


def _session(token: bytes, number: int, is_caller: bool) -> Session:
    """That of the connection with this number. The token's last byte chooses the cipher."""
    secret = hmac.digest(token, number.to_bytes(4, "big"), "sha256")
    return Session(secret, is_caller, has_aes=bool(token[-1]))


def _greeting(token: bytes, number: int) -> bytes:
    return _session(token, number, is_caller=True).proofs()[0] + number.to_bytes(4, "big")


def _accept(
    listener: socket.socket, token: bytes, count: int, timeout_s: float
) -> dict[tuple[int, int], socket.socket]:
    """Return, by index and kind, the first `count` callers that know the token."""
    found: dict[tuple[int, int], socket.socket] = {}
    pending: dict[int, socket.socket] = {}
    poller, deadline = select.poll(), time.monotonic() + timeout_s
    poller.register(listener, select.POLLIN)
    listener.setblocking(False)
    while len(found) < count:
        if time.monotonic() > deadline:
            raise TimeoutError("no answer")
        for descriptor, _ in poller.poll(1000):
            if (caller := pending.pop(descriptor, None)) is None:
                caller = listener.accept()[0]
                pending[caller.fileno()] = caller
                poller.register(caller, select.POLLIN)
                continue
            poller.unregister(caller)
            greeting = b""
            with contextlib.suppress(OSError):
                greeting = caller.recv(len(_greeting(token, 0)))
            number = int.from_bytes(greeting[-4:], "big")
            place = divmod(number, len(_KINDS))
            if hmac.compare_digest(greeting, _greeting(token, number)) and place not in found:
                found[place] = caller
            else:
                caller.close()
    for each in pending.values():
        each.close()
    return found


def _gather_values(wrap: Wrap, value: Any) -> list[Any]:
    """Every process's small value, through the wrap's group."""
    packed = bytearray(serialization.pack(value).ljust(_INVITATION_BYTES))
    own = torch.frombuffer(packed, dtype=torch.uint8).to(wrap.device)
    gathered = [torch.empty_like(own) for _ in range(wrap.group.size())]
    dist.all_gather(gathered, own, wrap.group)
    return [serialization.unpack(each.cpu().numpy().tobytes()) for each in gathered]


def _name_machine() -> str:
    """The same for processes that share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{boot} {Path('/proc/self/ns/net').readlink()}"


def _own_address(is_one_machine: bool) -> tuple[socket.AddressFamily, str]:
    """Loopback, or else the address by which this machine reaches torch's store."""
    if is_one_machine:
        return socket.AF_INET, "127.0.0.1"
    store = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, _, _, address = socket.getaddrinfo(store, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)  # Sends nothing.
        return family, route.getsockname()[0]
