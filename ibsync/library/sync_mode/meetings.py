"""The points at which the ranks of sync mode meet, and at which ranks enter and leave their group.

At each meeting the ranks exchange a small status. From it all work out the same next operations.
"""

import enum
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ibsync.collectives.group import Group, all_gather_json
from ibsync.errors import ClusterError
from ibsync.library.rank import LoopObserver
from ibsync.sync.allreduce.elastic import ElasticGroup
from ibsync.sync.job.job import Job

log = logging.getLogger("ibsync")


class Point(enum.IntEnum):
    """Where a rank is in its loop. Optimizer i's step is `STEP + i`."""

    BACKWARD = 0
    CLOSURE = 1
    FLUSH = 2
    CLOSE = 3
    STEP = 4


class Trained(Protocol):
    """The weights that a rank trains, and the hooks or calls by which it steps."""

    waited_s: float

    @property
    def description(self) -> Mapping[str, str]: ...

    def attach(self, meetings: "Meetings") -> None:
        """Use these meetings from now on. `take_state` follows."""

    def send_state(self, group: Group, source: int) -> Any:
        """Return the source's weights and what goes with them, on every rank of the group."""

    def take_state(self, state: Any) -> None:
        """Write what `send_state` has returned. With None this rank's own is the job's."""

    def discard_load(self) -> bool:
        """Undo a load between joining and the first step. Return whether it changed weights."""

    def step(self) -> None: ...
    def flush(self, point: Point) -> None: ...
    def close(self) -> None: ...


class Place(NamedTuple):
    """The part of a rank's status that every meeting has."""

    point: int
    at_boundary: bool  # This is its first meeting since its last step.
    is_late: bool
    is_new: bool
    wants_reports: bool
    has_retired: bool


class _Sent(NamedTuple):
    """What a rank that enters the group takes from the source."""

    state: Any
    loop_state: bytes
    resumed_steps: int
    steps: int
    is_late: bool


