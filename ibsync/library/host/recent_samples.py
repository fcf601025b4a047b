"""Other hosts' samples that are done, but that this host's weights may not hold yet.

One process may save alone, and cannot merge first, so its `state_dict` leaves those out. Their
steps had reached the owners when this host heard of them. So the positions that confirm a later
step of its own hold them, and the weights do once a step after that confirmation has been merged.
"""

from collections import deque
from collections.abc import Iterable

from ibsync.sync.job.spans import Spans


class RecentSamples:
    """Those of one sampler."""

    def __init__(self, done: Iterable[range] = ()) -> None:
        self._known = Spans(done)
        # Each with the host's count of steps when it came there.
        self._heard: deque[tuple[int, Spans]] = deque()
        self._in_buffer: deque[tuple[int, Spans]] = deque()

    @property
    def spans(self) -> list[range]:
        return [span for _, each in (*self._in_buffer, *self._heard) for span in each]

    def add_own(self, numbers: Iterable[int]) -> None:
        self._known.add(range(each, each + 1) for each in numbers)

    def update(self, done: Spans, steps: int, settled_steps: int) -> None:
        """Between two steps. `settled_steps` is the lowest of all the host's processes."""
        while self._in_buffer and self._in_buffer[0][0] < settled_steps:
            self._in_buffer.popleft()
        while self._heard and self._heard[0][0] < settled_steps:
            self._in_buffer.append((steps, self._heard.popleft()[1]))
        (new := Spans(done)).remove(self._known)
        if new:
            self._known.add(new)
            self._heard.append((steps, new))

    def clear(self) -> None:
        self._heard.clear()
        self._in_buffer.clear()
