"""Leases iterations to solvers, and decides when to test, snapshot and stop.

It does no I/O: it takes the ranks' messages and the time, and lists what to send. The rules:

- Each iteration is leased to one solver, and given out again if that solver goes before it is done.
- A test or a snapshot is queued for the lead solver, which is the leader's first, when the leases
  reach its iteration. So one solver alone does everything in Caffe's order.
- A solver that hangs while another is responsive is killed. If all hang, as when the data's disk
  is away, the job waits.
- In a new view nothing is leased until every rank has said what it holds.
"""

import logging
import math
from dataclasses import dataclass, field

from ibsync.sync.job.spans import Spans
from ibsync.train.protocol.messages import Snapshot, Stop, Test, encode_spans
from ibsync.train.train_pb2 import (
    LeaderMessage,
    Lease,
    LeaseState,
    RankStatus,
    RunProgress,
    StepReport,
    StopReason,
)

log = logging.getLogger("ibsync")

# A solver is leased this much work ahead, and more in jobs so large that the leader would be busy.
LEASE_S = 0.2
_LEASES_PER_S = 1000
_MAX_LEASE = 1000
_MAX_DONE_SPANS = 32  # In a lease. Each solver's work in progress leaves one gap.
# A scheduler's SIGTERM reaches all machines within this time.
LEAVING_GRACE_S = 2.0
# A solver has this long, and three steps, to stop. Schedulers commonly allow 30 s after SIGTERM.
STOPPING_S = 10.0
_STOPPING_HANG_GRACE_S = 2.0
_NOTABLE_WAIT_S = 30.0
_SUCCESSOR_INTERVAL_S = 1.0

SolverId = tuple[int, int]  # A rank, and an index in it.


@dataclass(frozen=True)
class Schedule:
    """The settings by which a coordinator plans a run."""

    max_iter: int
    test_interval: int = 0
    snapshot_interval: int = 0
    min_ranks: int = 1
    hang_grace_s: float = math.inf  # From a report that a solver hangs to its kill.


@dataclass
class _Leaseholder:
    """A solver's unfinished iterations and its speed."""

    held: Spans = field(default_factory=Spans)
    step_s: float = math.inf


def merge_progress(progress: RunProgress, other: RunProgress) -> None:
    """Raise each field of `progress` to that of `other`."""
    for descriptor, value in other.ListFields():
        setattr(progress, descriptor.name, max(value, getattr(progress, descriptor.name)))


