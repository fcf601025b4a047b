"""The `stats` events that `IBSync(metrics=)` writes: a leader's counters, from its start."""

from collections import defaultdict
from dataclasses import dataclass, field

from ibsync.monitor.events import RATE_MEASURES, Event
from ibsync.monitor.report.series import Series, finite

_SENT = ("ucast_sent_bytes", "mcast_sent_bytes")
_RECEIVED = ("ucast_received_bytes", "mcast_received_bytes")
_OPTIONAL = (*_SENT, *_RECEIVED, "ucast_sent", "mcast_sent", "lost")  # Sync mode has none.
_COUNTS = ("steps", "waited_s", *_OPTIONAL)


@dataclass
class LibraryRun:
    """One job of `IBSync`. Its time starts at its first event."""

    label: str
    last: dict[str, float] = field(default_factory=dict)
    mode: str = ""
    time_s: float = 0.0
    series: defaultdict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    _zero_s: float = 0.0

    def is_continued_by(self, event: Event) -> bool:
        """Return whether an event belongs to this run.

        Counters only grow, and a later leader has a higher rank. Sync mode writes once.
        """
        now, last = _numbers(event), self.last
        if "sync" in (self.mode, _mode(event)) or now["rank"] < last["rank"]:
            return False
        return now["rank"] > last["rank"] or all(now[name] >= last[name] for name in _COUNTS)

    def add_event(self, event: Event) -> None:
        now, last = _numbers(event), self.last
        if not last:
            self._zero_s = now["time"]
        self.time_s = max(self.time_s, now["time"] - self._zero_s)
        values = {name: now[name] for name in ("job_steps", "ranks")}
        values |= {name: finite(event[name]) for name in RATE_MEASURES if name in event}
        if last and now["rank"] == last["rank"] and now["time"] > last["time"]:
            values |= _rates(last, now)
        for name, value in values.items():
            self.series[name].add(now["job_steps"], self.time_s, value)
        self.last, self.mode = now, _mode(event)

    @property
    def sent_bytes(self) -> float:
        return sum(self.last[name] for name in _SENT)

    @property
    def received_bytes(self) -> float:
        return sum(self.last[name] for name in _RECEIVED)


def _mode(event: Event) -> str:
    return "async" if "cycles" in event else "sync"


def _numbers(event: Event) -> dict[str, float]:
    needed = ("time", "rank", "ranks", "job_steps", "steps", "staleness", "waited_s")
    optional = {name: finite(event.get(name, 0)) for name in _OPTIONAL}
    return optional | {name: finite(event[name]) for name in needed}


def _rates(last: dict[str, float], now: dict[str, float]) -> dict[str, float]:
    def gain(*names: str) -> float:
        return sum(now[name] - last[name] for name in names)

    span_s = gain("time")
    # The event's staleness is the mean over all steps so far.
    staleness = now["staleness"] * now["steps"] - last["staleness"] * last["steps"]
    deliveries = gain("ucast_sent") + gain("mcast_sent") * (now["ranks"] - 1)
    return {
        "steps_per_s": gain("job_steps") / span_s,
        "sent_bytes_per_s": gain(*_SENT) / span_s,
        "received_bytes_per_s": gain(*_RECEIVED) / span_s,
        "staleness": max(0.0, staleness) / max(1, gain("steps")),
        "waiting": min(1.0, gain("waited_s") / span_s),
        "packet_loss": min(1.0, gain("lost") / max(1, deliveries)),
    }
