"""The data path and the averaging for a group whose solvers never change."""

import bisect
import functools
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future

import torch

from ibsync.cluster.cluster import Cluster
from ibsync.collectives.group import Group
from ibsync.collectives.overlap import Overlap
from ibsync.sync.allreduce.buckets import split_into_buckets
from ibsync.sync.job.data_path import DataPath, Send


class AllReducePath(DataPath):
    """Gathers the addresses of the solvers' connectors. Each solver forms its own end of the group.

    `open_connectors` is given this rank's host and number, and returns its solvers' addresses.
    A rank that trains in its own process may keep the cluster's thread from answering. It must go
    without `heartbeats` until it has finished, and leave it to the group to notice a silent rank.
    """

    join_terms = "A job in sync mode takes no more ranks once it has started."

    def __init__(
        self, open_connectors: Callable[[str, int], Awaitable[Sequence[bytes]]], *, heartbeats: bool
    ) -> None:
        self.addresses: list[bytes] = []  # Of all solvers, in the order of the group.
        self._open_connectors, self._heartbeats = open_connectors, heartbeats

    async def open(self, cluster: Cluster) -> str:
        addresses = await self._open_connectors(cluster.host, cluster.rank)
        return json.dumps([each.decode() for each in addresses])

    def start(self, cluster: Cluster, send: Send) -> None:
        endpoints = (json.loads(member.endpoint) for member in cluster.members)
        self.addresses = [address.encode() for each in endpoints for address in each]

    def begin_heartbeats(self) -> None:
        self._heartbeats = True

    def silent_s(self) -> Mapping[int, float] | None:
        return None if self._heartbeats else {}


class Buckets:
    """Averages each bucket in place once all its parts are ready, and those before it are."""

    def __init__(self, group: Group, buckets: Sequence[torch.Tensor], parts: Sequence[int]) -> None:
        self._group, self._buckets, self._parts = group, buckets, parts
        self._overlap = Overlap(group)
        for bucket in buckets:
            if bucket.is_cpu:  # This fixes its storage's size, so background calls need no copy.
                bucket.detach().view(torch.uint8).numpy()
        self._missing = list(parts)
        self._started: list[Future[None]] = []

    def part_ready(self, bucket: int) -> None:
        self._missing[bucket] -= 1
        # Nothing is left to overlap with the last one.
        while (index := len(self._started)) < len(self._buckets) - 1 and not self._missing[index]:
            work = functools.partial(self._average, self._buckets[index])
            self._started.append(self._overlap.start(work, [self._buckets[index]]))

    def finish(self) -> None:
        """Take all parts to be ready, and return when every bucket holds the mean."""
        started, self._started, self._missing = self._started, [], list(self._parts)
        self._overlap.drain()
        for each in started:
            each.result()
        for bucket in self._buckets[len(started) :]:
            self._average(bucket)

    def close(self) -> None:
        self._overlap.close()

    def _average(self, bucket: torch.Tensor) -> None:
        self._group.all_reduce(bucket, "mean")


class FlatAverager:
    """Averages one flat tensor of gradients, which become final from its end to its start.

    `blobs` are the (start, end) of those that `ready` will be told of in each step. What lies
    between them goes with its neighbours, so it must not change once a step has begun.
    """

    def __init__(
        self, group: Group, gradients: torch.Tensor, blobs: Sequence[tuple[int, int]]
    ) -> None:
        self._starts = sorted({start for start, end in blobs if end > start})
        edges = [gradients.numel(), *self._starts[:0:-1], 0]
        sizes = [end - start for end, start in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
        spans = split_into_buckets([size * gradients.element_size() for size in sizes])
        self._bucket_of = [index for index, span in enumerate(spans) for _ in span][::-1]
        tensors = [gradients[edges[span.stop] : edges[span.start]] for span in spans]
        self._buckets = Buckets(group, tensors, [len(span) for span in spans])

    def ready(self, start: int, end: int) -> None:
        """The blobs that start in this range are final. Tell of each once in a step."""
        first, last = (bisect.bisect_left(self._starts, edge) for edge in (start, end))
        for blob in range(first, last):
            self._buckets.part_ready(self._bucket_of[blob])

    def finish(self) -> None:
        """Return when the whole tensor holds the mean over all solvers."""
        self._buckets.finish()

    def close(self) -> None:
        self._buckets.close()