class Meetings:
    """One rank's meetings in one job. `rejoin` replaces it, after a `CutOffError`."""

    def __init__(
        self,
        job: Job,
        group: ElasticGroup,
        trained: Trained,
        observer: LoopObserver,
        rejoin: Callable[[], None],
        *,
        is_late: bool,
    ) -> None:
        self.group, self.observer, self.rejoin, self.rank = group, observer, rejoin, job.rank
        self.steps = 0  # Of this job, apart from those that it has resumed.
        self.own_steps = 0
        self.has_entered = False
        self.at_boundary = True
        self.is_late = is_late  # Its loop may be at another place than the others' loops.
        self.has_late = is_late  # Whether any rank is.
        self.is_new = job.joined_late  # It has the source's weights, and has yet to use them.
        self.places: dict[int, Place] = {}  # At the last meeting.
        self._job, self._trained = job, trained
        self._reporters: set[int] = set()

    @property
    def ranks(self) -> list[int]:
        """The group's. Only inside an operation's work is this the same on all."""
        return [rank for rank, _ in self.group.members]

    def enter(self, steps: int) -> None:
        """Return in the group, with the source's state. `steps` are those of this rank's own."""
        if is_source := self.rank == 0 and not self._job.joined_late:
            self._job.resume(steps)
            self.observer.on_enter(None)
        sent = self.group.admit(functools.partial(self._send_state, is_inside=is_source))
        if sent and (sent.is_late or sent.resumed_steps + sent.steps != steps):
            self.is_late = self.has_late = True
        self._take_state(sent)
        self._hold_reports()

    def count_step(self) -> None:
        self.steps += 1
        self.own_steps += 1
        self.at_boundary = True
        self.observer.after_step()
        self.group.set_batch_size(self.observer.batch_size)

    def meet(
        self, point: int, read_status: Callable[[], Sequence[float]]
    ) -> dict[int, list[float]] | None:
        """Return the statuses of the ranks that go on together, or None for a flush to skip."""
        while True:
            self._job.check()
            group, status = self.group, read_status()
            own = Place(
                *(point, self.at_boundary, self.is_late, self.is_new),
                *(self.observer.wants_reports, group.has_retired),
            )
            began = time.monotonic()
            rows = group.exchange([*own, *status])
            self._trained.waited_s += time.monotonic() - began
            places = {rank: Place(*row[: len(own)]) for (rank, _), row in rows.items()}  # type: ignore[arg-type]
            self.places, self.has_late = places, any(each.is_late for each in places.values())
            points = {each.point for each in places.values()}
            if len(points) > 1 and points & {Point.FLUSH, Point.CLOSE}:
                if not self._part(point, points):
                    return None
            elif point == Point.CLOSE and any(each.has_retired for each in places.values()):
                group.admit(functools.partial(self._send_state, is_inside=True), "retired")
                self._hold_reports()
            elif (
                group.joiners_waiting
                and point not in (Point.FLUSH, Point.CLOSE)
                and all(each.at_boundary for each in places.values())
            ):
                group.admit(functools.partial(self._send_state, is_inside=True))
                self.has_late = True
                self._hold_reports()
            else:
                if places.keys() != self._reporters or any(
                    each.wants_reports for each in places.values()
                ):
                    self._hold_reports()
                self.at_boundary &= point in (Point.FLUSH, Point.CLOSE)
                return {rank: row[len(own) :] for (rank, _), row in rows.items()}

    def can_go_on(self, passes: Mapping[int, int]) -> bool:
        """Whether the last meeting's ranks can, after so many backward passes. If not, meet again.

        A joiner's loop counts its batches from where it came in. So it may make more or fewer
        backward passes than the others. If it steps another optimizer, it alone must go.
        """
        places = self.places
        waiting = {rank: p.point for rank, p in places.items() if p.point != Point.BACKWARD}
        if len(set(waiting.values())) > 1:
            usual = waiting[min(waiting, key=lambda rank: (places[rank].is_late, rank))]
            odd = [rank for rank, point in waiting.items() if point != usual]
            if self.rank in odd or not all(places[rank].is_late for rank in odd):
                raise self.out_of_step()
            return False
        # A rank with no backward pass may join the others'.
        if len(waiting) < len(places) and not self.has_late and any(map(passes.get, waiting)):
            raise self.out_of_step()
        return True

    def out_of_step(self) -> ClusterError:
        """The error for ranks that cannot go on together from the last meeting."""
        points = {int(each.point): rank for rank, each in reversed(self.places.items())}
        words = ["a backward pass", "the end of a closure", "flush()", "close()"]
        where = [
            f"rank {rank} is at "
            + (words[point] if point < Point.STEP else f"a step (optimizer {point - Point.STEP})")
            for point, rank in sorted(points.items())
        ]
        return ClusterError(
            f"The ranks are out of step: {', and '.join(where)}. In sync mode every rank must make "
            "the same backward passes, steps and flushes."
            + " A rank that joins has its own count of batches, so choose by sync.steps."
            * self.has_late
        )

    def _part(self, point: int, points: set[int]) -> bool:
        """Deal with a flush or a close that not all ranks make. Return whether to meet again."""
        if points == {Point.FLUSH, Point.CLOSE}:
            if point == Point.CLOSE:
                self._trained.flush(Point.FLUSH)
        elif Point.CLOSE in points:
            if point == Point.CLOSE:
                self._retire()
        elif all(each.is_late for each in self.places.values() if each.point == Point.FLUSH):
            return point != Point.FLUSH
        elif all(each.is_late for each in self.places.values() if each.point != Point.FLUSH):
            if point != Point.FLUSH:
                self._trained.flush(Point.FLUSH)
        else:
            raise self.out_of_step()
        return True

    def _retire(self) -> None:
        log.info("This rank has taken its last step, and waits for the others' weights")
        sent = self.group.retire(functools.partial(self._send_state, is_inside=False))
        self.is_new = sent is not None
        self._take_state(sent)
        self._hold_reports()

    def _send_state(self, group: Group, source: int, *, is_inside: bool) -> _Sent | None:
        """Return None on a rank that needs nothing."""
        is_source = group.rank == source
        state = self._trained.send_state(group, source)
        loop = self.observer.export_state() if is_source else b""
        own = np.array([len(loop), self._job.resumed_steps, self.steps, self.is_late])
        size, *counts = group.broadcast(own, source).tolist()
        packed = np.frombuffer(loop, np.uint8).copy() if is_source else np.empty(size, np.uint8)
        group.broadcast(packed, source)
        return None if is_source or is_inside else _Sent(state, packed.tobytes(), *counts)

    def _take_state(self, sent: _Sent | None) -> None:
        if sent:
            self._job.resumed_steps, self.steps = sent.resumed_steps, sent.steps
        self.has_entered = True
        self._trained.take_state(sent.state if sent else None)
        if sent:
            self.observer.on_enter(sent.loop_state)

    def _hold_reports(self) -> None:
        """Give every rank's observer all the observers' reports."""
        own = self.observer.report()
        reports = self.group.run(
            lambda group: dict(zip(self.ranks, all_gather_json(group, own), strict=True))
        )
        self._reporters = set(reports)
        self.observer.take_reports(reports)
