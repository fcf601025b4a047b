"""Finds the other ranks as a job would, and measures every link between them.

Every rank runs the same steps, and sharing values through the cluster keeps them in step.
"""

import asyncio
import contextlib
import functools
import logging
import socket
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ibsync.channels import interfaces, pairing, rdma
from ibsync.channels.channel import OpenChannel, group_of
from ibsync.channels.probe import SMALL_BYTES, Probe
from ibsync.channels.sealed import SealedChannel, at_port
from ibsync.channels.udp import UdpChannel
from ibsync.cluster.cluster import Cluster, rendezvous
from ibsync.cluster.control_pb2 import JoinRequest, Member
from ibsync.cluster.tcp.connection import ConnectionLostError, dial, format_address
from ibsync.cluster.tcp.key import load_key
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import NetworkSettings, Settings
from ibsync.doctor.diagnosis import Access, Endpoint, RankReport, diagnose
from ibsync.doctor.findings import Finding, LinkResult, Report
from ibsync.engine._probe import Traffic
from ibsync.errors import ChannelError, IBSyncError

log = logging.getLogger("ibsync")

_SIZES_BYTES = (128, 1024, 1252, 1472, 2048, 4096)
_LATENCY_S, _LOSS_S, _BANDWIDTH_S = 0.05, 0.1, 0.2
_GENTLE_WINDOW, _FULL_WINDOW = 8, 256
_TIMEOUT_NS = 2 * 10**9


async def examine_links(
    launch: LaunchConfig, settings: Settings, findings: Sequence[Finding]
) -> Report:
    """Find the other ranks, and return the report of `check_links`."""
    async with await meet(launch, settings, "ibsync doctor") as cluster:
        return await check_links(cluster, launch, settings, findings)


async def meet(launch: LaunchConfig, settings: Settings, program: str) -> Cluster:
    """Find the other ranks, which must run the same program."""
    network = settings.network
    request = JoinRequest(
        description={
            "the program": program,
            "--multicast": network.multicast,
            "--encrypt": network.encrypt,
        },
    )
    launch = interfaces.with_addresses(launch, network)
    return await rendezvous(launch, request, settings.join_timeout)


async def check_links(
    cluster: Cluster, launch: LaunchConfig, settings: Settings, findings: Sequence[Finding]
) -> Report:
    """Test all links, and return the report.

    `findings` are this machine's own. Every rank gets all findings, and rank 0 the links.
    """
    network, host = settings.network, cluster.host
    timeout_s = settings.join_timeout + settings.peer_timeout
    with contextlib.ExitStack() as stack:
        channels, no_rdma = await _open_channels(cluster, launch, network, timeout_s)
        for channel in channels:
            stack.callback(channel.close)
        endpoints, links = [], []
        for rail, channel in enumerate(channels):
            log.info("Testing %s", channel.description)
            sealed = SealedChannel(channel, cluster.job.id, rail, network.encrypt)
            end, found = await _RailTest(cluster, sealed, rail, timeout_s).test(settings)
            endpoints.append(end)
            links += found
    unreached = {link.receiver for link in links if not link.unicast_bytes}
    access = await _test_access(cluster, unreached, settings.peer_timeout / 3)
    name = f"{socket.gethostname()}, {host}"
    own = RankReport(name, host, no_rdma, endpoints, findings, access)
    every_link: list[LinkResult] = []

    def conclude(reports: list[Any]) -> object:
        machines = [RankReport.from_json(machine) for machine, _ in reports]
        every_link.extend(LinkResult(*link) for _, links in reports for link in links)
        concluded = diagnose(machines, every_link, network.multicast)
        return [each.name for each in machines], [asdict(each) for each in concluded]

    rows = [list(asdict(link).values()) for link in links]
    names, concluded = await cluster.all_reduce((asdict(own), rows), conclude, timeout_s)
    every_link.sort(key=lambda link: (link.rail, link.sender, link.receiver))
    return Report([Finding(**each) for each in concluded], names, every_link)


async def _test_access(cluster: Cluster, unreached: set[int], timeout_s: float) -> Access:
    """Say how this rank is seen, and call the ranks that its datagrams do not reach."""

    async def is_refused(member: Member) -> bool:
        try:
            (await dial(*cluster.address_of(member), load_key(), timeout_s)).close()
        except (OSError, ConnectionLostError):
            return True
        return False

    others = [each for each in cluster.members if each.rank in unreached]
    refused = await asyncio.gather(*map(is_refused, others))
    own, leader = cluster.member, cluster.members[0]
    dialled = cluster.address_of(leader)
    return Access(
        port=own.port,
        seen_at="" if interfaces.interface_with(own.host) else own.host,
        leader_at="" if dialled == (leader.host, leader.port) else format_address(*dialled),
        no_tcp=[each.rank for each, failed in zip(others, refused, strict=True) if failed],
    )


async def _open_channels(
    cluster: Cluster, launch: LaunchConfig, network: NetworkSettings, timeout_s: float
) -> tuple[list[OpenChannel], str]:
    """Open every possible rail, or UDP if some rank has no RDMA. Also say why this one has none."""
    host, ports, no_rdma = cluster.host, {}, ""
    try:
        ports = {} if network.transport == "udp" else rdma.working_ports(network, host)
    except IBSyncError as error:
        no_rdma = str(error)
    networks = [pairing.ANY_NETWORK if network.adapter else each for each in ports.values()]
    if rails := await cluster.all_reduce(networks, pairing.common_networks, timeout_s):
        chosen = [list(ports)[index] for index in pairing.assign_ports(rails, networks)]
        return [rdma.RdmaChannel(port, network, host) for port in chosen], ""
    only_host = launch.loopback_only or bool(network.interface)
    port = cluster.gateway.port
    udp = UdpChannel(host, launch.port, only_host=only_host, route_known=True, ranks_port=port)
    return [udp], no_rdma


