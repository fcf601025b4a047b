"""Sets of iterations or samples, kept as a few ranges however long the run."""

import bisect
from collections.abc import Iterable, Iterator
from typing import Protocol


class Interval(Protocol):
    """The integers from `start` up to `stop`, as in a `range` or a message."""

    @property
    def start(self) -> int: ...

    @property
    def stop(self) -> int: ...


class Spans:
    """A set of integers, which iterates as sorted, disjoint ranges."""

    def __init__(self, ranges: Iterable[Interval] = ()) -> None:
        self._edges: list[int] = []  # Start, stop, start, stop...
        self.add(ranges)

    def __iter__(self) -> Iterator[range]:
        return iter([range(*self._edges[i : i + 2]) for i in range(0, len(self._edges), 2)])

    def __len__(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])

    def add(self, ranges: Iterable[Interval]) -> None:
        for each in ranges:
            self._paint(each.start, each.stop, inside=True)

    def remove(self, ranges: Iterable[Interval]) -> None:
        for each in ranges:
            self._paint(each.start, each.stop, inside=False)

    def first(self) -> range:
        """Return the lowest range, or an empty one."""
        return range(*self._edges[:2]) if self._edges else range(0)

    def _paint(self, start: int, stop: int, inside: bool) -> None:
        if start < stop:
            low = bisect.bisect_left(self._edges, start)
            high = bisect.bisect_right(self._edges, stop)
            ends = ((start, low), (stop, high))
            self._edges[low:high] = [edge for edge, index in ends if index % 2 != inside]
