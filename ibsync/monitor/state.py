"""Where a job stands now, as its events tell it, and which rank or link holds it back."""

import logging
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping

from ibsync.monitor.events import Event, named_outputs
from ibsync.monitor.monitor import INTERVAL_S, WAITING_SHARE

SLOW, SLOW_LINK, LOSSY_LINK, SILENT = "slow", "slow link", "lossy link", "silent"

_SAMPLES = 3  # One bad interval marks nobody.
_PACE_SAMPLES = 30
_SLOW_SHARE = 0.6  # Of the usual speed of a solver.
_NOTABLE_LOSS = 0.02
_SILENCE_S = 3 * INTERVAL_S

log = logging.getLogger("ibsync")

_REPEAT_S = 600.0
_MOST_AT_ONCE = 4
_TEXTS = {
    SLOW: "is slow, at {images_per_s:g} images/s, or is running a test",
    SLOW_LINK: "has a slow link, for which all ranks wait. Run ibsync doctor on the ranks",
    LOSSY_LINK: "loses {packet_loss:.1%} of what it sends. Run ibsync doctor on the ranks",
}


class RankState:
    """One rank's latest `rank` events."""

    def __init__(self) -> None:
        self.recent: deque[Event] = deque(maxlen=_SAMPLES)
        self.heard_at = 0.0

    @property
    def latest(self) -> Event:
        return self.recent[-1]

    def usual(self, field: str) -> float:
        return float(statistics.median(event[field] for event in self.recent))

    @property
    def solver_speed(self) -> float:
        """The images a second of one solver, while it is not waiting for the others."""
        busy = max(1 - self.usual("waiting"), 0.01) * max(1, self.usual("solvers"))
        return self.usual("images_per_s") / busy


class JobState:
    """The job's progress, results and stragglers. Hold `lock` to read it on another thread."""

    def __init__(self, name: str, max_iter: int) -> None:
        self.lock = threading.Lock()
        self.name, self.max_iter = name, max_iter
        self.iteration = 0
        self.loss: float | None = None
        self.rate: float | None = None
        self.tests: dict[int, Mapping[str, float]] = {}  # The last outputs of each test net.
        self.ranks: dict[int, RankState] = {}
        self.changes: Counter[str] = Counter()  # Of joins, leaves and snapshots.
        self.marks: dict[int, str] = {}  # By rank.
        self._pace: deque[tuple[float, int]] = deque(maxlen=_PACE_SAMPLES)

    @property
    def images_per_s(self) -> float:
        return sum(float(rank.latest["images_per_s"]) for rank in self.ranks.values())

    @property
    def time_left_s(self) -> float | None:
        if len(self._pace) < 2:
            return None
        (began_s, first), (now_s, last) = self._pace[0], self._pace[-1]
        left = max(0, self.max_iter - last)
        return left * (now_s - began_s) / (last - first) if last > first else None

    def update(self, event: Event, now_s: float) -> None:
        kind = event["event"]
        with self.lock:
            if kind in ("start", "progress", "end"):
                self.iteration = event["iteration"]
                self._pace.append((now_s, self.iteration))
                self.marks = _find_marks(self.ranks, now_s)
            elif kind == "train":
                self.loss, self.rate = event["loss"], event.get("rate", self.rate)
            elif kind == "test":
                self.tests[event["net"]] = named_outputs(event)
            elif kind == "rank":
                rank = self.ranks.setdefault(event["rank"], RankState())
                rank.recent.append(event)
                rank.heard_at = now_s
            else:
                self.changes[kind] += 1
                if kind == "leave":
                    self.ranks.pop(event["rank"], None)
                    self.marks.pop(event["rank"], None)


def _find_marks(ranks: Mapping[int, RankState], now_s: float) -> dict[int, str]:
    silent = {
        number: SILENT for number, rank in ranks.items() if now_s > rank.heard_at + _SILENCE_S
    }
    known = {
        n: rank for n, rank in ranks.items() if n not in silent and len(rank.recent) == _SAMPLES
    }
    if len(known) < 2:
        return silent
    usual_speed = statistics.median_high(rank.solver_speed for rank in known.values())
    marks = {n: SLOW for n, rank in known.items() if rank.solver_speed < _SLOW_SHARE * usual_speed}
    marks |= {
        n: LOSSY_LINK for n, rank in known.items() if rank.usual("packet_loss") > _NOTABLE_LOSS
    }
    # Every rank sends to every other, so one slow link makes them all wait.
    if not silent and all(rank.usual("waiting") > WAITING_SHARE for rank in known.values()):
        votes = Counter(event["slowest_peer"] for rank in known.values() for event in rank.recent)
        others = votes.total() * (len(known) - 1) / len(known)
        blamed = [number for number in known if votes[number] > others / 2]
        marks = dict.fromkeys(blamed or known, SLOW_LINK)
    return marks | silent


class StragglerLog:
    """The sink that says in the log which rank or link holds the job back."""

    def __init__(self, state: JobState) -> None:
        self._state = state
        self._logged_at: dict[tuple[int, str], float] = {}

    def emit(self, event: Event) -> None:
        state, now = self._state, time.monotonic()
        # Each rank's monitor logs silence, and a wait that all of them share.
        if event["event"] != "progress" or len(state.marks) == len(state.ranks):
            return
        for rank, mark in sorted(state.marks.items())[:_MOST_AT_ONCE]:
            if mark in _TEXTS and now >= self._logged_at.get((rank, mark), -_REPEAT_S) + _REPEAT_S:
                self._logged_at[rank, mark] = now
                latest = state.ranks[rank].latest
                log.warning("Rank %d on %s %s", rank, latest["host"], _TEXTS[mark].format(**latest))

    def close(self) -> None:
        pass
