"""Links that are made reliable over one datagram channel, where the fabric has no RC."""

import json

from ibsync.channels.settings import OpenChannel
from ibsync.collectives.address import Roster
from ibsync.engine import _collective


class DatagramLinks:
    """Takes the channel over. Two ranks link by each giving the other's `offer` to `open_link`."""

    def __init__(self, channel: OpenChannel, roster: Roster, rank: int) -> None:
        self._channel, self._roster = channel, roster
        tag, patience_ns = int(roster.tag[:16], 16), round(roster.peer_timeout * 1e9)
        self._courier = _collective.Courier(channel.native(0), tag, rank, patience_ns)
        self.offer = json.dumps(
            [channel.address.hex(), channel.datagram_bytes, channel.receive_capacity]
        )

    def open_link(self, peer: int, offer: str) -> _collective.Link:
        address, datagram_bytes, capacity = json.loads(offer)
        route = self._channel.route(self._roster.addresses[peer].host, bytes.fromhex(address))
        datagram_bytes = min(datagram_bytes, self._channel.datagram_bytes)
        return self._courier.open_link(peer, route, datagram_bytes, capacity)

    def close(self) -> None:
        self._courier.stop()
        del self._courier
        self._channel.close()
