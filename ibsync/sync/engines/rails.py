"""A rank's channels in async mode, one pair for each rail."""

import asyncio
import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Sequence
from typing import Any

from ibsync.channels import adapters, pairing, rdma
from ibsync.channels.channel import OpenChannel, group_of
from ibsync.channels.sealed import SealedChannel, at_port, inner_address
from ibsync.channels.udp import UdpOrTcpChannel
from ibsync.cluster.cluster import Cluster
from ibsync.cluster.control_pb2 import Member
from ibsync.cluster.rendezvous.requests import MALFORMED
from ibsync.cluster.tcp.connection import Connection, is_loopback
from ibsync.cluster.tcp.inner import InnerListener
from ibsync.cluster.tcp.key import load_key
from ibsync.config.settings import NetworkSettings
from ibsync.engine import _native
from ibsync.errors import ChannelError, ClusterError, InputError
from ibsync.machine import usable_cores
from ibsync.sync.engines.path_check import PathCheck
from ibsync.sync.engines.path_mtu import find_datagram_bytes
from ibsync.sync.engines.plan import (
    Capabilities,
    Plan,
    check_joinable,
    choose_plan,
    count_rails_per_port,
)
from ibsync.sync.engines.rail_selection import select_rails

log = logging.getLogger("ibsync")


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """How a rank's channels are reached."""

    addresses: Sequence[bytes] = dataclasses.field(repr=False)  # One for each rail, with its key.
    datagram_bytes: int
    receive_capacity: int
    listener: str = ""  # Takes the TCP streams of peers that UDP does not connect.

    def encode(self) -> str:
        addresses = [each.hex() for each in self.addresses]
        return json.dumps([addresses, self.datagram_bytes, self.receive_capacity, self.listener])

    @classmethod
    def decode(cls, encoded: bytes) -> "Endpoint":
        try:
            addresses, size, capacity, listener = json.loads(encoded)
            return cls(list(map(bytes.fromhex, addresses)), int(size), int(capacity), str(listener))
        except (ValueError, TypeError, OverflowError):
            raise ClusterError(MALFORMED) from None


