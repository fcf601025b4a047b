"""Turns a request into native calls, once for each shape, and runs them."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ibsync.collectives.ir import algorithms
from ibsync.collectives.ir.moves import Collective, Kind, Move
from ibsync.collectives.ir.plan import Plan, make_plan
from ibsync.collectives.operands import arithmetic
from ibsync.collectives.transport.connector import Connector
from ibsync.engine import _collective
from ibsync.errors import ClusterError

log = logging.getLogger("ibsync")

_TILE_BYTES = {"shm": 64 << 10, "tcp": 256 << 10, "rc": 256 << 10, "datagrams": 256 << 10}
_MAX_PAIR_TILE_BYTES = 2 << 20
_BURST = 2
_MAX_PREPARED = 4096
_MAX_SIGNATURE_BYTES = 60
_WARNING_INTERVAL_S = 60.0
_SMALLEST = algorithms.Algorithm("all_reduce", "doubling")


class CheckedSchedule(Protocol):
    """What the executor needs of a schedule that has passed the checker."""

    @property
    def collective(self) -> Collective: ...
    @property
    def moves(self) -> Iterable[Move]: ...
    @property
    def digest(self) -> str: ...


class Request(NamedTuple):
    """One collective call, apart from its buffers. Equal requests share their native calls."""

    kind: Kind
    operation: str | None
    type: str
    element_bytes: int
    block_count: int  # Elements in a block.
    root: int
    schedule: CheckedSchedule | None
    aliased: bool  # The output is the input.

    def __str__(self) -> str:
        parts = [f"{self.block_count} {self.type}"]
        parts += [self.operation] if self.operation else []
        parts += [f"root {self.root}"] if self.kind == "broadcast" else []
        parts += [f"#{self.schedule.digest[:8]}"] if self.schedule else []
        return f"{self.kind}({', '.join(parts)})"


@dataclass(frozen=True, slots=True)
class _Prepared:
    """The native calls for one request."""

    call: _collective.Call
    wider: str | None
    padded_count: int  # Of a block, if a schedule's chunks do not divide it; else 0.
    tail: tuple[int, _collective.Call] | None  # Where the rest starts, if an all-reduce's do not.


class Executor:
    """Plans requests, connects to the peers that they need, and runs them. Not thread-safe."""

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._run = connector.native.run
        self._ranks = len(connector.peer_table.addresses)
        self._plans: dict[tuple[object, bool], Plan] = {}
        self._connected: set[object] = {_SMALLEST}
        self._prepared: dict[Request, _Prepared] = {}
        self._warned_at_s = 0.0
        self._current: object = None
        self._token = np.zeros(1, np.uint8)
        connector.connect(self._plan(_SMALLEST, aliased=True).peers)
        self._barrier = self._barrier_call("barrier()")

    def barrier(self, name: str) -> None:
        """Wait for all ranks to reach a barrier of this name."""
        self._current = name
        call = self._barrier if name == "barrier()" else self._barrier_call(name)
        self._run(call, self._token, self._token, self._on_stall)

    def run(self, request: Request, source: NDArray[Any], target: NDArray[Any]) -> None:
        """Run one request on these flat buffers."""
        self._current = request
        if (prepared := self._prepared.get(request)) is None:
            if len(self._prepared) >= _MAX_PREPARED:
                self._prepared.clear()
            prepared = self._prepared[request] = self._prepare(request)
        count = request.block_count
        if not (count and (prepared.wider or prepared.padded_count)):
            self._run_parts(prepared, source, target)
            return
        room, dtype = prepared.padded_count or count, prepared.wider or source.dtype
        staged = np.zeros((source.size // count, room), dtype)
        staged[:, :count] = source.reshape(-1, count)
        result = staged if request.aliased else np.empty((target.size // count, room), dtype)
        self._run_parts(prepared, staged.ravel(), result.ravel())
        target.reshape(-1, count)[...] = result[:, :count]

    def _run_parts(self, prepared: _Prepared, source: NDArray[Any], target: NDArray[Any]) -> None:
        if prepared.tail is None:
            self._run(prepared.call, source, target, self._on_stall)
        else:
            start, call = prepared.tail
            self._run(prepared.call, source[:start], target[:start], self._on_stall)
            self._run(call, source[start:], target[start:], self._on_stall)

    def _prepare(self, request: Request) -> _Prepared:
        peer_table, count, element_bytes = (
            self._connector.peer_table,
            request.block_count,
            request.element_bytes,
        )
        type_name, operation, wider = "", "", None
        if request.operation is not None:
            type_name, operation, wider = arithmetic(request.type, request.operation)
            element_bytes = np.dtype(wider).itemsize if wider else element_bytes
        algorithm = request.schedule or algorithms.choose(
            request.kind, count * element_bytes, peer_table.machines, request.root
        )
        plan = self._plan(algorithm, request.aliased)
        signature = str(request)[:_MAX_SIGNATURE_BYTES]
        if (name := _name_of(algorithm)) not in self._connected:
            # Ranks that disagree on the call would wait for each other's connections for ever.
            self.barrier(signature)
            self._connector.connect(plan.peers)
            self._connected.add(name)

        def call(plan: Plan, chunk_count: int) -> _collective.Call:
            chunk_bytes = chunk_count * element_bytes
            sizes = chunk_bytes, self._tile_bytes(chunk_bytes), _BURST
            return _collective.Call(plan.native, signature, type_name, operation, *sizes)

        chunks = self._collective_of(algorithm).block_chunks
        whole, rest = divmod(count, chunks)
        if not rest:
            return _Prepared(call(plan, whole), wider, 0, None)
        if request.schedule:
            return _Prepared(call(plan, whole + 1), wider, (whole + 1) * chunks, None)
        tail = count - rest, call(self._plan(_SMALLEST, request.aliased), rest)
        return _Prepared(call(plan, whole), wider, 0, tail)

    def _tile_bytes(self, chunk_bytes: int) -> int:
        network = self._connector.peer_table.network
        if (self._ranks, network) != (2, "tcp"):
            return _TILE_BYTES[network]
        # With nobody to pass tiles on to, a few large ones are the fastest.
        return min(max(chunk_bytes // 128 * 64, _TILE_BYTES[network]), _MAX_PAIR_TILE_BYTES)

    def _barrier_call(self, signature: str) -> _collective.Call:
        """A call that no rank finishes before all have begun it."""
        plan = self._plan(_SMALLEST, aliased=True).native
        return _collective.Call(plan, signature, "uint8", "or", 1, 64, 1)

    def _collective_of(self, algorithm: algorithms.Algorithm | CheckedSchedule) -> Collective:
        if isinstance(algorithm, algorithms.Algorithm):
            return algorithm.collective(self._ranks)
        return algorithm.collective

    def _plan(self, algorithm: algorithms.Algorithm | CheckedSchedule, aliased: bool) -> Plan:
        key = _name_of(algorithm), aliased
        if key not in self._plans:
            peer_table, rank = self._connector.peer_table, self._connector.rank
            moves = (
                algorithm.moves(peer_table.machines)
                if isinstance(algorithm, algorithms.Algorithm)
                else algorithm.moves
            )
            collective = self._collective_of(algorithm)
            self._plans[key] = make_plan(moves, collective, rank, peer_table.ring(rank), aliased)
        return self._plans[key]

    def _on_stall(self, stalled_s: float, peers: list[int]) -> None:
        limit_s = self._connector.settings.call_timeout
        self._warned_at_s = self._warned_at_s if stalled_s >= self._warned_at_s else 0.0
        late = limit_s is not None and stalled_s > limit_s
        if not late and stalled_s < self._warned_at_s + _WARNING_INTERVAL_S:
            return
        self._warned_at_s = stalled_s
        names = self._connector.peer_table.names
        awaited = " and ".join(names[peer] for peer in sorted(set(peers))[:3])
        text = (
            f"{names[self._connector.rank]} has waited {stalled_s:.3g} s in {self._current} for "
            f"{awaited}. Some rank is alive but has not made this call"
        )
        if late:
            self._connector.native.abort(text)
            raise ClusterError(f"The group has failed: {text}.")
        log.warning("%s", text)


def _name_of(algorithm: algorithms.Algorithm | CheckedSchedule) -> object:
    return algorithm if isinstance(algorithm, algorithms.Algorithm) else algorithm.digest
