"""Sync mode's core: averages gradients in buckets while the backward pass still runs.

Buckets depend only on the model, and are reduced in one order whenever they become ready. So all
solvers make the same calls, and a repeated run gives the same bits.
"""

import bisect
from collections.abc import Callable, Sequence

import torch

from ibsync.collectives.group import Group
from ibsync.sync.allreduce.elastic import ElasticGroup
from ibsync.sync.allreduce.flat_reducer import FlatReducer
from ibsync.sync.allreduce.formation import SolverId
from ibsync.sync.allreduce.host_reducer import HostReducer, connect_hosts, find_hosts

_MIN_BUCKET_BYTES = 512 << 10
_MAX_BUCKET_BYTES = 25 << 20
_USUAL_BUCKETS = 16


def split_into_buckets(sizes_bytes: Sequence[int]) -> list[range]:
    """Group consecutive items, given in the order in which their gradients come."""
    enough_bytes = min(
        max(sum(sizes_bytes) // _USUAL_BUCKETS, _MIN_BUCKET_BYTES), _MAX_BUCKET_BYTES
    )
    buckets, first, held_bytes = [], 0, 0
    for end, size_bytes in enumerate(sizes_bytes, 1):
        held_bytes += size_bytes
        if held_bytes >= enough_bytes or end == len(sizes_bytes):
            buckets.append(range(first, end))
            first, held_bytes = end, 0
    return buckets


class Buckets:
    """Averages each bucket once all its parts are ready, and those before it are.

    The means go into `results`, or else replace the buckets' values.
    """

    def __init__(
        self,
        group: ElasticGroup,
        buckets: Sequence[torch.Tensor],
        parts: Sequence[int],
        results: Sequence[torch.Tensor] = (),
    ) -> None:
        self._elastic, self._buckets, self._parts = group, buckets, parts
        self._results = results or buckets
        self._reducer: FlatReducer | HostReducer | None = None
        self._group: Group | None = None  # The reducer's.
        for bucket in (*buckets, *results):
            if bucket.is_cpu:  # This fixes its storage's size, so background calls need no copy.
                bucket.detach().view(torch.uint8).numpy()
        self._missing, self._ready = list(parts), 0

    def part_ready(self, bucket: int) -> None:
        self._missing[bucket] -= 1
        # Nothing is left to overlap with the last one.
        while self._ready < len(self._buckets) - 1 and not self._missing[self._ready]:
            self._ready += 1
        group = self._elastic.current
        # The members connect a new `HostReducer` together, which only an operation may do.
        if group is not None and (group is self._group or not find_hosts(self._elastic)):
            self._find_reducer(group).start(self._ready)

    def finish(self, refill: Callable[[], None] = lambda: None) -> list[SolverId]:
        """Take all parts to be ready. Return the solvers whose mean the results then hold.

        Before an attempt by other solvers than those who began, `refill` puts the inputs back.
        """
        self._missing, self._ready = list(self._parts), 0
        first = self._elastic.current

        def attempt(group: Group) -> list[SolverId]:
            if group is not first:
                refill()
            self._find_reducer(group).finish()
            return self._elastic.members

        return self._elastic.run(attempt)

    def close(self) -> None:
        reducer, self._reducer, self._group = self._reducer, None, None
        if reducer:
            reducer.close()

    def _find_reducer(self, group: Group) -> FlatReducer | HostReducer:
        if self._reducer is None or group is not self._group:
            self.close()
            tensors = self._buckets, self._results
            by_host = connect_hosts(self._elastic, group, *tensors)
            self._reducer, self._group = by_host or FlatReducer(group, *tensors), group
        return self._reducer


class FlatAverager:
    """Averages one flat tensor of gradients, which become final from its end to its start.

    `blobs` are the (start, end) of those that `ready` will be told of in each step. What lies
    between them goes with its neighbours, so it must not change once a step has begun.
    """

    def __init__(
        self, group: ElasticGroup, gradients: torch.Tensor, blobs: Sequence[tuple[int, int]]
    ) -> None:
        self._starts = sorted({start for start, end in blobs if end > start})
        edges = [gradients.numel(), *self._starts[:0:-1], 0]
        sizes = [end - start for end, start in zip(edges, edges[1:], strict=False)]  # noqa: RUF007
        spans = split_into_buckets([size * gradients.element_size() for size in sizes])
        self._bucket_of = [index for index, span in enumerate(spans) for _ in span][::-1]
        # The gradients stay as they are until all solvers have the means.
        self._gradients, self._means = gradients, torch.empty_like(gradients)
        tensors, means = (
            [whole[edges[span.stop] : edges[span.start]] for span in spans]
            for whole in (gradients, self._means)
        )
        self._buckets = Buckets(group, tensors, [len(span) for span in spans], means)

    def ready(self, start: int, end: int) -> None:
        """The blobs that start in this range are final. Tell of each once in a step."""
        first, last = (bisect.bisect_left(self._starts, edge) for edge in (start, end))
        for blob in range(first, last):
            self._buckets.part_ready(self._bucket_of[blob])

    def finish(self) -> list[SolverId]:
        """Return when the whole tensor holds the mean, with the solvers over which it was taken."""
        solvers = self._buckets.finish()
        self._gradients.copy_(self._means)
        return solvers

    def close(self) -> None:
        self._buckets.close()