class Rails:
    """Opens the channels on which the ranks agree. Making it checks the network settings.

    If the ranks agree on RDMA and the settings name no adapter, it takes `near_adapter`.
    """

    def __init__(
        self, settings: NetworkSettings, loopback_only: bool, near_adapter: str | None = None
    ) -> None:
        self.channels: list[SealedChannel] = []
        self.plan = Plan()
        self.listener: InnerListener | None = None  # Over UDP.
        self._settings = dataclasses.replace(settings, adapter=settings.adapter or near_adapter)
        self._only_host = loopback_only or bool(settings.interface)
        self._ports: dict[OpenChannel, adapters.Port] = {}  # Of the RDMA channels.
        self._join_failures: dict[OpenChannel, str] = {}
        named = len(settings.adapter.split(",")) if settings.adapter else 0
        if named > _native.MAX_RAILS:
            raise InputError(f"--adapter names {named} ports; the most is {_native.MAX_RAILS}.")
        transport = settings.transport
        if transport == "auto" and settings.adapter:
            transport = "verbs"  # Whoever names an adapter is not content with UDP.
        self._own = Capabilities(transport, settings.rails or named, *self._find_rdma(transport))

    @property
    def no_multicast(self) -> str:
        """Why this rank does not multicast; empty if it does."""
        if self._settings.multicast == "off":
            return "--multicast is off"
        return next(filter(None, map(self._join_failures.get, self.channels)), "")

    async def open(self, cluster: Cluster, peer_timeout_s: float, floats: int) -> Endpoint:
        """Agree on a plan with the first ranks, or take that of a running job, and follow it."""

        self._address_of = cluster.address_of

        def choose(everyone: list[Any]) -> object:
            ranks = {
                f"rank {member.rank} on {member.host}": Capabilities(**each)
                for member, each in zip(cluster.members, everyone, strict=True)
            }
            one_machine = len(ranks) > 1 and is_loopback(cluster.host)
            return dataclasses.asdict(choose_plan(ranks, one_machine))

        if cluster.path_config is None:
            self.plan = Plan(**await cluster.all_reduce(dataclasses.asdict(self._own), choose))
        else:
            self.plan = Plan(**json.loads(cluster.path_config))
            check_joinable(self.plan, self._own)
        await asyncio.to_thread(self._open_channels, cluster)
        if len(self.plan.networks) > 1 and not self.plan.kept_rails:
            await self._keep_working_rails(cluster, peer_timeout_s)
        if self.plan.rdma and cluster.path_config is None:
            await self._fill_ports(cluster, floats)
        if isinstance(udp := self.channels[0].inner, UdpOrTcpChannel):
            self.listener = InnerListener(load_key())
            self.listener.open()
            if len({each.host for each in cluster.members}) > 1:
                self.plan.datagram_bytes = await find_datagram_bytes(cluster, self.channels[0], udp)
        endpoint = Endpoint(
            [channel.address for channel in self.channels],
            min(channel.datagram_bytes for channel in self.channels),
            min(channel.receive_capacity for channel in self.channels),
            self.listener.name if self.listener else "",
        )
        check = PathCheck(cluster.job, self.plan.datagram_bytes, peer_timeout_s)
        if unreached := await check.find_unreached(cluster, self.channels, endpoint.encode()):
            member, was_heard = unreached
            peer = f"rank {member.rank} on {member.host}"
            raise ChannelError(self.describe_silence(peer, was_heard, peer_timeout_s))
        return endpoint

    def route(self, rail: int, member: Member, endpoint: Endpoint) -> bytes:
        host, port = self._address_of(member)
        return self.channels[rail].route(host, at_port(endpoint.addresses[rail], port))

    def udp_address(self, rail: int, member: Member) -> tuple[str, int]:
        host, port = self._address_of(member)
        address = Endpoint.decode(member.endpoint).addresses[rail]
        return host, int(inner_address(at_port(address, port)))

    def fallback(self, rail: int) -> _native.TcpFallback:
        udp = self.channels[rail].inner
        assert isinstance(udp, UdpOrTcpChannel) and udp.fallback
        return udp.fallback

    async def witness(
        self,
        cluster: Cluster,
        peer_timeout_s: float,
        connection: Connection,
        endpoint: bytes,
        host: str,
    ) -> None:
        """Take part in a newcomer's `PathCheck`, over RDMA."""
        check = PathCheck(cluster.job, self.plan.datagram_bytes, peer_timeout_s)
        spares: list[SealedChannel] = []
        with contextlib.ExitStack() as stack:
            try:
                for rail, channel in zip(self.plan.rail_numbers, self.channels, strict=True):
                    port = dataclasses.replace(self._ports[channel])  # Its GIDs may have moved.
                    spare = rdma.RdmaChannel(port, self._settings, cluster.host, shallow=True)
                    spares.append(self._seal(spare, cluster, rail))
                    stack.callback(spares[-1].close)
            except (ChannelError, OSError) as error:
                log.warning("The path to the rank on %s cannot be tested: %s", host, error)
                spares = []
            newcomer = host, Endpoint.decode(endpoint).addresses
            await check.witness(connection, spares, cluster.member.slot, newcomer)

    def describe_silence(self, peer: str, was_heard: bool, timeout_s: float) -> str:
        """Explain that a peer has not answered. It `was_heard` if its own datagrams have come."""
        if not self.plan.rdma:
            return (
                f"Neither UDP nor TCP has reached {peer} for {timeout_s:g} s, directly or through "
                "the leader. If it runs, open its port, or check --advertise and --interface."
            )
        problem = (
            f"Datagrams sent through {self.channels[0].name} do not reach {peer}, though TCP does "
            f"(no answer for {timeout_s:g} s). "
        )
        if was_heard:
            return problem + "Its own arrive here, so check its firewall and the MTU on the way."
        if any(port.is_efa for port in self._ports.values()):
            return problem + adapters.EFA_RULE
        return (
            problem + "Check the fabric, its MTU, --gid-index and --pkey, or use --transport udp."
        )

    def check_endpoint(self, encoded: bytes, host: str) -> None:
        """Refuse a joiner's endpoint that is of no use. An unreadable one would end every rank."""
        theirs = Endpoint.decode(encoded)
        if len(theirs.addresses) != len(self.channels) or not all(
            len(address) == len(own.address) if self.plan.rdma else _is_port(inner_address(address))
            for address, own in zip(theirs.addresses, self.channels, strict=True)
        ):
            raise ClusterError(MALFORMED)
        if not 0 < theirs.receive_capacity < 2**32:
            raise ClusterError(MALFORMED)
        if self.plan.rdma and theirs.datagram_bytes < self.plan.datagram_bytes:
            raise InputError(
                f"The job sends datagrams of {self.plan.datagram_bytes} bytes, but the link of "
                f"{host} takes only {theirs.datagram_bytes}. Raise its MTU."
            )

    def close(self) -> None:
        self._ports.clear()
        if self.listener:
            self.listener.close()
            self.listener = None
        while self.channels:
            self.channels.pop().close()

    def _find_rdma(self, transport: str) -> tuple[str, list[str]]:
        """Return why RDMA cannot be used, if so, and the networks of the ports that work."""
        if transport == "udp":
            return "It was given --transport udp.", []
        required = transport in ("verbs", "pyverbs")
        try:
            if required:
                rdma.choose_library(self._settings.transport)  # First, as it is the harder to mend.
            networks = rdma.working_ports(self._settings, None).values()
        except ChannelError as error:
            if required:
                raise
            return str(error), []
        return "", [] if self._settings.adapter else list(networks)

    def _open_channels(self, cluster: Cluster) -> None:
        plan, host = self.plan, cluster.host
        if self._own.rails not in (0, plan.rails, plan.rails // plan.rails_per_port):
            log.warning("Using %d rails, as the other ranks do", plan.rails)
        if plan.rdma:
            ports = self._choose_ports(plan, host) * plan.rails_per_port
            for rail, port in zip(plan.rail_numbers, ports, strict=True):
                inner: OpenChannel = rdma.RdmaChannel(port, self._settings, host, among=len(ports))
                self.channels.append(self._seal(inner, cluster, rail))
                self._ports[self.channels[-1]] = port
        else:
            self._warn_of_unused_rdma()
            has_peer = cluster.job.first_ranks > 1 or cluster.path_config is not None
            known = has_peer or bool(self._settings.interface)
            for rail in plan.rail_numbers:
                inner = UdpOrTcpChannel(
                    host,
                    cluster.job.port,
                    only_host=self._only_host,
                    route_known=known,
                    ranks_port=cluster.gateway.port if cluster.has_port and not rail else 0,
                )
                self.channels.append(self._seal(inner, cluster, rail))
        self._join_groups(cluster.job.id)

    def _seal(self, channel: OpenChannel, cluster: Cluster, rail: int) -> SealedChannel:
        return SealedChannel(channel, cluster.job.id, rail, self._settings.encrypt)

    def _choose_ports(self, plan: Plan, host: str) -> list[adapters.Port]:
        if plan.networks and len(self._own.networks) > 1:
            working = rdma.working_ports(self._settings, host)
            chosen = pairing.assign_ports(plan.networks, list(working.values()))
            return [list(working)[chosen[rail]] for rail in plan.first_rails]
        ports = adapters.choose_ports(self._settings, host)
        if len(ports) > 1 and not self._settings.adapter:
            ports = list(rdma.working_ports(self._settings, host))
        return [ports[rail % len(ports)] for rail in range(len(plan.first_rails))]

    async def _keep_working_rails(self, cluster: Cluster, peer_timeout_s: float) -> None:
        ports = [self._ports[channel] for channel in self.channels]
        selection = await select_rails(
            cluster, self.channels, ports, self.plan.rails, peer_timeout_s / 3
        )
        for rail, why in selection.dropped.items():
            log.warning("The RDMA port %s goes unused: %s", self.channels[rail].name, why)
        tried, self.channels = self.channels, [self.channels[rail] for rail in selection.kept]
        for channel in tried:
            if channel not in self.channels:
                channel.close()
        self.plan.kept_rails, self.plan.rails = selection.kept, len(selection.kept)

    async def _fill_ports(self, cluster: Cluster, floats: int) -> None:
        """Give each port as many rails as all ranks find that it needs, and have the cores for."""
        wanted = 1  # More threads gain pyverbs nothing, as it holds the GIL.
        if not self._settings.rails and rdma.choose_library(self._settings.transport) == "verbs":
            rates_gbit = [self._ports[channel].rate_gbit for channel in self.channels]
            cores = usable_cores(_count_neighbours(cluster))
            encrypts = self._settings.encrypt == "on"
            wanted = count_rails_per_port(rates_gbit, cores, floats, encrypts=encrypts)
        self.plan.rails_per_port = await cluster.all_reduce(wanted, min)
        self.plan.rails *= self.plan.rails_per_port
        if self.plan.rails_per_port > 1:
            self.close()  # So that the locked memory is shared out anew.
            await asyncio.to_thread(self._open_channels, cluster)

    def _warn_of_unused_rdma(self) -> None:
        if self._settings.transport == "auto" and (ports := adapters.all_ports()):
            why = self._own.no_rdma or "Pass --transport verbs on every rank to insist on it."
            log.warning("The RDMA device %s goes unused. %s", ports[0].device, why)

    def _join_groups(self, job: int) -> None:
        for rail, channel in zip(self.plan.rail_numbers, self.channels, strict=True):
            try:
                if self._settings.multicast != "off":
                    channel.join(group_of(job, rail))
            except ChannelError as error:
                if self._settings.multicast == "on":
                    raise ChannelError(
                        f"--multicast is on, but {error}. Use --multicast auto."
                    ) from None
                self._join_failures[channel] = str(error)


def _count_neighbours(cluster: Cluster) -> int:
    """The processes with engines on this machine. Each process of a wrapped model has its own."""
    launched = os.environ.get("LOCAL_WORLD_SIZE", "")
    ranks = sum(member.host == cluster.member.host for member in cluster.members)
    return max(ranks, int(launched) if launched.isdecimal() else 1)


def _is_port(address: bytes) -> bool:
    return address.isdigit() and len(address) <= 5
