"""Reads metrics files into runs, of bounded size however long they were."""

import gzip
import io
import json
import logging
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ibsync.errors import InputError
from ibsync.monitor.events import FORMAT_VERSION, RANK_MEASURES, RATE_MEASURES, Event, named_outputs
from ibsync.monitor.report.counters import LibraryRun
from ibsync.monitor.report.series import Series, finite

log = logging.getLogger("ibsync")

_LONGEST_LINE = 1 << 24


class Change(NamedTuple):
    """A rank that joined or left, or a resume."""

    time_s: float
    iteration: int
    kind: str  # join, leave or resume.
    rank: int | None = None
    host: str = ""
    reason: str = ""


@dataclass
class Run:
    """A job and those that resumed it. Its time leaves out the pauses between them."""

    label: str
    start: Event = field(default_factory=dict)
    end: Event = field(default_factory=dict)
    iteration: int = 0
    time_s: float = 0.0
    loss: Series = field(default_factory=Series)
    tests: defaultdict[str, Series] = field(default_factory=lambda: defaultdict(Series))
    ranks: dict[int, dict[str, Series]] = field(default_factory=dict)
    hosts: dict[int, str] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    _zero_s: float | None = None

    def add_event(self, event: Event) -> None:
        kind, time = event["event"], finite(event["time"])
        iteration = int(finite(event.get("iteration", self.iteration)))
        if self._zero_s is None or kind == "start":
            self._zero_s = time - self.time_s
        now_s = max(0.0, time - self._zero_s)  # Machines' clocks differ a little.
        if kind == "start":
            self._add_start(event, iteration)
        elif kind == "train":
            self.loss.add(iteration, now_s, event["loss"])
        elif kind == "test":
            for name, value in named_outputs(event).items():
                net = f" (net #{event['net']})" if event["net"] else ""
                self.tests[name + net].add(iteration, now_s, value)
        elif kind == "rank":
            names = (n for n in RANK_MEASURES if n in event or n not in RATE_MEASURES)
            rank, values = int(event["rank"]), {name: finite(event[name]) for name in names}
            self.hosts[rank] = str(event["host"])
            series = self.ranks.setdefault(rank, defaultdict(Series))
            for name, value in values.items():
                series[name].add(iteration, now_s, value)
        elif kind in ("join", "leave"):
            who = int(event["rank"]), str(event["host"]), str(event.get("reason", ""))
            self.changes.append(Change(now_s, iteration, kind, *who))
        elif kind == "end":
            self.end = {**event, "images_per_s": finite(event["images_per_s"])}
        self.iteration, self.time_s = max(self.iteration, iteration), max(self.time_s, now_s)

    def _add_start(self, event: Event, iteration: int) -> None:
        if self.start:
            self.changes.append(Change(self.time_s, iteration, "resume"))
            for series in (self.loss, *self.tests.values()):
                series.rewind(iteration)
        self.start = {**event, "max_iter": int(finite(event["max_iter"]))}
        self.end, self.iteration = {}, iteration

    @property
    def is_empty(self) -> bool:
        return not (self.start or self.loss.points or self.tests or self.ranks)

    def is_resumed_by(self, start: Event) -> bool:
        return bool(start.get("iteration")) and start.get("name") == self.start.get("name")


def read_runs(path: Path, label: str) -> list[Run | LibraryRun]:
    """Return a file's runs: several, if jobs that started afresh have appended to it."""
    runs: list[Run | LibraryRun] = []
    broken: list[int] = []
    for number, line in enumerate(_lines(path), 1):
        try:
            if line.strip():
                _add_event(json.loads(line), runs, path, label)
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
            broken.append(number)
    if not runs:
        raise InputError(
            f"{path} holds no event of a job. Give a file that ib-train --metrics or "
            "IBSync(metrics=) has written."
        )
    if broken:
        more = f", and {len(broken) - 1} more" if broken[1:] else ""
        log.warning("%s:%d is not a whole event. It is left out%s", path, broken[0], more)
    for index, run in enumerate(runs if len(runs) > 1 else [], 1):
        run.label += f" #{index}"
    return runs


def _add_event(event: Event, runs: list[Run | LibraryRun], path: Path, label: str) -> None:
    kind = event["event"]
    if kind in ("start", "stats") and event["version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} is in format {event['version']}, and this ibsync reads up to "
            f"{FORMAT_VERSION}. Upgrade it."
        )
    last = runs[-1] if runs else None
    run: Run | LibraryRun
    if kind == "stats":
        library = last if isinstance(last, LibraryRun) and last.is_continued_by(event) else None
        run = library or LibraryRun(label)
    elif isinstance(last, Run) and (kind != "start" or last.is_resumed_by(event)):
        run = last
    else:
        run = Run(label)
    run.add_event(event)
    if run is not last and (isinstance(run, LibraryRun) or not run.is_empty):
        runs.append(run)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            raw = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            text = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), errors="replace")
            while line := text.readline(_LONGEST_LINE):
                yield line.lstrip("\ufeff\0")  # Files may have been joined, or cut by a crash.
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read: {getattr(error, 'strerror', 0) or error}."
        ) from None
