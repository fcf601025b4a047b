"""Where a solver's weights lie in its GPU's flat copy, which has no room for the frozen ones."""

import bisect
from collections.abc import Collection, Iterator, Sequence

from torch import Tensor


class Packing:
    """Maps places in the flat buffer to those in the copy.

    `spans` are the tensors' places in the buffer, in order, and `frozen` has numbers of those.
    """

    def __init__(self, spans: Sequence[slice], frozen: Collection[int]) -> None:
        self.spans, self.frozen, self.end = spans, frozenset(frozen), spans[-1].stop
        self._starts: list[int] = []  # In the buffer, of the runs that the copy has.
        self._edges = [0]  # Of those runs in the copy.
        starts = [0, *(each.start for each in spans[1:]), self.end]
        for number in range(len(spans)):
            if number in self.frozen:
                continue
            if not number or number - 1 in self.frozen:
                self._starts.append(starts[number])
                self._edges.append(self._edges[-1])
            self._edges[-1] += starts[number + 1] - starts[number]
        self.floats = self._edges[-1]

    def pack(self, start: int, stop: int) -> slice:
        """What the copy has of this span of the buffer."""
        return slice(self._count_before(start), self._count_before(stop))

    def unpack(self, piece: slice) -> Iterator[tuple[slice, int]]:
        """Yield the runs within a piece of the copy, and their places in the buffer."""
        run = bisect.bisect(self._edges, piece.start) - 1
        while run < len(self._starts) and (edge := self._edges[run]) < piece.stop:
            start, stop = max(edge, piece.start), min(self._edges[run + 1], piece.stop)
            yield slice(start - piece.start, stop - piece.start), self._starts[run] + start - edge
            run += 1

    def widen(self, values: Tensor, narrower: "Packing") -> Tensor:
        """Return a copy in this packing of what is in that one, with zeros for the rest."""
        widened = values.new_zeros(self.floats)
        for part, start in narrower.unpack(slice(0, narrower.floats)):
            widened[self.pack(start, start + part.stop - part.start)] = values[part]
        return widened

    def _count_before(self, place: int) -> int:
        if (run := bisect.bisect(self._starts, place) - 1) < 0:
            return 0
        return min(self._edges[run] + place - self._starts[run], self._edges[run + 1])
