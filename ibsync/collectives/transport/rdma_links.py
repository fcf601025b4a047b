"""Makes a rank's links over RDMA, each striped over all the fast ports that reach its peer."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ibsync.channels.memlock import SMALLEST_SLOT_BYTES
from ibsync.cluster.tcp.session import KeyedSocket, Session
from ibsync.collectives.transport.lanes import Lane, choose_home, keep_fast, pair_ports
from ibsync.collectives.transport.peer_table import PeerTable
from ibsync.collectives.transport.port_trial import PortTrial
from ibsync.collectives.transport.rdma import DatagramLinks, RdmaPort
from ibsync.engine import _collective

log = logging.getLogger("ibsync")

_LOOK_S = 0.005

# Takes a peer, a purpose, this end's endpoint, and a function that is given the other end's.
# Returns the connection, and that function's result.
Handshake = Callable[[int, str, str, Callable[[str], Any]], Awaitable[tuple[KeyedSocket, Any]]]


def native_records(session: Session, purpose: str) -> _collective.Records:
    return _collective.Records(session.cipher.native, *session.keys(purpose))


class RdmaLinks:
    """The links on one rank's ports. Call `end_trial` after each round of `make`."""

    def __init__(self, ports: Sequence[RdmaPort], peer_table: PeerTable, rank: int) -> None:
        self._ports, self._peer_table, self._rank = ports, peer_table, rank
        self._datagrams: dict[int, DatagramLinks] = {}  # By port.
        self._trial: PortTrial | None = None
        self._logged: set[object] = set()

    async def make(self, peer: int, handshake: Handshake) -> tuple[_collective.Link, KeyedSocket]:
        """Return the link to a peer, which makes the same call, and its control connection."""
        table, side = self._peer_table, int(self._rank > peer)
        lanes = await self._choose_lanes(peer, side, handshake)
        ports = [lane.ports[side] for lane in lanes]
        if len(self._ports) > 1 and self._is_news(tuple(ports)):
            names = ", ".join(str(self._ports[port]) for port in ports)
            log.info("Collectives reach %s by %s", table.names[peer], names)
        home = choose_home(lanes, side, table.local_ranks[self._rank])
        peer_home = choose_home(lanes, 1 - side, table.local_ranks[peer])
        make_lanes = self._make_rc if table.network == "rc" else self._make_datagrams
        control, made = await make_lanes(peer, ports, handshake)
        link = _collective.StripedLink(made, home, peer_home)
        if table.network == "rc" and table.encrypt == "on":  # Datagrams are sealed one by one.
            link.seal_with(native_records(control.session, "data"))
        return link, control

    def end_trial(self) -> None:
        if self._trial:
            self._trial.close()
            self._trial = None

    def close(self) -> None:
        while self._datagrams:
            self._datagrams.popitem()[1].close()

    async def _choose_lanes(self, peer: int, side: int, handshake: Handshake) -> list[Lane]:
        ends = [self._peer_table.addresses[rank] for rank in sorted((self._rank, peer))]
        if all(end.names_ports for end in ends):
            return pair_ports(*([each._replace(network="") for each in end.ports] for end in ends))
        lanes = pair_ports(ends[0].ports, ends[1].ports)
        if len(lanes) == 1:
            return lanes
        working = await self._try(lanes, peer, side, handshake)
        # If none works, the error of the fastest says what to check.
        kept = keep_fast(working) or keep_fast(lanes)[:1]
        for lane in keep_fast(lanes):
            if lane not in working and self._is_news(port := lane.ports[side]):
                log.warning(
                    "Collectives leave the RDMA port %s unused: it does not reach %s",
                    *(self._ports[port], self._peer_table.names[peer]),
                )
        return kept

    async def _try(
        self, lanes: list[Lane], peer: int, side: int, handshake: Handshake
    ) -> list[Lane]:
        """Return the lanes on which each has heard the other. Slow ones are not waited for."""
        trial = self._trial = self._trial or PortTrial(self._ports, self._peer_table, self._rank)
        own = json.dumps([trial.address(lane.ports[side]) for lane in lanes])
        connection, addresses = await handshake(peer, "trial", own, json.loads)
        connection.socket.close()
        for lane, address in zip(lanes, addresses, strict=True):
            trial.ping(lane.ports[side], peer, address)

        def has_heard(lane: Lane) -> bool:
            return trial.has_heard(lane.ports[side], peer)

        deadline = time.monotonic() + self._peer_table.peer_timeout / 3
        while time.monotonic() < deadline and not all(map(has_heard, keep_fast(lanes))):
            await asyncio.sleep(_LOOK_S)
        here = list(map(has_heard, lanes))
        connection, there = await handshake(peer, "heard", json.dumps(here), json.loads)
        connection.socket.close()
        return [lane for lane, *heard in zip(lanes, here, there, strict=True) if all(heard)]

    async def _make_rc(
        self, peer: int, ports: Sequence[int], handshake: Handshake
    ) -> tuple[KeyedSocket, Sequence[_collective.Link]]:
        # The lanes share the memory that one link may lock.
        slot_bytes = self._peer_table.slot_bytes >> (len(ports) - 1).bit_length()
        slot_bytes = max(slot_bytes, SMALLEST_SLOT_BYTES)
        links = [self._ports[port].open_link(slot_bytes) for port in ports]

        def attach(endpoint: str) -> None:
            for link, address in zip(links, endpoint.split(), strict=True):
                link.connection.connect(bytes.fromhex(address))

        own = " ".join(link.connection.address.hex() for link in links)
        return (await handshake(peer, "control", own, attach))[0], links

    async def _make_datagrams(
        self, peer: int, ports: Sequence[int], handshake: Handshake
    ) -> tuple[KeyedSocket, Sequence[_collective.Link]]:
        for port in set(ports) - self._datagrams.keys():
            channel = self._ports[port].open_channel(among=len(self._ports))
            self._datagrams[port] = DatagramLinks(channel, self._peer_table, self._rank)
        ends = [self._datagrams[port] for port in ports]

        def attach(endpoint: str) -> list[_collective.Link]:
            pairs = zip(ends, json.loads(endpoint), strict=True)
            return [end.open_link(peer, theirs) for end, theirs in pairs]

        return await handshake(peer, "control", json.dumps([end.endpoint for end in ends]), attach)

    def _is_news(self, subject: object) -> bool:
        is_news = subject not in self._logged
        self._logged.add(subject)
        return is_news
