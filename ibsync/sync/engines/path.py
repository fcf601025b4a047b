"""The data path of async mode: the flat buffer, and the engines that keep it in step."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from ibsync.cluster.cluster import Cluster
from ibsync.cluster.control_pb2 import View
from ibsync.cluster.rendezvous.server import JoinTerms
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.errors import ChannelError, ClusterError
from ibsync.monitor.sample import Sample, SolverTotals
from ibsync.sync.engines.engines import Engines
from ibsync.sync.engines.frozen import FrozenStore, FrozenTransfer, fill_checksum
from ibsync.sync.engines.precision import PrecisionLog, choose_wire
from ibsync.sync.engines.rails import Endpoint, Rails
from ibsync.sync.engines.readiness import ReadinessCheck
from ibsync.sync.engines.tcp_fallback import TcpFallback
from ibsync.sync.job.data_path import DataPath, Send
from ibsync.sync.merge.context import Weights

log = logging.getLogger("ibsync")

_SOLO_CHUNK_FLOATS = 1024
_PART_FLOATS = 1 << 16


class EnginePath(DataPath):
    """The flat buffer, its rails and their engines.

    Making it checks the network settings. `set_weights` must come before the job starts.
    `on_ready` is called once, when the buffer holds the job's first weights and no rank has
    changed them yet, unless this rank has joined late. Other processes can map a `shared` buffer.
    """

    takeover = " Its chunks are taken over"

    def __init__(
        self,
        launch: LaunchConfig,
        settings: Settings,
        on_ready: Callable[[], None] = lambda: None,
        near_adapter: str | None = None,
        *,
        shared: bool = False,
    ) -> None:
        self._settings, self._on_ready, self._shared = settings, on_ready, shared
        self._rails = Rails(settings.network, launch.loopback_only, near_adapter)
        self._wire = choose_wire(settings, launch.loopback_only)
        self._precision_log = PrecisionLog()
        self._floats = 0
        self._first_weights: Callable[[], Weights] | None = None
        self._buffer: _native.Buffer | None = None
        self._engines: Engines | None = None
        self._fallback: TcpFallback | None = None
        self._is_ready = False
        self._frozen: FrozenStore | None = None
        self.transfer: FrozenTransfer | None = None  # Of frozen tensors, if there may be any.

    @property
    def buffer(self) -> _native.Buffer:
        """The flat buffer, from the job's start until `release`."""
        assert self._buffer
        return self._buffer

    @property
    def engines(self) -> Engines:
        assert self._engines
        return self._engines

    def set_weights(
        self, floats: int, first: Callable[[], Weights], frozen: FrozenStore | None = None
    ) -> None:
        """Give the size of the weights. Only rank 0 of a job that forms calls `first`."""
        self._floats, self._first_weights, self._frozen = floats, first, frozen

    async def open(self, cluster: Cluster) -> str:
        if cluster.is_alone:
            return ""
        return (await self._rails.open(cluster, self._settings.peer_timeout, self._floats)).encode()

    def start(self, cluster: Cluster, send: Send) -> None:
        plan, chunk_floats = self._rails.plan, _SOLO_CHUNK_FLOATS
        if not cluster.is_alone:
            sizes = (Endpoint.decode(each.endpoint).datagram_bytes for each in cluster.members)
            plan.datagram_bytes = plan.datagram_bytes or min(sizes)
            chunk_floats = _native.chunk_floats(
                plan.datagram_bytes, cluster.job.slots, self._floats
            )
        if not chunk_floats:
            raise ChannelError(
                f"Datagrams of {plan.datagram_bytes} bytes are too small for this many ranks. "
                "Raise the MTU."
            )
        sparse = self._frozen is not None and self._frozen.has_any
        self._buffer = _native.Buffer(
            self._floats, chunk_floats, plan.rails, shared=self._shared, sparse=sparse
        )
        if self._frozen:
            self.transfer = FrozenTransfer(self._frozen, cluster.rank, send)
        first, self._first_weights = self._first_weights, None
        if seeded := cluster.rank == 0:
            assert first
            self._buffer.load(first())
        self._engines = Engines(
            self._rails,
            self._buffer,
            cluster,
            seeded=seeded,
            wire=self._wire,
            peer_timeout_s=self._settings.peer_timeout,
        )
        is_late = cluster.path_config is not None
        self._readiness = ReadinessCheck(self._rails, self._engines, self._settings, is_late)
        self._witness = functools.partial(self._rails.witness, cluster, self._settings.peer_timeout)
        if listener := self._rails.listener:
            self._fallback = TcpFallback(
                self._rails, listener, cluster, self._settings.peer_timeout
            )
        for index, channel in enumerate(self._rails.channels):
            log.info("Channel %d: %s", index, channel.description)

    @property
    def join_terms(self) -> JoinTerms | str:
        plan = json.dumps(dataclasses.asdict(self._rails.plan))
        witness = None if self._fallback else self._witness  # TCP reaches any newcomer.
        return JoinTerms(plan.encode(), self._rails.check_endpoint, witness)

    def on_view(self, view: View) -> None:
        self.engines.begin_epoch(view)
        if self._fallback:
            self._fallback.on_view(view)
        if self.transfer:
            self.transfer.on_view(view)
        self.buffer.alone = len(view.members) == 1
        self.buffer.solvers = sum(member.solvers for member in view.members)

    def on_payload(self, sender: int, payload: bytes) -> None:
        if self.transfer:
            self.transfer.on_payload(sender, payload, self.thawed)

    def on_solvers(self, solvers: int) -> None:
        if self.buffer.solvers != solvers:
            self.buffer.solvers = solvers

    def silent_s(self) -> Mapping[int, float] | None:
        if self._fallback:
            self._fallback.follow(self.engines.statuses)
        self.engines.log_detours()
        if not self._is_ready:  # Until then, the check of readiness judges silence.
            return {}
        statuses = self.engines.statuses()
        if self._wire == "auto":
            self._precision_log.note(statuses)
        links = self.engines.links(statuses)
        return {rank: link.silent_s for rank, link in links.items()}

    def is_ready(self, view: View) -> bool:
        is_decided = not self._fallback or self._fallback.is_decided
        if not self._is_ready and self._readiness.holds(view, is_decided):
            if self._frozen:
                self._frozen.read_digests(self.buffer)
            self._on_ready()
            self._is_ready = True
        if not self._is_ready or not self.transfer or self.transfer.fetch(self.thawed):
            return self._is_ready
        if self.transfer.is_leader:
            raise ClusterError("The job lost its frozen weights before they had reached this rank.")
        return False

    def is_zero(self, span: slice) -> bool:
        """Whether the buffer has only zeros there."""
        return not any(part.any() for part in self._read_parts(span))

    @property
    def last_ticket(self) -> int:
        return self.buffer.tickets

    def is_settled(self, ticket: int | None = None) -> bool:
        ticket = self.buffer.flush(self.buffer.tickets if ticket is None else ticket)
        return self.buffer.settled >= ticket

    def is_drained(self) -> bool:
        return all(status.drained for status in self.engines.statuses())

    def mark_positions(self) -> None:
        self.engines.mark_positions()

    def has_delivered_marked(self) -> bool:
        return all(status.has_delivered_marked for status in self.engines.statuses())

    def save(self, spans: Sequence[tuple[int, int]]) -> Callable[[], None]:
        saved = {start: np.empty(end - start, np.float32) for start, end in spans}
        for start, values in saved.items():
            self.buffer.read_part(values, start)

        def restore() -> None:
            for start, values in saved.items():
                self.buffer.assign(values, start)

        return restore

    def checksum(self, start: int, end: int) -> int:
        return fill_checksum(self._read_parts(slice(start, end)))

    def publish_alone(self, start: int, end: int) -> None:
        self.buffer.publish_alone(start, end - start)

    def retire(self) -> None:
        self.engines.retire()

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for part in self._read_parts(slice(0, self._floats)):
            digest.update(part.data if part.view(np.uint32).max() else b"zeros")
        return digest.digest()

    def _read_parts(self, span: slice) -> Iterator[Weights]:
        """Yield the buffer's values in parts, of which each overwrites the last."""
        room = np.empty(_PART_FLOATS, np.float32)
        for start in range(span.start, span.stop, room.size):
            part = room[: span.stop - start]
            self.buffer.read_part(part, start)
            yield part

    def sample(self, totals: SolverTotals) -> Sample:
        return self.engines.sample(totals)

    def close(self) -> None:
        """Stop the engines. Solvers can still merge and read, and wait for nothing."""
        if self._fallback:
            self._fallback.close()
            self._fallback = None
        if self._engines:
            self._engines.close()
        if self._buffer:
            self._buffer.alone = True
        self._rails.close()

    def release(self) -> None:
        """Free the flat buffer, after `close`."""
        self._buffer = self._frozen = self.transfer = None
