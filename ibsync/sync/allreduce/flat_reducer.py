"""Averages buckets with one all-reduce over all solvers for each."""

import functools
from collections.abc import Sequence
from concurrent.futures import Future

from torch import Tensor

from ibsync.collectives.group import Group
from ibsync.collectives.overlap import Overlap
from ibsync.sync.tensors import contexts, streams
from ibsync.sync.tensors.staging import CopyStreams, StagedTensor


class FlatReducer:
    """Puts the means of `buckets` over one group into `results`.

    While one of a GPU's buckets is reduced, the next comes to the host and the last goes back.
    """

    def __init__(self, group: Group, buckets: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        self._group, self._buckets, self._results = group, buckets, results
        self._overlap = Overlap(group)
        self._started: list[Future[None]] = []
        streams_of = functools.cache(CopyStreams)
        self._staged = {
            index: StagedTensor(bucket, results[index], streams_of(bucket.device))
            for index, bucket in enumerate(buckets)
            if not contexts.is_in_host_memory(bucket)
        }

    def start(self, count: int) -> None:
        """Begin on those of the first `count` buckets that have not been begun."""
        for index in range(len(self._started), count):
            if index in self._staged:
                self._staged[index].download()
            work = functools.partial(self._average_in_background, index)
            self._started.append(self._overlap.start(work, []))

    def finish(self) -> None:
        """Average the rest. On a GPU, the results are there for the work that is queued next."""
        started, self._started = self._started, []
        rest = range(len(started), len(self._buckets))
        try:
            for index in filter(self._staged.__contains__, rest):
                self._staged[index].download()
            if started:
                self._overlap.drain()
            for each in started:
                each.result()
            for index in rest:
                self._average(index)
        finally:
            for staged in self._staged.values():
                staged.join()

    def close(self) -> None:
        self._overlap.close()

    def _average_in_background(self, index: int) -> None:
        streams.select(self._buckets[index].device)
        self._average(index)

    def _average(self, index: int) -> None:
        if staged := self._staged.get(index):
            self._group.all_reduce(staged.fetch(), "mean")
            staged.upload()
        else:
            self._group.all_reduce(self._buckets[index], "mean", out=self._results[index])
