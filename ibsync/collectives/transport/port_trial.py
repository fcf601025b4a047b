"""Tries which of a rank's RDMA ports reach which peers, before links are made on them.

It uses datagrams, since a reliable connection that leads nowhere takes long to say so.
"""

import contextlib
import logging
from collections.abc import Sequence

from ibsync.channels.probe import SMALL_BYTES, Probe
from ibsync.channels.sealed import SealedChannel
from ibsync.collectives.transport.peer_table import PeerTable
from ibsync.collectives.transport.rdma import RdmaPort
from ibsync.errors import ChannelError

log = logging.getLogger("ibsync")


class PortTrial:
    """Pings peers until `close`. A port's channel and thread serve all the peers that it is given.

    Ports are named by their places in `ports`. One that cannot be opened reaches nobody.
    """

    def __init__(self, ports: Sequence[RdmaPort], peer_table: PeerTable, rank: int) -> None:
        self._peer_table = peer_table
        self._channels: dict[int, SealedChannel] = {}
        self._probes: dict[int, Probe] = {}
        self._held = contextlib.ExitStack()
        for index, port in enumerate(ports):
            try:
                bare = port.open_channel(shallow=True)
            except ChannelError as error:
                log.warning("%s", error)
                continue
            channel = SealedChannel(bare, peer_table.job, 0, peer_table.encrypt)
            self._channels[index] = self._held.enter_context(contextlib.closing(channel))
            self._probes[index] = Probe(channel, peer_table.job, rank, {})
            self._held.callback(self._probes.pop, index)
            self._held.enter_context(contextlib.suppress(ChannelError))  # It has not been heard.
            self._held.enter_context(self._probes[index].serving([SMALL_BYTES]))

    def address(self, port: int) -> str:
        """For a peer's `ping`. It holds the channel's keys."""
        return self._channels[port].address.hex() if port in self._channels else ""

    def ping(self, port: int, peer: int, address: str) -> None:
        if address and (channel := self._channels.get(port)):
            host = self._peer_table.addresses[peer].host
            self._probes[port].add_route(peer, channel.route(host, bytes.fromhex(address)))

    def has_heard(self, port: int, peer: int) -> bool:
        return port in self._probes and peer in self._probes[port].reached_by

    def close(self) -> None:
        self._held.close()