class _RailTest:
    """Tests one rail, on all ranks at once. Sizes are those on the wire, seal included."""

    def __init__(
        self, cluster: Cluster, channel: SealedChannel, rail: int, timeout_s: float
    ) -> None:
        self._cluster, self._channel, self._rail = cluster, channel, rail
        self._all_gather = functools.partial(cluster.all_gather, timeout_s=timeout_s)
        self._barrier = functools.partial(cluster.all_reduce, None, len, timeout_s)

    async def test(self, settings: Settings) -> tuple[Endpoint, list[LinkResult]]:
        """Return this rank's end of the rail, and the links that start at it."""
        cluster, channel = self._cluster, self._channel
        no_multicast = "--multicast is off"
        if settings.network.multicast != "off":
            try:
                channel.join(group_of(cluster.job.id, self._rail))
                no_multicast = ""
            except ChannelError as error:
                no_multicast = str(error)
        inner = channel.inner
        own = channel.address.hex(), inner.datagram_bytes, channel.receive_capacity, no_multicast
        addresses, sizes, capacities, refusals = zip(*await self._all_gather(own), strict=True)
        routes = {}
        for member, address in zip(cluster.members, addresses, strict=True):
            if member.rank != cluster.rank:
                host, port = cluster.address_of(member)
                routes[member.rank] = channel.route(host, at_port(bytes.fromhex(address), port))
        probe = Probe(channel, cluster.job.id ^ self._rail, cluster.rank, routes)
        size = min(sizes)  # As in a job. A larger datagram would break a receiver's queue.
        joined = set() if no_multicast else {rank for rank in routes if not refusals[rank]}
        arrivals = await self._ping(
            probe, size, joined, not no_multicast, settings.peer_timeout / 3
        )
        window = max(_GENTLE_WINDOW, min(_FULL_WINDOW, min(capacities) // 2))
        # In each round every rank sends to one other and receives from one other.
        count = len(cluster.members)
        links = []
        for shift in range(1, count):
            peer = (cluster.rank + shift) % count
            links.append(await self._measure(probe, peer, *arrivals[peer], window))
        kind = inner.fabric if isinstance(inner, rdma.RdmaChannel) else "UDP"
        return Endpoint(channel.name, kind, inner.datagram_bytes, no_multicast), links

    async def _ping(
        self, probe: Probe, size: int, joined: set[int], multicast: bool, timeout_s: float
    ) -> list[tuple[int, bool]]:
        """Return, by rank, the largest of our datagrams that it got, and whether multicast did."""
        ranks, overhead = range(len(self._cluster.members)), self._channel.overhead_bytes

        def arrived(rank: int) -> tuple[int, bool]:
            if not (reach := probe.reached_by.get(rank)):
                return 0, False
            # A path that drops all large datagrams is not one that drops multicast.
            multicast = reach.multicast >= max(1, reach.unicast)
            return reach.unicast and reach.unicast + overhead, multicast

        sizes = [each - overhead for each in sorted({*_SIZES_BYTES, size}) if each <= size]
        with probe.serving(sizes, multicast):
            deadline = time.monotonic() + timeout_s
            while time.monotonic() < deadline and not all(
                arrived(rank) >= (size, rank in joined)
                for rank in ranks
                if rank != self._cluster.rank
            ):
                await asyncio.sleep(0.01)
            await self._barrier()  # What comes while others wait counts too.
            # Nearly all links are whole, so the message stays small with many ranks.
            flaws = [(r, *arrived(r)) for r in ranks if arrived(r) != (size, r in joined)]
            everyone = await self._all_gather(flaws)
        return [
            next(
                ((got, both) for rank, got, both in everyone[peer] if rank == self._cluster.rank),
                (size, peer in joined),
            )
            for peer in ranks
        ]

    async def _measure(
        self, probe: Probe, peer: int, size: int, multicast: bool, window: int
    ) -> LinkResult:
        link = self._rail, self._cluster.rank, peer, size, multicast
        plans = [
            (SMALL_BYTES, 1, _LATENCY_S),
            (size - self._channel.overhead_bytes, _GENTLE_WINDOW, _LOSS_S),
            (size - self._channel.overhead_bytes, window, _BANDWIDTH_S),
        ]
        results = []
        for size_bytes, most_unacked, duration_s in plans:
            if size and peer in probe.reached_by and probe.reached_by[peer].unicast:
                traffic = Traffic(size_bytes, most_unacked, _TIMEOUT_NS, round(duration_s * 1e9))
                results.append(probe.measure(peer, traffic))
            with probe.serving():
                await self._barrier()
        if not results or not all(each.sent for each in results) or not results[-1].arrived:
            return LinkResult(*link)
        latency, gentle, full = results
        return LinkResult(
            *link,
            round_trip_us=round(latency.round_trip_ns / 1e3, 1),
            gbit_per_s=float(f"{8 * full.arrived * size / full.elapsed_ns:.4g}"),
            sent=gentle.sent,
            lost=max(0, gentle.sent - gentle.arrived),
        )
