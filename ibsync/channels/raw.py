"""`RawChannel`: the engine's datagrams, for a protocol of the user's own."""

import contextlib
import ipaddress
import logging
import math
import os
import struct
import time
from collections import deque

from ibsync import forks
from ibsync.channels import adapters, interfaces, rdma
from ibsync.channels.channel import OpenChannel
from ibsync.channels.udp import UdpChannel
from ibsync.config.settings import NetworkSettings, Transport
from ibsync.engine import _native
from ibsync.errors import ChannelError, ClosedError, InputError

log = logging.getLogger("ibsync")

# Begins each datagram and each address. Being text, it never holds _SLOT, which UDP filters out.
_MARK = b"ibsync raw channel 1"
_SLOT = 0xFFFF
_SENDER_BYTES = 8
_HEAD_BYTES = len(_MARK) + _SENDER_BYTES
_TURN_S = 0.1  # Ctrl-C is heard this often.


class RawChannel:
    """Datagrams to one peer or to a group: over RDMA (UD) if the interface has it, else over UDP.

    They may be lost, repeated or reordered, and are neither authenticated nor encrypted. Channels
    with the same `group`, a number from 1024 to 65535 that is also its UDP port, hear each other's
    multicasts. A channel is for one thread.
    """

    def __init__(
        self,
        interface: str,
        *,
        group: int | None = None,
        transport: Transport = "auto",
        adapter: str | None = None,
    ) -> None:
        if transport not in ("auto", "verbs", "pyverbs", "udp"):
            raise InputError(f"transport is {transport!r}; it must be auto, verbs, pyverbs or udp.")
        if group is not None and not (type(group) is int and 1024 <= group <= 65535):
            raise InputError(f"group is {group!r}; it must be a whole number from 1024 to 65535.")
        host = interfaces.address_of(interface)
        settings = NetworkSettings(transport=transport, adapter=adapter, interface=interface)
        self._channel = channel = _open(settings, host, group or 0)
        try:
            if group:
                channel.join(group)
        except ChannelError as error:
            channel.close()
            raise ChannelError(f"There is no multicast here: {error}. Leave group= out.") from None
        self._bare = _native.BareChannel(channel.native(_SLOT))
        self._kind = b"udp" if isinstance(channel, UdpChannel) else b"rdma"
        self._head = _MARK + os.urandom(_SENDER_BYTES)
        with forks.blocked():  # A channel's wait needs a doorbell. Nobody rings it.
            self._doorbell_fd = forks.close_on_fork(os.eventfd(0))
        self._closed = ""
        forks.disown_in_child(self, RawChannel._disown)
        self._in_group = bool(group)
        self._slots: dict[bytes, int] = {}
        self._inbox: deque[bytes] = deque()
        self.address = b"|".join([_MARK, self._kind, host.encode(), channel.address])
        """For other channels' `send`. Pass it to them by any means."""
        self.max_bytes = channel.datagram_bytes - _HEAD_BYTES
        self.description = channel.description

    def __enter__(self) -> "RawChannel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def send(self, address: bytes, data: bytes) -> None:
        address = _as_bytes("An address", address)
        if address not in self._slots:
            self._add_peer(address)
        self._send(self._slots[address], data)

    def multicast(self, data: bytes) -> None:
        """Send a datagram to all others in the group."""
        if not self._in_group:
            raise InputError("This channel is in no group. Make it with group=.")
        self._send(_native.EVERYONE, data)

    def receive(self, timeout_s: float) -> bytes | None:
        """The next datagram, or None if none comes in time."""
        if not isinstance(timeout_s, int | float) or math.isnan(timeout_s):
            raise InputError(f"timeout_s is {timeout_s!r}; it must be a number, or math.inf.")
        bare, deadline = self._use(), time.monotonic() + timeout_s
        while True:
            if not self._inbox:
                self._inbox.extend(
                    each[_HEAD_BYTES:]
                    for each in bare.receive()
                    if each.startswith(_MARK) and not each.startswith(self._head)
                )
            if self._inbox:
                return self._inbox.popleft()
            if (left_s := deadline - time.monotonic()) <= 0:
                return None
            bare.wait(self._doorbell_fd, round(min(left_s, _TURN_S) * 1e9))

    def close(self) -> None:
        if not self._closed:
            self._closed = "This RawChannel has been closed. Make a new one."
            del self._bare
            os.close(self._doorbell_fd)
            self._channel.close()

    def _add_peer(self, address: bytes) -> None:
        bare = self._use()
        with contextlib.suppress(ValueError, struct.error):
            mark, kind, host, rest = address.split(b"|", 3)
            if (mark, kind) == (_MARK, self._kind):
                route = self._channel.route(str(ipaddress.ip_address(host.decode())), rest)
                bare.set_peer(len(self._slots), route)
                self._slots[address] = len(self._slots)
                return
        raise InputError(
            f"That is not the address of a RawChannel on {self._kind.decode().upper()}. "
            "Give the peer's .address, and the same transport= to both."
        )

    def _send(self, slot: int, data: bytes) -> None:
        data = _as_bytes("A datagram", data)
        if (size := len(data)) > self.max_bytes:
            raise InputError(f"A datagram holds {self.max_bytes} bytes here, not {size}. Split it.")
        # Only multicasts are signed, to be told from the others' when they come back.
        head = self._head if slot == _native.EVERYONE else _MARK + bytes(_SENDER_BYTES)
        self._use().send(slot, head + data)

    def _use(self) -> _native.BareChannel:
        if self._closed:
            raise ClosedError(self._closed)
        return self._bare

    def _disown(self) -> None:
        self._closed = "A RawChannel cannot be used after a fork. Make one in this process."


def _as_bytes(what: str, value: bytes) -> bytes:
    try:
        return memoryview(value).tobytes()
    except TypeError:
        raise InputError(f"{what} is bytes, not a {type(value).__name__}. Encode it.") from None


def _open(settings: NetworkSettings, host: str, port: int) -> OpenChannel:
    loopback = ipaddress.ip_address(host).is_loopback
    insisting = "verbs" in settings.transport or settings.adapter
    if settings.transport != "udp" and (insisting or (adapters.all_ports() and not loopback)):
        try:
            ports = adapters.choose_ports(settings, host)
            own = [each for each in ports if host in each.hosts and not settings.adapter]
            return rdma.RdmaChannel((own or ports)[0], settings, host)
        except ChannelError as error:
            if insisting:
                raise
            log.warning("Using UDP, and not RDMA. %s", error)
    return UdpChannel(host, port, only_host=loopback, route_known=True)
