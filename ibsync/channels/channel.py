"""The interface of an open channel, and the addresses that its implementations share."""

import struct
import zlib
from typing import Protocol

from ibsync.engine._native import Channel

# GID, queue pair, LID, and whether to use a routing header: IBChannel::Route in ib_channel.h.
RDMA_ROUTE = struct.Struct("<16sIH?")


class OpenChannel(Protocol):
    """One rail's pair of channels: unicast, and multicast once a group is joined."""

    name: str  # The adapter or the interface.
    description: str
    address: bytes  # For other ranks' `route`.
    datagram_bytes: int
    receive_capacity: int

    @property
    def near_cores(self) -> set[int]:
        """Where its thread should run. Empty for anywhere."""

    def join(self, group: int) -> None:
        """Join the multicast group with this number, or raise ChannelError."""

    def route(self, host: str, address: bytes) -> bytes:
        """Turn another rank's host and `address` into what the native channel takes."""

    def native(self, slot: int) -> Channel:
        """Hand the channel over, for an engine to drive."""

    def counters(self) -> dict[str, int]:
        """The device's own counters, and those of the channel's incidents, which it also logs."""

    def close(self) -> None: ...


def group_of(job: int, rail: int) -> int:
    """A rail's multicast group. Hashed, since it is public and the job's id is not."""
    return zlib.crc32(job.to_bytes(8, "little")) + rail


def ipv4_group(group: int) -> str:
    """An address in 239.192.0.0/14, which RFC 2365 sets aside for use within an organisation."""
    return f"239.{192 + (group >> 16) % 4}.{(group >> 8) % 256}.{group % 256}"
