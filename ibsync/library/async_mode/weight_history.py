"""Tells apart, on a sample of the weights, what steps, merges and writes between them changed."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ibsync.sync.merge.context import Weights, WeightSample, sample_stride

_SAMPLED_VALUES = 2048  # Of the model, but no fewer than this of each tensor that has them:
_LEAST_VALUES = 32
_MOST_PENDING = 8
_RECENT_STEPS = 8

_Number = TypeVar("_Number", np.float32, np.uint64)


@dataclass(frozen=True)
class TensorSpan:
    """A merged tensor's place in the flat buffer."""

    name: str
    start: int
    count: int
    epsilon: float  # Of its dtype.
    is_buffer: bool = False

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.count)


class Movement:
    """A sum of differences between samples. A GPU's are waited for only when it is read."""

    def __init__(self) -> None:
        self._pending: list[tuple[WeightSample, WeightSample]] = []
        self._total: Weights | None = None

    def add(self, before: WeightSample, after: WeightSample) -> None:
        if len(self._pending) == _MOST_PENDING:
            self.read()
        self._pending.append((before, after))

    def read(self) -> Weights | None:
        """None if nothing has moved."""
        while self._pending:
            before, after = (each() for each in self._pending.pop())
            if before.tobytes() != after.tobytes():
                with np.errstate(all="ignore"):
                    moved = after - before
                    self._total = moved if self._total is None else self._total + moved
        return self._total


class WeightHistory:
    """The sampled movement since the last merge, by its cause."""

    def __init__(
        self, tensors: Sequence[TensorSpan], sample: Callable[[int], WeightSample]
    ) -> None:
        self.tensors = tensors
        most = max(_LEAST_VALUES, _SAMPLED_VALUES // len(tensors))
        self.take_sample = functools.partial(sample, most)
        self.counts = np.array([-(-t.count // sample_stride(t.count, most)) for t in tensors])
        self._offsets = self.counts.cumsum() - self.counts
        # The parameters come first, and then the buffers.
        self.learnt_values = int(self.counts[[not each.is_buffer for each in tensors]].sum())
        self.written, self.stepped = Movement(), Movement()
        self.recent_steps: deque[Movement] = deque(maxlen=_RECENT_STEPS)
        self.last_merge = Movement()
        self.after_merge = self.after_write = self.latest = self.take_sample()
        self.before_last_step = self.latest  # That has been merged.
        self._after_update: WeightSample | None = None

    def mark_writes(self) -> None:
        """User code has run since the last mark."""
        self._mark(self.written)
        self.after_write = self.latest

    def mark_step(self) -> None:
        """An optimizer has taken a step since the last mark."""
        self._mark(self.stepped)

    def mark_update(self) -> None:
        """An optimizer that `IBSync` was not given has taken a step, which counts as a write."""
        self._after_update = self.take_sample()

    def written_between_steps(self) -> Weights | None:
        """What has been written since the last merge, but not by any optimizer that is known."""
        if self._after_update is None:
            return self.written.read()
        (movement := Movement()).add(self._after_update, self.after_write)
        return movement.read()

    def mark_merge(self, *, after_step: bool) -> None:
        self.last_merge = Movement()
        self._mark(self.last_merge)
        self.after_merge = self.latest
        if after_step:
            self.recent_steps.append(self.stepped)
            self.before_last_step = self.after_write
        self.written, self.stepped, self._after_update = Movement(), Movement(), None

    def sum_each(self, values: NDArray[_Number]) -> NDArray[_Number]:
        """Add up a sample's values for each tensor."""
        return np.add.reduceat(values, self._offsets)

    def norm_each(self, values: Weights | None) -> Weights:
        if values is None:
            return np.zeros(len(self.tensors), np.float32)
        return np.sqrt(self.sum_each(values * values))

    def largest_each(self, values: Weights | None) -> Weights:
        if values is None:
            return np.zeros(len(self.tensors), np.float32)
        return np.maximum.reduceat(np.abs(values), self._offsets)

    def is_at_bound(self, values: Weights) -> NDArray[np.bool_]:
        """Which of a sample's values are the highest or lowest of their tensor, and not alone."""
        found, earlier = np.zeros(len(values), bool), self.before_last_step()
        for extreme in (np.minimum, np.maximum):
            bounds = np.repeat(extreme.reduceat(values, self._offsets), self.counts)
            hits = self.sum_each(np.add(values == bounds, earlier == bounds, dtype=np.float32))
            found |= (values == bounds) & np.repeat(hits > 1, self.counts)
        return found

    def _mark(self, movement: Movement) -> None:
        before, self.latest = self.latest, self.take_sample()
        movement.add(before, self.latest)
