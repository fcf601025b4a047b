"""Averages buckets in two levels, for ranks that each have several GPUs.

A rank's solvers add a bucket on their GPUs. Each then takes one share of the sum through host
memory to the solvers that have its place in the other ranks, and the shares are put together on
the GPUs. So a rank moves one copy of the gradients over PCIe, and a rank that is alone moves none.

A solver waits for a call among the GPUs only after a barrier of the whole group, which fails if any
member has died or given up. From then on the wait has a deadline.
"""

import functools
import logging
import math
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ibsync.collectives.group import Group, all_gather_json, connect_group
from ibsync.collectives.overlap import Overlap
from ibsync.collectives.transport.connector import Connector
from ibsync.sync.allreduce.device_group import DeviceGroup
from ibsync.sync.allreduce.elastic import ElasticGroup
from ibsync.sync.tensors import streams
from ibsync.sync.tensors.staging import CopyStreams, StagedTensor

log = logging.getLogger("ibsync")

_CONNECT_TIMEOUT_S = 120
_CONNECT_POLL_S = 0.02


def find_hosts(elastic: ElasticGroup) -> int:
    """Return the number of ranks, or 0 unless all have equally many solvers, and more than one,
    each on a GPU of its own. NCCL refuses two on one GPU."""
    if not elastic.gpus or None in elastic.gpus:
        return 0
    gpus: dict[int, set[int | None]] = {}
    for (rank, _), gpu in zip(elastic.members, elastic.gpus, strict=True):
        gpus.setdefault(rank, set()).add(gpu)
    each = elastic.size / len(gpus)
    return len(gpus) if each > 1 and all(len(own) == each for own in gpus.values()) else 0


def connect_hosts(
    elastic: ElasticGroup, group: Group, buckets: Sequence[Tensor], results: Sequence[Tensor]
) -> "HostReducer | None":
    """All members call it in one operation. It gives None to all of them, or to none."""
    if not find_hosts(elastic):
        return None
    reducer = HostReducer(elastic, group, buckets, results)
    with ExitStack() as cleanup:
        cleanup.callback(reducer.close)
        if not reducer.connect(elastic.open_connector()):
            return None
        cleanup.pop_all()
    return reducer


class HostReducer:
    """Puts the means of `buckets` over one group into `results`, as `FlatReducer` does."""

    def __init__(
        self,
        elastic: ElasticGroup,
        group: Group,
        buckets: Sequence[Tensor],
        results: Sequence[Tensor],
    ) -> None:
        self._group, self._buckets, self._results = group, buckets, results
        self._device, self._timeout_s = buckets[0].device, elastic.peer_timeout_s
        self._size = group.size // find_hosts(elastic)  # Of a rank.
        self._host, self._place = divmod(group.rank, self._size)
        # Its own, since a call that has been given up may still write to them.
        self._sums = [torch.empty_like(each) for each in buckets]
        self._calls: list[Any] = []
        self._crossings: list[Future[None]] = []
        self._overlap: Overlap | None = None  # None if there is one rank.
        self._cleanup = ExitStack()

    def connect(self, connector: Connector) -> bool:
        """Return whether the GPUs of all ranks could be connected."""
        self._cleanup.callback(connector.close)
        store_path = ""
        if not self._place:
            descriptor, store_path = tempfile.mkstemp(prefix="ibsync-")
            os.close(descriptor)
        rows = all_gather_json(self._group, [connector.address.decode(), store_path])
        store_path = rows[self._host * self._size][1]
        self._cleanup.callback(Path(store_path).unlink, missing_ok=True)
        self._inside = inside = DeviceGroup(self._device, store_path, self._place, self._size)
        self._cleanup.callback(inside.close)
        if problem := self._await_connections():
            if not self._group.rank:
                log.warning("%s failed, so gradients go by the host: %s", inside.name, problem)
            return False
        if self._size < self._group.size:
            self._connect_across(connector, [row[0] for row in rows[self._place :: self._size]])
        if not self._group.rank:
            log.info("Each rank's %d solvers add their gradients by %s", self._size, inside.name)
        return True

    def start(self, count: int) -> None:
        """Begin on those of the first `count` buckets that have not been begun."""
        for index in range(len(self._calls), count):
            call = self._inside.start_sum(self._sums[index].copy_(self._buckets[index]))
            self._calls.append(call)
            if self._overlap:
                work = functools.partial(self._average_share, index, call)
                self._crossings.append(self._overlap.start(work, []))

    def finish(self) -> None:
        """Average the rest. After an error this reducer is closed."""
        try:
            self.start(len(self._buckets))
            self._barrier()
            if self._overlap:
                self._overlap.drain()
                for each in self._crossings:
                    each.result()
                self._barrier()
                self._calls = [self._spread_share(index) for index in range(len(self._sums))]
            for call, total, result in zip(self._calls, self._sums, self._results, strict=True):
                self._inside.wait(call)
                torch.div(total, self._size, out=result)
        except BaseException:
            self.close()
            raise
        self._calls, self._crossings, self._inside.deadline = [], [], math.inf

    def close(self) -> None:
        self._cleanup.close()
        self._calls = []

    def _await_connections(self) -> str:
        """Return why some solver could not connect, or nothing once all have."""
        inside, deadline = self._inside, time.monotonic() + _CONNECT_TIMEOUT_S
        while True:
            is_late = time.monotonic() > deadline and not inside.is_connected
            problem = f"no connection in {_CONNECT_TIMEOUT_S} s" if is_late else ""
            own = [inside.is_connected, repr(inside.error) if inside.error else problem]
            connected, problems = zip(*all_gather_json(self._group, own), strict=True)
            if all(connected) or any(problems):
                return str(max(problems))
            time.sleep(_CONNECT_POLL_S)

    def _connect_across(self, connector: Connector, addresses: Sequence[str]) -> None:
        self._across = connect_group(connector, self._host, [each.encode() for each in addresses])
        self._cleanup.callback(self._across.close)
        self._overlap = Overlap(self._across)
        self._cleanup.callback(self._overlap.close)
        self._cleanup.callback(self._overlap.drain)
        self._cleanup.callback(connector.abort, "one of its solvers has left")  # These two end...
        self._cleanup.callback(self._inside.close)  # ...what `drain` waits for.
        self._streams = CopyStreams(self._device)
        shares = (each.tensor_split(self._size)[self._place] for each in self._sums)
        self._shares = [StagedTensor(each, each, self._streams) for each in shares]

    def _barrier(self) -> None:
        self._group.barrier()
        self._inside.deadline = time.monotonic() + self._timeout_s

    def _average_share(self, index: int, call: Any) -> None:
        streams.select(self._device)
        share = self._shares[index]
        with streams.on_stream(self._device, self._streams.to_host):
            self._inside.wait(call)
            share.download()
        self._across.all_reduce(share.fetch(), "mean")
        share.upload()

    def _spread_share(self, index: int) -> Any:
        """An all-gather of shares that need not be equal: each solver adds zeros to the others'."""
        self._shares[index].join()
        for place, share in enumerate(self._sums[index].tensor_split(self._size)):
            if place != self._place:
                share.zero_()
        return self._inside.start_sum(self._sums[index])
