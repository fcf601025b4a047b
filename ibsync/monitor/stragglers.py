"""Says in the log which rank or link holds the job back."""

import logging
import time

from ibsync.monitor.events import Event
from ibsync.monitor.state import LOSSY_LINK, SLOW, SLOW_LINK, JobState

log = logging.getLogger("ibsync")

_REPEAT_S = 600.0
_MOST_AT_ONCE = 4
_TEXTS = {
    SLOW: "is slow, at {images_per_s:g} images/s, or is running a test",
    SLOW_LINK: "has a slow link, for which all ranks wait. Run ibsync doctor on the ranks",
    LOSSY_LINK: "loses {packet_loss:.1%} of what it sends. Run ibsync doctor on the ranks",
}


class Stragglers:
    def __init__(self, state: JobState) -> None:
        self._state = state
        self._told_at: dict[tuple[int, str], float] = {}

    def take(self, event: Event) -> None:
        state, now = self._state, time.monotonic()
        # Each rank's monitor logs silence, and a wait that all of them share.
        if event["event"] != "progress" or len(state.marks) == len(state.ranks):
            return
        for rank, mark in sorted(state.marks.items())[:_MOST_AT_ONCE]:
            if mark in _TEXTS and now >= self._told_at.get((rank, mark), -_REPEAT_S) + _REPEAT_S:
                self._told_at[rank, mark] = now
                latest = state.ranks[rank].latest
                log.warning("Rank %d on %s %s", rank, latest["host"], _TEXTS[mark].format(**latest))

    def close(self) -> None:
        pass
