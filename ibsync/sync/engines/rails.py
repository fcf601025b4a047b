"""A rank's data path: its channels, and an engine on each that serves a part of the buffer."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ibsync.channels import adapters, pairing, rdma
from ibsync.channels.channel import OpenChannel, group_of
from ibsync.channels.udp import UdpChannel
from ibsync.cluster.control_pb2 import Capabilities, Endpoint, Member, Plan, View
from ibsync.cluster.rendezvous.server import Entry
from ibsync.cluster.rendezvous.star import Star
from ibsync.config.settings import NetworkSettings
from ibsync.engine import _native
from ibsync.errors import ChannelError, InputError
from ibsync.monitor.sample import RailSample, Sample, SolverTotals
from ibsync.sync.engines.rail_selection import select_rails
from ibsync.sync.merge.context import Weights

log = logging.getLogger("ibsync")


@dataclass(frozen=True)
class PeerLink:
    """How a peer is reached, on the worst of the rails."""

    heard: bool
    reached: bool
    multicast: bool
    silent_s: float
    round_trip_s: float


def make_epoch(view: View, chunks: tuple[int, int], first_sequence: int = 0) -> _native.Epoch:
    """The ownership table: the members share the chunks evenly, in the order of their ranks."""
    first, count, size = chunks[0], chunks[1] - chunks[0], len(view.members)
    edges = [first + count * index // size for index in range(size + 1)]
    rows = [(m.slot, m.incarnation, edges[i], edges[i + 1]) for i, m in enumerate(view.members)]
    capacity = min(member.endpoint.receive_capacity for member in view.members)
    return _native.Epoch(view.epoch, rows, capacity, first_sequence)


def _rails_of(plan: Plan) -> Sequence[int]:
    """The numbers of the rails to open: all that are possible, until some have been kept."""
    return plan.kept_rails or range(len(plan.networks) or plan.rails)


class Rails:
    """Implements the rendezvous's `Fabric`, and then runs the engines."""

    def __init__(self, settings: NetworkSettings, loopback_only: bool) -> None:
        self.channels: list[OpenChannel] = []
        self.over_rdma = self.over_efa = False
        self._settings = settings
        self._loopback_only = loopback_only
        self._engines: list[_native.Engine] = []
        self._rates_gbit: list[float] = []  # Of each channel's RDMA port.
        self._join_failures: dict[OpenChannel, str] = {}
        self._slot = 0
        self._ranks: dict[int, int] = {}  # By slot.
        self._chunks: list[tuple[int, int]] = []
        named = len(settings.adapter.split(",")) if settings.adapter else 0
        if named > _native.MAX_RAILS:
            raise InputError(f"--adapter names {named} ports; the most is {_native.MAX_RAILS}.")
        transport = settings.transport
        if transport == "auto" and settings.adapter:
            transport = "verbs"  # Whoever names an adapter is not content with UDP.
        self.ability = Capabilities(transport=transport, rails=settings.rails or named)
        self.ability.no_rdma = self._why_no_rdma(required=transport in ("verbs", "pyverbs"))

    @property
    def no_multicast(self) -> str:
        """Why this rank does not multicast; empty if it does."""
        if self._settings.multicast == "off":
            return "--multicast is off"
        return next(filter(None, map(self._join_failures.get, self.channels)), "")

    def _why_no_rdma(self, required: bool) -> str:
        if self._settings.transport == "udp":
            return "It was given --transport udp."
        try:
            if required:
                rdma.choose_library(self._settings.transport)  # First, as it is the harder to mend.
            networks = rdma.working_ports(self._settings, None).values()
            if not self._settings.adapter:
                self.ability.networks.extend(networks)
        except ChannelError as error:
            if required:
                raise
            return str(error)
        return ""

    def choose(self, plan: Plan, abilities: Mapping[str, Capabilities], one_machine: bool) -> None:
        insisting = [name for name, each in abilities.items() if "verbs" in each.transport]
        lacking = [(name, each.no_rdma) for name, each in abilities.items() if each.no_rdma]
        if insisting and lacking:
            raise InputError(
                f"RDMA was asked for by {insisting[0]}, but {lacking[0][0]} cannot use it. "
                f"{lacking[0][1]}"
            )
        plan.rdma = bool(insisting) or not (lacking or one_machine)
        wish = min((each.rails for each in abilities.values() if each.rails), default=0)
        plan.rails = wish or 1
        if plan.rdma and len(abilities) > 1:
            networks = pairing.common_networks([each.networks for each in abilities.values()])
            if networks:
                count = max(len(networks), wish)
                plan.networks.extend(networks[rail % len(networks)] for rail in range(count))
                plan.rails = wish or min(count, _native.MAX_RAILS)  # The most that may be kept.
        if lacking and len(lacking) < len(abilities):
            log.warning("Using UDP, since %s cannot use RDMA. %s", *lacking[0])

    def check(self, plan: Plan, ability: Capabilities) -> None:
        if plan.rdma and ability.no_rdma:
            raise InputError(f"The job runs over RDMA, and the new rank cannot. {ability.no_rdma}")
        if not plan.rdma and "verbs" in ability.transport:
            raise InputError("The job runs over UDP. Join it with --transport udp.")

    def open(self, plan: Plan, member: Member) -> Endpoint:
        self.close()  # A first attempt to join may have been cut short.
        self._slot, self.over_rdma = member.slot, plan.rdma
        if self.ability.rails not in (0, plan.rails):
            log.warning("Using %d rails, as the other ranks do", plan.rails)
        if plan.rdma:
            ports = self._choose_ports(plan, member.host)
            self.over_efa = ports[0].is_efa
            self._rates_gbit = [port.rate_gbit for port in ports]
            for port in ports:
                self.channels.append(rdma.RdmaChannel(port, self._settings, member.host))
        else:
            self._warn_of_unused_rdma()
            known = bool(plan.founders > 1 or member.rank or self._settings.interface)
            for _ in range(plan.rails):
                self.channels.append(
                    UdpChannel(
                        member.host, plan.port, loopback_only=self._loopback_only, route_known=known
                    )
                )
        self._join_groups(plan)
        return Endpoint(
            addresses=[channel.address for channel in self.channels],
            datagram_bytes=min(channel.datagram_bytes for channel in self.channels),
            receive_capacity=min(channel.receive_capacity for channel in self.channels),
        )

    def _choose_ports(self, plan: Plan, host: str) -> list[adapters.Port]:
        if plan.networks and len(self.ability.networks) > 1:
            working = rdma.working_ports(self._settings, host)
            chosen = pairing.assign_ports(plan.networks, list(working.values()))
            return [list(working)[chosen[rail]] for rail in _rails_of(plan)]
        ports = adapters.choose_ports(self._settings, host)
        if len(ports) > 1 and not self._settings.adapter:
            ports = list(rdma.working_ports(self._settings, host))
        return [ports[rail % len(ports)] for rail in range(len(_rails_of(plan)))]

    async def try_out(self, entry: Entry, peer_timeout_s: float, join_timeout_s: float) -> None:
        """Of several possible rails keep those that reach every rank, here and in the entry."""
        plan = entry.plan
        if len(plan.networks) < 2 or plan.kept_rails:
            return
        star = Star(entry, join_timeout_s + peer_timeout_s)
        try:
            verdict = await select_rails(
                entry, star, self.channels, self._rates_gbit, plan.rails, peer_timeout_s / 3
            )
        except BaseException:
            star.close()
            raise
        for rail, why in verdict.dropped.items():
            log.warning("The RDMA port %s goes unused: %s", self.channels[rail].name, why)
        tried, self.channels = self.channels, [self.channels[rail] for rail in verdict.kept]
        for channel in tried:
            if channel not in self.channels:
                channel.close()
        plan.kept_rails.extend(verdict.kept)
        plan.rails, plan.datagram_bytes = len(verdict.kept), verdict.datagram_bytes
        for member in entry.view.members:
            addresses = member.endpoint.addresses
            addresses[:] = [addresses[rail] for rail in verdict.kept]

    def _warn_of_unused_rdma(self) -> None:
        if self._settings.transport == "auto" and (ports := adapters.all_ports()):
            why = self.ability.no_rdma or "Pass --transport verbs on every rank to insist on it."
            log.warning("The RDMA device %s goes unused. %s", ports[0].device, why)

    def _join_groups(self, plan: Plan) -> None:
        for rail, channel in zip(_rails_of(plan), self.channels, strict=True):
            try:
                if self._settings.multicast != "off":
                    channel.join(group_of(plan.job, rail))
            except ChannelError as error:
                if self._settings.multicast == "on":
                    raise ChannelError(
                        f"--multicast is on, but {error}. Use --multicast auto."
                    ) from None
                self._join_failures[channel] = str(error)

    def start(
        self, plan: Plan, member: Member, floats: int, first: Weights | None
    ) -> _native.Buffer:
        """Make the flat buffer and start the engines. Rank 0 gives the `first` weights."""
        chunk_floats = _native.chunk_floats(plan.datagram_bytes, plan.slots, floats)
        if not chunk_floats:
            raise ChannelError(
                f"Datagrams of {plan.datagram_bytes} bytes are too small for this many ranks. "
                "Raise the MTU."
            )
        buffer = _native.Buffer(floats, chunk_floats, plan.rails)
        if first is not None:
            buffer.load(first)
        for rail, channel in enumerate(self.channels):
            identity = _native.Identity(
                job=plan.job ^ rail,
                slot=member.slot,
                incarnation=member.incarnation,
                slots=plan.slots,
                datagram_bytes=plan.datagram_bytes,
                seeded=first is not None,
                multicast=not self.no_multicast,
                bf16=self._settings.wire == "bf16",
            )
            self._engines.append(
                _native.Engine(buffer, rail, identity, channel.native(member.slot))
            )
            self._chunks.append(buffer.rail_chunks(rail))
        return buffer

    def begin_epoch(self, view: View) -> None:
        self._ranks |= {member.slot: member.rank for member in view.members}
        for rail, engine in enumerate(self._engines):
            routes = {
                member.slot: self.channels[rail].route(member.host, member.endpoint.addresses[rail])
                for member in view.members
                if member.slot != self._slot
            }
            engine.begin_epoch(make_epoch(view, self._chunks[rail]), routes)

    def retire(self) -> None:
        for engine in self._engines:
            engine.retire()

    def statuses(self) -> list[_native.Status]:
        found = []
        for engine, channel in zip(self._engines, self.channels, strict=False):
            try:
                found.append(engine.status())
            except RuntimeError as error:
                raise ChannelError(f"The channel on {channel.name} failed: {error}.") from None
        return found

    def links(self, statuses: list[_native.Status]) -> dict[int, PeerLink]:
        """By rank."""
        by_slot = defaultdict(list)
        for status in statuses:
            for link in status.links:
                by_slot[link.slot].append(link)
        return {
            self._ranks[slot]: PeerLink(
                heard=all(link.heard for link in links),
                reached=all(link.reached for link in links),
                multicast=all(link.multicast for link in links),
                silent_s=max(link.silent_ns for link in links) / 1e9,
                round_trip_s=max(link.round_trip_ns for link in links) / 1e9,
            )
            for slot, links in by_slot.items()
        }

    def sample(self, totals: SolverTotals) -> Sample:
        """Safe on any thread, until `close`."""
        statuses = self.statuses()
        rails = [
            RailSample(channel.name, status.chunks, status.counters, channel.counters())
            for channel, status in zip(self.channels, statuses, strict=True)
        ]
        links = self.links(statuses)
        silent_s = {rank: link.silent_s for rank, link in links.items()}
        round_trip_s = {rank: link.round_trip_s for rank, link in links.items()}
        return Sample(time.monotonic(), rails, totals, silent_s, round_trip_s)

    def close(self) -> None:
        while self._engines:
            self._engines.pop().stop()
        while self.channels:
            self.channels.pop().close()
