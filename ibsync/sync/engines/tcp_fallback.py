"""Connects a rank by TCP to the peers that its UDP datagrams have never reached."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from ibsync.cluster.cluster import Cluster
from ibsync.cluster.control_pb2 import Envelope, Member, View
from ibsync.cluster.event_loop import within
from ibsync.cluster.tcp.connection import Connection, ConnectionLostError, format_address
from ibsync.cluster.tcp.inner import InnerDialer, InnerListener
from ibsync.cluster.tcp.session import KeyedSocket
from ibsync.engine import _native
from ibsync.sync.engines.rails import Endpoint, Rails

log = logging.getLogger("ibsync")

_PATIENCE_S = 0.5
_GO = b"!"  # From the caller, once it no longer reads messages.


@dataclass
class _Path:
    """The way to one member on one rail."""

    member: Member
    rail: int
    is_udp: bool = False  # Datagrams have passed. If they stop, that is an outage.
    tcp_since: float | None = None
    is_relayed: bool = False
    is_logged: bool = False
    call: "asyncio.Task[None] | None" = None


class TcpFallback:
    """Gives each rail's native channel the streams that it needs. Call `follow` often."""

    def __init__(
        self, rails: Rails, listener: InnerListener, cluster: Cluster, timeout_s: float
    ) -> None:
        self._rails, self._cluster, self._timeout_s = rails, cluster, timeout_s
        self._patience_s = min(_PATIENCE_S, timeout_s / 6)
        self._dialer = InnerDialer(cluster.gateway, listener.key, timeout_s)
        self._paths: dict[tuple[int, int], _Path] = {}  # By rail and slot.
        self._tasks: set[asyncio.Task[None]] = set()
        asyncio.get_running_loop().call_soon(listener.serve, self._on_call)

    @property
    def is_decided(self) -> bool:
        """Whether the log has named every peer that is reached by TCP."""
        return all(p.is_udp or p.is_logged or p.tcp_since is None for p in self._paths.values())

    def on_view(self, view: View) -> None:
        members = {m.slot: m for m in view.members if m.rank != self._cluster.rank}
        for (rail, slot), path in list(self._paths.items()):
            if slot not in members or members[slot].rank != path.member.rank:
                del self._paths[rail, slot]
                self._rails.fallback(rail).close_streams(slot)
                if path.call:
                    path.call.cancel()
        for rail in range(len(self._rails.channels)):
            for slot, member in members.items():
                self._paths.setdefault((rail, slot), _Path(member, rail)).member = member

    def follow(self, statuses: Callable[[], Sequence[_native.Status]]) -> None:
        if all(path.is_udp for path in self._paths.values()):
            return
        for rail, status in enumerate(statuses()):
            streams = self._rails.fallback(rail).streams()
            for link in status.links:
                if not (path := self._paths[rail, link.slot]).is_udp:
                    self._follow(path, link, streams.get(link.slot))

    def close(self) -> None:
        self._paths.clear()
        for task in self._tasks:
            task.cancel()

    def _follow(self, path: _Path, link: _native.Link, sends_by_tcp: bool | None) -> None:
        """`sends_by_tcp` is None if there is no stream."""
        peer = f"rank {path.member.rank} on {path.member.host}"
        if sends_by_tcp:
            assert path.tcp_since is not None
            # A peer that was only slow to start has passed a trial by then.
            due = path.tcp_since + self._patience_s + 2 * link.round_trip_ns / 1e9
            if not path.is_logged and time.monotonic() > due:
                path.is_logged = True
                log.warning(
                    "Datagrams do not reach rank %d at UDP %s, so they go by TCP%s",
                    path.member.rank,
                    format_address(*self._rails.udp_address(path.rail, path.member)),
                    ", through the leader" * path.is_relayed,
                )
        elif sends_by_tcp is False or (link.reached and path.tcp_since is None):
            path.is_udp = True
            if path.is_logged:
                log.info("Datagrams now reach %s by UDP", peer)
        elif not path.call or path.call.done():
            # The later rank calls first, as the earlier one is more likely to take calls.
            wait_s = self._patience_s * (1 if self._cluster.rank > path.member.rank else 3)
            if path.tcp_since is not None or link.silent_ns > wait_s * 1e9:
                path.call = self._spawn(self._call(path))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _call(self, path: _Path) -> None:
        """If no call succeeds, the peer's silence ends it."""
        member, own = path.member, self._cluster.member
        try:
            name = Endpoint.decode(member.endpoint).listener
            with contextlib.closing(await self._dialer.dial(member.rank, name)) as connection:
                is_relayed = member.rank in self._dialer.relayed
                hello = [path.rail, own.slot, own.rank, is_relayed]
                connection.send(Envelope(payload=json.dumps(hello).encode()))
                await within(connection.receive(), self._timeout_s)
                stream = connection.detach()
            with stream.socket:
                stream.socket.send(_GO)
                self._add(path, stream, is_relayed)
        except (OSError, ConnectionLostError, asyncio.TimeoutError):
            await asyncio.sleep(self._patience_s)

    def _on_call(self, connection: Connection, first: Envelope) -> None:
        with contextlib.suppress(ValueError, TypeError, KeyError):
            rail, slot, rank, is_relayed = json.loads(first.payload)
            if (path := self._paths[rail, slot]).member.rank == rank:
                self._spawn(self._accept(path, connection, is_relayed))
                return
        connection.close()

    async def _accept(self, path: _Path, connection: Connection, is_relayed: bool) -> None:
        connection.send(Envelope(heartbeat=True))
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            stream = connection.detach()
            with stream.socket:
                reading = asyncio.get_running_loop().sock_recv(stream.socket, 1)
                if await within(reading, self._timeout_s) == _GO:
                    self._add(path, stream, is_relayed)

    def _add(self, path: _Path, stream: KeyedSocket, is_relayed: bool) -> None:
        if self._paths.get((path.rail, path.member.slot)) is not path:
            return
        fallback, slot = self._rails.fallback(path.rail), path.member.slot
        if not fallback.streams().get(slot):
            leader = self._cluster.members[0].rank
            path.is_udp, path.tcp_since = False, time.monotonic()
            path.is_relayed = is_relayed and leader not in (self._cluster.rank, path.member.rank)
        size = self._rails.plan.datagram_bytes + self._rails.channels[path.rail].overhead_bytes
        fallback.add_stream(slot, stream.socket.detach(), *stream.session.keys("trials"), size)
