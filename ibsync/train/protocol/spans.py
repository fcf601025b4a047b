"""Sets of iterations, kept as a few ranges however long the run."""

import bisect
from collections.abc import Iterable, Iterator

from ibsync.train.train_pb2 import Span


class Spans:
    """A set of integers, which iterates as sorted, disjoint ranges."""

    def __init__(self, ranges: Iterable[range | Span] = ()) -> None:
        self._edges: list[int] = []  # Start, stop, start, stop...
        self.add(ranges)

    def __iter__(self) -> Iterator[range]:
        return iter([range(*self._edges[i : i + 2]) for i in range(0, len(self._edges), 2)])

    def __len__(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])

    def add(self, ranges: Iterable[range | Span]) -> None:
        for each in ranges:
            self._paint(each.start, each.stop, inside=True)

    def remove(self, ranges: Iterable[range | Span]) -> None:
        for each in ranges:
            self._paint(each.start, each.stop, inside=False)

    def first(self) -> range:
        """Return the lowest range, or an empty one."""
        return range(*self._edges[:2]) if self._edges else range(0)

    def encode(self, max_count: int | None = None) -> list[Span]:
        """Return the ranges as messages: all of them, or the lowest `max_count`."""
        edges = self._edges[: max_count and 2 * max_count]
        return [Span(start=a, stop=b) for a, b in zip(edges[::2], edges[1::2], strict=True)]

    def _paint(self, start: int, stop: int, inside: bool) -> None:
        if start < stop:
            low = bisect.bisect_left(self._edges, start)
            high = bisect.bisect_right(self._edges, stop)
            ends = ((start, low), (stop, high))
            self._edges[low:high] = [edge for edge, index in ends if index % 2 != inside]
