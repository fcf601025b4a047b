"""Finds the largest UDP datagram that passes between a job's first ranks. It needs no ICMP."""

import asyncio
import logging
import time
from collections.abc import Sequence

from ibsync.channels.probe import Probe
from ibsync.channels.sealed import SealedChannel, at_port
from ibsync.channels.udp import USUAL_MTUS, UdpChannel
from ibsync.cluster.cluster import Cluster

log = logging.getLogger("ibsync")

_WAIT_S = 0.5
_LOOK_S = 0.005
_NEIGHBOURS = 16  # On each side. Any other pair with a smaller MTU falls back to TCP.


async def find_datagram_bytes(cluster: Cluster, channel: SealedChannel, udp: UdpChannel) -> int:
    """All ranks get the same size. Pairs between which nothing passes have no say in it."""
    addresses, sizes = zip(
        *await cluster.all_gather([channel.address.hex(), channel.datagram_bytes]), strict=True
    )
    full: int = min(sizes)
    count, routes = len(cluster.members), {}
    for member, address in zip(cluster.members, addresses, strict=True):
        distance = (member.rank - cluster.rank) % count
        if 0 < min(distance, count - distance) <= _NEIGHBOURS:
            host, port = cluster.address_of(member)
            routes[member.slot] = channel.route(host, at_port(bytes.fromhex(address), port))
    probe = Probe(channel, cluster.job.id, cluster.rank, routes)

    async def least_arrived(tried: Sequence[int], of_silence: int) -> int:
        def arrived() -> list[int]:
            heard = probe.reached_by
            return [heard[slot].unicast if slot in heard else of_silence for slot in routes]

        with probe.serving(tried):
            deadline = time.monotonic() + _WAIT_S
            while time.monotonic() < deadline and (
                len(probe.reached_by) < len(routes) or min(arrived()) < full
            ):
                await asyncio.sleep(_LOOK_S)
            return int(await cluster.all_reduce(min(arrived()), min))

    headers = udp.header_bytes + channel.overhead_bytes
    with udp.unfragmented():
        if not (found := await least_arrived([full], 0)):
            smaller = [mtu - headers for mtu in USUAL_MTUS if mtu - headers < full]
            found = await least_arrived([full, *smaller], full)
    with probe.serving():  # The engines would count late pings as foreign.
        await cluster.all_reduce(None, len)
    if found < full:
        log.info("The path between the ranks takes packets of only %d bytes", found + headers)
    return found
