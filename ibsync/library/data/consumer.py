"""Tells how many of a sampler's indices have reached the user's loop.

A `DataLoader` takes indices long before it yields their batch, and tells its sampler nothing. So
the sampler finds the loader's iterator among its callers, and reads that one's count.
"""

import dis
import itertools
import sys
import traceback
import weakref
from typing import Any


class Consumer:
    """A loop that takes the indices itself, and so has used each one that it has taken."""

    batch = 1
    drops_last = False
    is_loader = False

    def note_taken(self, taken: int) -> None:
        """It is about to have so many indices."""

    def used(self, taken: int) -> int:
        return taken

    @property
    def is_gone(self) -> bool:
        """Whether it is known to take no more."""
        return False

    @property
    def is_in_loop(self) -> bool:
        """Whether a loop is known to be running over it still."""
        return False


class _LoaderConsumer(Consumer):
    """One pass of a `DataLoader`."""

    is_loader = True

    def __init__(self, iterator: Any, batcher: Any) -> None:
        self.batch = batcher.batch_size if batcher is not None else 1
        self.drops_last = batcher is not None and batcher.drop_last
        # The iterator must be free to end its workers, and its attributes outlive it here.
        self._iterator, self._attributes = weakref.ref(iterator), vars(iterator)
        self._is_reused = iterator._persistent_workers
        self._last_count: int | None = None
        # With persistent workers, a new pass replaces this object and then counts from 0.
        self._indices = weakref.ref(iterator._sampler_iter, self._note_end)

    def used(self, taken: int) -> int:
        count = self._attributes["_num_yielded"] if self._last_count is None else self._last_count
        return min(taken, int(count) * self.batch)

    @property
    def is_gone(self) -> bool:
        return self._iterator() is None or self._last_count is not None

    @property
    def is_in_loop(self) -> bool:
        return not (self.is_gone or self._is_reused)

    def _note_end(self, _: object) -> None:
        self._last_count = self._attributes.get("_num_yielded", 0)


class _PrefetchingConsumer(Consumer):
    """One pass of a `DataLoader` with workers, whose batch sampler makes batches of any size."""

    def __init__(self, iterator: Any) -> None:
        self._loader = _LoaderConsumer(iterator, None)  # It counts batches.
        self._attributes = vars(iterator)
        self._taken = [0]  # For the first 0, 1, 2 and so on of the batches.

    def note_taken(self, taken: int) -> None:
        batches = self._attributes["_send_idx"] + 1
        self._taken += self._taken[-1:] * (batches + 1 - len(self._taken))
        self._taken[batches] = taken

    def used(self, taken: int) -> int:
        batches = self._loader.used(len(self._taken) - 1)
        # What it took after its last batch, it has dropped.
        is_through = not self._loader.is_gone and batches == self._attributes["_send_idx"]
        if is_through:
            self._taken[batches] = taken
        return self._taken[batches]


def find_consumer() -> Consumer:
    """Return what is taking the first index of a pass. Call it from the sampler's generator."""
    if (data := sys.modules.get("torch.utils.data")) is None:
        return Consumer()
    batcher = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name not in ("__iter__", "_next_index"):
            continue
        caller = frame.f_locals.get("self")
        if batcher is None and isinstance(caller, data.BatchSampler) and _is_sized(caller):
            batcher = caller
        elif isinstance(caller, data.dataloader._BaseDataLoaderIter):
            # A batch sampler of another kind may sort or pool, so its batches tell no count.
            is_direct = getattr(caller._sampler_iter, "gi_frame", None) is sys._getframe(1)
            if batcher is not None or is_direct:
                return _LoaderConsumer(caller, batcher)
            return _PrefetchingConsumer(caller) if caller._num_workers else Consumer()
    return Consumer()


def _is_sized(batcher: Any) -> bool:
    """A subclass of `BatchSampler` may set none of its attributes."""
    return hasattr(batcher, "batch_size") and hasattr(batcher, "drop_last")


def is_peeking() -> bool:
    """Whether a caller is at a `next(iter(...))`, which would raise at an empty pass."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if {"next", "iter"} <= {*frame.f_code.co_names}:
            line = [range(a, b) for a, b, at in frame.f_code.co_lines() if at == frame.f_lineno]
            names = [
                each.argval
                for each in dis.get_instructions(frame.f_code)
                if each.opcode in dis.hasname and any(each.offset in span for span in line)
            ]
            if ("next", "iter") in itertools.pairwise(names):
                return True
    return False