class Coordinator:
    """The leader's state machine. Its methods leave the messages to send in `outbox`."""

    def __init__(self, schedule: Schedule, rank: int, now: float) -> None:
        self.progress = RunProgress()
        self.stop_reason: StopReason | None = None
        self.statuses: dict[int, RankStatus] = {}
        # For a rank, or for the lead solver. Their order matters.
        self.outbox: list[tuple[int, LeaderMessage] | Test | Snapshot | Stop] = []
        self._schedule, self._rank = schedule, rank
        self._ranks: set[int] = set()
        self._leaseholders: dict[SolverId, _Leaseholder] = {}
        self._done, self._free = Spans(), Spans()
        self._frontier = 0  # No iteration from here on has been leased.
        self._next_test = self._next_snapshot = 0
        self._tasks: list[Test | Snapshot] = []  # That the lead solver has not finished.
        self._leaving_since: dict[int, float] = {}
        self._may_leave: set[int] = set()
        self._hung_since: dict[SolverId, float] = {}
        self._testing_s = 0.0  # Of tests that no step has followed yet.
        self._begun = False
        self._clock = self._progress_at = self._successor_updated_at = now

    @property
    def has_all_states(self) -> bool:
        """Whether every rank of the view has said what it holds."""
        return self._ranks <= self.statuses.keys()

    @property
    def iteration(self) -> int:
        """How many iterations have been done, in this run and those that it resumes."""
        return len(self._done)

    @property
    def solver_steps(self) -> int:
        """How many steps all solvers together have taken in this run."""
        return self.iteration - self.progress.first

    @property
    def done(self) -> list[range]:
        """The iterations that have been reported as done."""
        return list(self._done)

    def on_view(self, ranks: set[int]) -> None:
        """Forget the ranks' leases and statuses, which each now sends again."""
        self._ranks, self.statuses, self._leaseholders, self._may_leave = ranks, {}, {}, set()
        self._hung_since = {}
        self._leaving_since = {r: at for r, at in self._leaving_since.items() if r in ranks}

    def on_lease_state(self, rank: int, lease_state: LeaseState, now: float) -> None:
        """Record a rank's first message of a view. With the last, leasing goes on."""
        merge_progress(self.progress, lease_state.progress)
        self._done.add([range(self.progress.done_below), *lease_state.done])
        self._update_count()
        for lease in lease_state.held:
            self._leaseholders[rank, lease.solver] = _Leaseholder(Spans(lease.iterations))
        self.statuses[rank] = lease_state.status
        self._send(rank, LeaderMessage(stop_reason=self.stop_reason))
        if self.has_all_states:
            self._rebuild_free_set()
        self.on_status(rank, lease_state.status, now)

    def on_status(self, rank: int, status: RankStatus, now: float) -> None:
        """Record a rank's status, and take back the leases of solvers that it lacks."""
        self.statuses[rank] = status
        for solver in [each for each in self._leaseholders if each[0] == rank]:
            if solver[1] not in status.solvers:
                self._free.add(self._leaseholders.pop(solver).held)
        for index in status.solvers:
            self._leaseholders.setdefault((rank, index), _Leaseholder())
        if status.leaving:
            self._leaving_since.setdefault(rank, now)
            self._update_successor(now)
        if status.HasField("stop_reason"):
            self._end(status.stop_reason)
        self.tick(now)

    def on_step_report(self, rank: int, step_report: StepReport, now: float) -> None:
        """Count a solver's finished iterations, and lease it more."""
        if self._begun:
            self.progress.training_s += now - self._clock
        self.progress.testing_s += self._testing_s
        self._testing_s = 0.0
        self._clock = self._progress_at = now
        self._done.add(step_report.done)
        self._free.remove(step_report.done)
        self._update_count()
        if holder := self._leaseholders.get((rank, step_report.solver)):
            holder.held.remove(step_report.done)
            holder.step_s = step_report.step_s
        if self._running() and not self._end_if_done():
            self._lease((rank, step_report.solver))

    def on_task_done(self, task: Test | Snapshot, took_s: float, now: float) -> None:
        """Record that the lead solver has ended a test or a snapshot."""
        if task in self._tasks:
            self._tasks.remove(task)
        if isinstance(task, Test):
            self.progress.next_test = max(self.progress.next_test, task.iteration + 1)
            self._testing_s += took_s / self._parallelism()
        else:
            self.progress.next_snapshot = max(self.progress.next_snapshot, task.iteration + 1)
        self._progress_at = now
        self.tick(now)

    def on_lead_solver_lost(self) -> None:
        """Plan the lead solver's unfinished tests and snapshots again, for the next."""
        self._tasks.clear()
        self._next_test, self._next_snapshot = self.progress.next_test, self.progress.next_snapshot

    def request_snapshot(self) -> None:
        """Queue a snapshot at the highest leased iteration."""
        waiting = sum(isinstance(task, Snapshot) for task in self._tasks)
        if self.stop_reason is None and waiting < 2 and Snapshot(self._frontier) not in self._tasks:
            self._assign(Snapshot(self._frontier))

    def tick(self, now: float) -> None:
        """Act on deadlines, and fill up the leases."""
        self._kill_hung_solvers(now)
        if not self.has_all_states or self.stop_reason is not None:
            return
        self._check_members(now)
        if not self._begun and all(each.ready for each in self.statuses.values()):
            self._begun, self._clock, self._progress_at = True, now, now
        if self._running() and not self._end_if_done():
            for solver in sorted(self._leaseholders):
                self._lease(solver)
            self._log_wait(now)
            if now > self._successor_updated_at + _SUCCESSOR_INTERVAL_S:
                self._update_successor(now)

    def _running(self) -> bool:
        return self._begun and self.has_all_states and self.stop_reason is None

    def _update_count(self) -> None:
        self.progress.done_count = max(self.progress.done_count, self.iteration)
        self.progress.done_below = self._done.first().stop if self._done.first().start == 0 else 0

    def _parallelism(self) -> int:
        """How many iterations can be under way at once."""
        return max(1, len(self._leaseholders))

    def _rebuild_free_set(self) -> None:
        taken = Spans(self._done)
        for holder in self._leaseholders.values():
            taken.add(holder.held)
        self._frontier = max([self._frontier, *(each.stop for each in taken)])
        self._free = Spans([range(self._schedule.max_iter)])
        self._free.remove(taken)
        self._next_test = max(self._next_test, self.progress.next_test)
        self._next_snapshot = max(self._next_snapshot, self.progress.next_snapshot)
        self._begun |= self.progress.training_s > 0

    def _check_members(self, now: float) -> None:
        staying = [each for each in self.statuses.values() if not each.leaving]
        leavers = self._leaving_since
        least = self._schedule.min_ranks
        if leavers and not any(each.ready for each in staying) and (self._begun or not staying):
            self._end(StopReason(signal=15))
        elif len(staying) < least and all(now > at + LEAVING_GRACE_S for at in leavers.values()):
            self._end(
                StopReason(failure=f"The job is down to {len(staying)} of --min-ranks {least}.")
            )
        elif len(staying) >= least:
            for rank, since in leavers.items():
                if now > since + LEAVING_GRACE_S and rank not in self._may_leave:
                    self._may_leave.add(rank)
                    self._send(rank, LeaderMessage(may_leave=True))

    def _kill_hung_solvers(self, now: float) -> None:
        running, statuses = self.stop_reason is None, self.statuses
        hung = [(rank, index) for rank, each in statuses.items() for index in each.hung]
        if not any(
            each.responsive and not (each.leaving and running) for each in statuses.values()
        ):
            hung = []
        self._hung_since = {solver: self._hung_since.get(solver, now) for solver in hung}
        grace_s = self._schedule.hang_grace_s if running else _STOPPING_HANG_GRACE_S
        for (rank, index), since in self._hung_since.items():
            if now > since + grace_s:
                self._hung_since[rank, index] = now
                self._send(rank, LeaderMessage(kill=index))

    def _end_if_done(self) -> bool:
        if self.progress.done_below >= self._schedule.max_iter and not self._tasks:
            self._end(StopReason())
        return self.stop_reason is not None

    def _end(self, stop_reason: StopReason) -> None:
        if self.stop_reason is None:
            self.stop_reason = stop_reason
            for rank in self.statuses:
                self._send(rank, LeaderMessage(stop_reason=stop_reason))

    def _lease(self, solver: SolverId) -> None:
        holder = self._leaseholders.get(solver)
        if holder is None:
            return
        wanted = self._lease_size(holder) - len(holder.held)
        while self._queue_tasks() and wanted > 0 and (free := self._free.first()):
            if self._tasks and self._parallelism() > 1 and solver == self._lead_solver():
                return  # The others can do these steps sooner.
            if free.start >= self._frontier:
                free = range(free.start, min(free.stop, self._next_task_at()))
            self._grant(solver, free[:wanted])
            wanted -= len(free[:wanted])

    def _grant(self, solver: SolverId, iterations: range) -> None:
        self._free.remove([iterations])
        self._frontier = max(self._frontier, iterations.stop)
        self._leaseholders[solver].held.add([iterations])
        lease = Lease(solver=solver[1], iterations=encode_spans([iterations]))
        self._send(solver[0], LeaderMessage(lease=lease))

    def _lease_size(self, holder: _Leaseholder) -> int:
        solvers = self._parallelism()
        ahead_s = max(LEASE_S, 2 * solvers / _LEASES_PER_S)
        # Leases shrink towards the end, so that the solvers finish together. Two is the least that
        # lets a solver load one batch while it computes another.
        fair = len(self._free) // solvers if solvers > 1 else _MAX_LEASE
        return max(2, min(int(ahead_s / max(holder.step_s, 1e-6)), fair, _MAX_LEASE))

    def _lead_solver(self) -> SolverId | None:
        status = self.statuses[self._rank]
        return (self._rank, status.solvers[0]) if status.solvers else None

    def _next_task_at(self) -> int:
        """The first iteration after the frontier at which something may be due."""
        intervals = (self._schedule.test_interval, self._schedule.snapshot_interval)
        ahead = [(self._frontier // each + 1) * each for each in intervals if each]
        return min(ahead, default=self._schedule.max_iter)

    def _queue_tasks(self) -> bool:
        """Queue what is due at the frontier. Return whether the leases may pass it."""
        if self._lead_solver() is None:
            return True  # This rank is leaving, and the next leader catches up.
        due = self._last_due(self._schedule.snapshot_interval)
        if due >= self._next_snapshot:
            queued = self._parallelism() > 1 and self._is_pending(Snapshot)
            if queued and not self._is_pending(Test):
                return False
            self._next_snapshot = due + 1
            if queued:
                log.info("No snapshot at iteration %d, as the last one waits for a test", due)
            else:
                self._assign(Snapshot(due))
        due = self._last_due(self._schedule.test_interval)
        if due >= self._next_test:
            self._next_test = due + 1
            if self._parallelism() > 1 and self._is_pending(Test):
                log.info("No test at iteration %d, as the last one is still running", due)
            else:
                self._assign(Test(due))
        return True

    def _is_pending(self, kind: type[Test | Snapshot]) -> bool:
        return any(isinstance(task, kind) for task in self._tasks)

    def _last_due(self, interval: int) -> int:
        """Return the last multiple of `interval` that the leases have reached, below `max_iter`."""
        reached = min(self._frontier, self._schedule.max_iter - 1)
        return reached // interval * interval if interval else -1

    def _assign(self, task: Test | Snapshot) -> None:
        self._tasks.append(task)
        self.outbox.append(task)

    def _update_successor(self, now: float) -> None:
        """Send the rank that would lead next all finished iterations, past any gap."""
        self._successor_updated_at = now
        staying = (rank for rank, status in self.statuses.items() if not status.leaving)
        if successors := set(staying) - {self._rank}:
            self._send(min(successors), LeaderMessage(done=encode_spans(self._done)))

    def _log_wait(self, now: float) -> None:
        busy = [solver for solver, holder in self._leaseholders.items() if holder.held]
        if busy and not self._tasks and now > self._progress_at + _NOTABLE_WAIT_S:
            self._progress_at = now
            (rank, index), iteration = busy[0], self._leaseholders[busy[0]].held.first().start
            log.info("Waiting for solver %d of rank %d, at iteration %d", index, rank, iteration)

    def _send(self, rank: int, message: LeaderMessage) -> None:
        message.progress.CopyFrom(self.progress)
        if not message.done:  # For the rank's emergency snapshot.
            message.done.extend(encode_spans(list(self._done)[:_MAX_DONE_SPANS]))
        self.outbox.append((rank, message))
