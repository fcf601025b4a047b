"""Loads batches on a thread, ahead of their use."""

import itertools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

_Batch = TypeVar("_Batch")
_MAX_DECODERS = 8
_MIN_DEPTH, _MAX_DEPTH = 3, 16
_AHEAD_BYTES = 4 << 20


class Prefetcher(Generic[_Batch]):
    """Loads announced batches ahead. All calls of `load` come from one thread.

    Waking that thread costs more than loading a small batch. So more of those are kept ready, and
    they are loaded several in a row.
    """

    def __init__(self, load: Callable[[int], _Batch], batch_bytes: int) -> None:
        self._load = load
        self._depth = min(max(_AHEAD_BYTES // max(1, batch_bytes), _MIN_DEPTH), _MAX_DEPTH)
        self._loader = ThreadPoolExecutor(1, "ibsync-data")
        cores = len(os.sched_getaffinity(0))
        self.decoders = ThreadPoolExecutor(min(cores, _MAX_DECODERS), "ibsync-decode")
        """For `load` to spread work over that releases the GIL."""
        self._expected: dict[int, Future[_Batch] | None] = {}
        self._is_guessing = True

    def announce(self, batches: Iterable[int]) -> None:
        """Expect these batches, after those already announced."""
        if self._is_guessing:
            self.forget()
            self._is_guessing = False
        for batch in batches:
            self._expected.setdefault(batch, None)
        self._start_next()

    def get(self, batch: int) -> _Batch:
        """Return a batch, announced or not. Those announced before it are taken as skipped."""
        if batch in self._expected:
            for skipped in list(itertools.takewhile(lambda each: each != batch, self._expected)):
                self._drop(skipped)
        elif self._is_guessing:
            self.forget()
        future = self._expected.pop(batch, None) or self._loader.submit(self._load, batch)
        if self._is_guessing:
            self._expected[batch + 1] = None
        self._start_next()
        return future.result()

    def forget(self) -> None:
        for batch in list(self._expected):
            self._drop(batch)

    def close(self) -> None:
        self._loader.shutdown(cancel_futures=True)
        self.decoders.shutdown()

    def _drop(self, batch: int) -> None:
        if future := self._expected.pop(batch):
            future.cancel()

    def _start_next(self) -> None:
        if all(itertools.islice(self._expected.values(), _MIN_DEPTH)):
            return
        for batch, future in list(itertools.islice(self._expected.items(), self._depth)):
            if future is None:
                self._expected[batch] = self._loader.submit(self._load, batch)
