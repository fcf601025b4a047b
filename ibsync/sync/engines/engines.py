"""A rank's native engines, one on each rail, each of which serves a part of the flat buffer."""

import time
from collections import defaultdict
from dataclasses import dataclass

from ibsync.cluster.cluster import Cluster
from ibsync.cluster.control_pb2 import View
from ibsync.config.settings import Wire
from ibsync.engine import _native
from ibsync.errors import ChannelError
from ibsync.machine import running_on
from ibsync.monitor.sample import RailSample, Sample, SolverTotals
from ibsync.sync.engines.detours import DetourLog
from ibsync.sync.engines.rails import Endpoint, Rails


@dataclass(frozen=True)
class PeerLink:
    """How a peer is reached, on the worst of the rails."""

    heard: bool
    reached: bool
    multicast: bool
    silent_s: float
    round_trip_s: float


def make_epoch(
    view: View, chunks: tuple[int, int], capacity: int, first_sequence: int = 0
) -> _native.Epoch:
    """The ownership table: the members share the chunks evenly, in the order of their ranks."""
    first, count, size = chunks[0], chunks[1] - chunks[0], len(view.members)
    edges = [first + count * index // size for index in range(size + 1)]
    rows = [(m.slot, m.incarnation, edges[i], edges[i + 1]) for i, m in enumerate(view.members)]
    return _native.Epoch(view.epoch, rows, capacity, first_sequence)


class Engines:
    """Runs the engines from its making until `close`. With no channels there are none."""

    def __init__(
        self,
        rails: Rails,
        buffer: _native.Buffer,
        cluster: Cluster,
        *,
        seeded: bool,
        wire: Wire,
        peer_timeout_s: float,
    ) -> None:
        self._channels, self._slot = rails.channels, cluster.member.slot
        self._route = rails.route
        self._ranks: dict[int, int] = {}  # By slot.
        self._chunks = [buffer.rail_chunks(rail) for rail in range(len(rails.channels))]
        self._engines: list[_native.Engine] = []
        self._members: dict[int, int] = {}  # Their ranks, by slot.
        self._detour_log: DetourLog | None = None
        if len(rails.channels) > 1:
            detours = _native.Detours(buffer, cluster.job.slots, round(peer_timeout_s * 1e9))
            self._detour_log = DetourLog(detours, [each.name for each in rails.channels])
        for rail, channel in enumerate(rails.channels):
            identity = _native.Identity(
                job=cluster.job.id ^ rail,
                slot=self._slot,
                incarnation=cluster.member.incarnation,
                slots=cluster.job.slots,
                datagram_bytes=rails.plan.datagram_bytes,
                seeded=seeded,
                multicast=not rails.no_multicast,
                wire=getattr(_native.Wire, wire.upper()),
            )
            native = channel.native(self._slot)
            if self._detour_log:
                native = _native.DetourChannel(native, detours, rail, identity)
            with running_on(channel.near_cores):
                self._engines.append(_native.Engine(buffer, rail, identity, native))

    def begin_epoch(self, view: View) -> None:
        if not self._engines:
            return
        self._members = {member.slot: member.rank for member in view.members}
        self._ranks |= self._members
        endpoints = [Endpoint.decode(member.endpoint) for member in view.members]
        capacity = min(each.receive_capacity for each in endpoints)
        for rail, engine in enumerate(self._engines):
            routes = {
                member.slot: self._route(rail, member, endpoint)
                for member, endpoint in zip(view.members, endpoints, strict=True)
                if member.slot != self._slot
            }
            engine.begin_epoch(make_epoch(view, self._chunks[rail], capacity), routes)

    def log_detours(self) -> None:
        """Say which rails have died or come back since the last call."""
        if self._detour_log:
            self._detour_log.note(self._members)

    def retire(self) -> None:
        for engine in self._engines:
            engine.retire()

    def mark_positions(self) -> None:
        for engine in self._engines:
            engine.mark_positions()

    def statuses(self) -> list[_native.Status]:
        found = []
        for engine, channel in zip(self._engines, self._channels, strict=False):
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
        """Read the counters. Safe on any thread, until `close`."""
        statuses = self.statuses()
        rails = [
            RailSample(channel.name, status.chunks, status.counters, channel.counters())
            for channel, status in zip(self._channels, statuses, strict=True)
        ]
        links = self.links(statuses)
        silent_s = {rank: link.silent_s for rank, link in links.items()}
        round_trip_s = {rank: link.round_trip_s for rank, link in links.items()}
        return Sample(time.monotonic(), rails, totals, silent_s, round_trip_s)

    def close(self) -> None:
        self._detour_log = None  # It holds the buffer.
        while self._engines:
            self._engines.pop().stop()
