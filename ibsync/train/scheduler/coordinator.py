"""The leader's part in a run: who does which iteration, when to test and snapshot, when to end.

It does no I/O: it takes the ranks' notes and the time, and lists orders. The rules:

- Each iteration is leased to one solver, and given out again if that solver goes before it is done.
- A test or a snapshot is queued for the leader's first solver, the chief, when the leases reach its
  iteration. So one solver alone does everything in Caffe's order.
- A solver that hangs while another is responsive is killed. If all hang, as when the data's disk
  is away, the job waits.
- In a new view nothing is leased until every rank has said what it holds.
"""

import logging
import math
from dataclasses import dataclass, field

from ibsync.train.protocol.messages import Hurry, Snapshot, Test
from ibsync.train.protocol.spans import Spans
from ibsync.train.train_pb2 import Ending, Holdings, Lease, Ledger, Order, Progress, Standing

log = logging.getLogger("ibsync")

# A solver is leased this much work ahead, and more in jobs so large that the leader would be busy.
LEASE_S = 0.2
_LEASES_PER_S = 1000
_MAX_LEASE = 1000
# A scheduler's SIGTERM reaches all machines within this time.
LEAVING_GRACE_S = 2.0
# A solver has this long, and three steps, to stop. Schedulers commonly allow 30 s after SIGTERM.
STOPPING_S = 10.0
_STOPPING_HANG_GRACE_S = 2.0
_NOTABLE_WAIT_S = 30.0
_BRIEFING_INTERVAL_S = 1.0

SolverId = tuple[int, int]  # A rank, and an index in it.


@dataclass(frozen=True)
class Schedule:
    max_iter: int
    test_interval: int = 0
    snapshot_interval: int = 0
    min_ranks: int = 1
    hang_grace_s: float = math.inf  # From a report that a solver hangs to its kill.


@dataclass
class _Holder:
    held: Spans = field(default_factory=Spans)
    step_s: float = math.inf


def merge_ledgers(ledger: Ledger, other: Ledger) -> None:
    for descriptor, value in other.ListFields():
        setattr(ledger, descriptor.name, max(value, getattr(ledger, descriptor.name)))


class Coordinator:
    def __init__(self, schedule: Schedule, rank: int, now: float) -> None:
        self.ledger = Ledger()
        self.ending: Ending | None = None
        self.standings: dict[int, Standing] = {}
        # For a rank, or for the chief. Their order matters.
        self.outbox: list[tuple[int, Order] | Test | Snapshot | Hurry] = []
        self._schedule, self._rank = schedule, rank
        self._ranks: set[int] = set()
        self._holders: dict[SolverId, _Holder] = {}
        self._done, self._free = Spans(), Spans()
        self._frontier = 0  # No iteration from here on has been leased.
        self._next_test = self._next_snapshot = 0
        self._duties: list[Test | Snapshot] = []  # That the chief has not finished.
        self._leaving_since: dict[int, float] = {}
        self._dismissed: set[int] = set()
        self._hung_since: dict[SolverId, float] = {}
        self._testing_s = 0.0  # Of tests that no step has followed yet.
        self._begun = False
        self._clock = self._progress_at = self._briefed_at = now

    @property
    def informed(self) -> bool:
        """Whether every rank of the view has said what it holds."""
        return self._ranks <= self.standings.keys()

    @property
    def iteration(self) -> int:
        """How many iterations have been done, in this run and those that it resumes."""
        return len(self._done)

    def on_view(self, ranks: set[int]) -> None:
        self._ranks, self.standings, self._holders, self._dismissed = ranks, {}, {}, set()
        self._hung_since = {}
        self._leaving_since = {r: at for r, at in self._leaving_since.items() if r in ranks}

    def take_holdings(self, rank: int, holdings: Holdings, now: float) -> None:
        merge_ledgers(self.ledger, holdings.ledger)
        self._done.add([range(self.ledger.done_below), *holdings.done])
        for lease in holdings.held:
            self._holders[rank, lease.solver] = _Holder(Spans(lease.iterations))
        self.standings[rank] = holdings.standing
        self._order(rank, Order(ending=self.ending))
        if self.informed:
            self._take_stock()
        self.take_standing(rank, holdings.standing, now)

    def take_standing(self, rank: int, standing: Standing, now: float) -> None:
        self.standings[rank] = standing
        for solver in [each for each in self._holders if each[0] == rank]:
            if solver[1] not in standing.solvers:
                self._free.add(self._holders.pop(solver).held)
        for index in standing.solvers:
            self._holders.setdefault((rank, index), _Holder())
        if standing.leaving:
            self._leaving_since.setdefault(rank, now)
            self._brief_heir(now)
        if standing.HasField("ending"):
            self._end(standing.ending)
        self.tick(now)

    def take_progress(self, rank: int, progress: Progress, now: float) -> None:
        if self._begun:
            self.ledger.training_s += now - self._clock
        self.ledger.testing_s += self._testing_s
        self._testing_s = 0.0
        self._clock = self._progress_at = now
        self._count(rank, progress)
        if holder := self._holders.get((rank, progress.solver)):
            holder.held.remove(progress.done)
            holder.step_s = progress.step_s
        self.ledger.done_count = max(self.ledger.done_count, self.iteration)
        self.ledger.done_below = self._done.first().stop if self._done.first().start == 0 else 0
        if self._running() and not self._end_if_done():
            self._lease((rank, progress.solver))

    def take_served(self, duty: Test | Snapshot, took_s: float, now: float) -> None:
        if duty in self._duties:
            self._duties.remove(duty)
        if isinstance(duty, Test):
            self.ledger.next_test = max(self.ledger.next_test, duty.iteration + 1)
            self._testing_s += took_s / self._parallelism()
        else:
            self.ledger.next_snapshot = max(self.ledger.next_snapshot, duty.iteration + 1)
        self._progress_at = now
        self.tick(now)

    def on_chief_lost(self) -> None:
        """What the chief had yet to do falls to the next."""
        self._duties.clear()
        self._next_test, self._next_snapshot = self.ledger.next_test, self.ledger.next_snapshot

    def want_snapshot(self) -> None:
        waiting = sum(isinstance(duty, Snapshot) for duty in self._duties)
        if self.ending is None and waiting < 2 and Snapshot(self._frontier) not in self._duties:
            self._assign(Snapshot(self._frontier))

    def tick(self, now: float) -> None:
        self._kill_hung_solvers(now)
        if not self.informed or self.ending is not None:
            return
        self._judge_members(now)
        if not self._begun and all(each.ready for each in self.standings.values()):
            self._begun, self._clock, self._progress_at = True, now, now
        if self._running() and not self._end_if_done():
            for solver in sorted(self._holders):
                self._lease(solver)
            self._explain_wait(now)
            if now > self._briefed_at + _BRIEFING_INTERVAL_S:
                self._brief_heir(now)

    def _running(self) -> bool:
        return self._begun and self.informed and self.ending is None

    def _count(self, rank: int, progress: Progress) -> None:
        self._done.add(progress.done)
        self._free.remove(progress.done)

    def _parallelism(self) -> int:
        """How many iterations can be under way at once."""
        return max(1, len(self._holders))

    def _take_stock(self) -> None:
        taken = Spans(self._done)
        for holder in self._holders.values():
            taken.add(holder.held)
        self._frontier = max([self._frontier, *(each.stop for each in taken)])
        self._free = Spans([range(self._schedule.max_iter)])
        self._free.remove(taken)
        self._next_test = max(self._next_test, self.ledger.next_test)
        self._next_snapshot = max(self._next_snapshot, self.ledger.next_snapshot)
        self._begun |= self.ledger.training_s > 0

    def _judge_members(self, now: float) -> None:
        staying = [each for each in self.standings.values() if not each.leaving]
        leavers = self._leaving_since
        least = self._schedule.min_ranks
        if leavers and not any(each.ready for each in staying) and (self._begun or not staying):
            self._end(Ending(signal=15))
        elif len(staying) < least and all(now > at + LEAVING_GRACE_S for at in leavers.values()):
            self._end(Ending(failure=f"The job is down to {len(staying)} of --min-ranks {least}."))
        elif len(staying) >= least:
            for rank, since in leavers.items():
                if now > since + LEAVING_GRACE_S and rank not in self._dismissed:
                    self._dismissed.add(rank)
                    self._order(rank, Order(dismissal=True))

    def _kill_hung_solvers(self, now: float) -> None:
        running, standings = self.ending is None, self.standings
        hung = [(rank, index) for rank, each in standings.items() for index in each.hung]
        if not any(
            each.responsive and not (each.leaving and running) for each in standings.values()
        ):
            hung = []
        self._hung_since = {solver: self._hung_since.get(solver, now) for solver in hung}
        grace_s = self._schedule.hang_grace_s if running else _STOPPING_HANG_GRACE_S
        for (rank, index), since in self._hung_since.items():
            if now > since + grace_s:
                self._hung_since[rank, index] = now
                self._order(rank, Order(kill=index))

    def _end_if_done(self) -> bool:
        if self.ledger.done_below >= self._schedule.max_iter and not self._duties:
            self._end(Ending())
        return self.ending is not None

    def _end(self, ending: Ending) -> None:
        if self.ending is None:
            self.ending = ending
            for rank in self.standings:
                self._order(rank, Order(ending=ending))

    def _lease(self, solver: SolverId) -> None:
        holder = self._holders.get(solver)
        if holder is None:
            return
        wanted = self._lease_size(holder) - len(holder.held)
        while self._queue_duties() and wanted > 0 and (free := self._free.first()):
            if self._duties and self._parallelism() > 1 and solver == self._chief():
                return  # The others can do these steps sooner.
            if free.start >= self._frontier:
                free = range(free.start, min(free.stop, self._next_duty()))
            self._grant(solver, free[:wanted])
            wanted -= len(free[:wanted])

    def _grant(self, solver: SolverId, iterations: range) -> None:
        self._free.remove([iterations])
        self._frontier = max(self._frontier, iterations.stop)
        self._holders[solver].held.add([iterations])
        lease = Lease(solver=solver[1], iterations=Spans([iterations]).encode())
        self._order(solver[0], Order(lease=lease))

    def _lease_size(self, holder: _Holder) -> int:
        solvers = self._parallelism()
        ahead_s = max(LEASE_S, 2 * solvers / _LEASES_PER_S)
        # Leases shrink towards the end, so that the solvers finish together. Two is the least that
        # lets a solver load one batch while it computes another.
        fair = len(self._free) // solvers if solvers > 1 else _MAX_LEASE
        return max(2, min(int(ahead_s / max(holder.step_s, 1e-6)), fair, _MAX_LEASE))

    def _chief(self) -> SolverId | None:
        standing = self.standings[self._rank]
        return (self._rank, standing.solvers[0]) if standing.solvers else None

    def _next_duty(self) -> int:
        """The first iteration after the frontier at which something may be due."""
        intervals = (self._schedule.test_interval, self._schedule.snapshot_interval)
        ahead = [(self._frontier // each + 1) * each for each in intervals if each]
        return min(ahead, default=self._schedule.max_iter)

    def _queue_duties(self) -> bool:
        """Queue what is due at the frontier. Return whether the leases may pass it."""
        if self._chief() is None:
            return True  # This rank is leaving, and the next leader catches up.
        due = self._last_due(self._schedule.snapshot_interval)
        if due >= self._next_snapshot:
            queued = self._parallelism() > 1 and self._owes(Snapshot)
            if queued and not self._owes(Test):
                return False
            self._next_snapshot = due + 1
            if queued:
                log.info("No snapshot at iteration %d, as the last one waits for a test", due)
            else:
                self._assign(Snapshot(due))
        due = self._last_due(self._schedule.test_interval)
        if due >= self._next_test:
            self._next_test = due + 1
            if self._parallelism() > 1 and self._owes(Test):
                log.info("No test at iteration %d, as the last one is still running", due)
            else:
                self._assign(Test(due))
        return True

    def _owes(self, kind: type[Test | Snapshot]) -> bool:
        return any(isinstance(duty, kind) for duty in self._duties)

    def _last_due(self, interval: int) -> int:
        """What is due at `max_iter` is left to the end of the run."""
        reached = min(self._frontier, self._schedule.max_iter - 1)
        return reached // interval * interval if interval else -1

    def _assign(self, duty: Test | Snapshot) -> None:
        self._duties.append(duty)
        self.outbox.append(duty)

    def _brief_heir(self, now: float) -> None:
        """The ledger stops at the first gap, which one slow solver can hold far back."""
        self._briefed_at = now
        staying = (rank for rank, standing in self.standings.items() if not standing.leaving)
        if heirs := set(staying) - {self._rank}:
            self._order(min(heirs), Order(done=self._done.encode()))

    def _explain_wait(self, now: float) -> None:
        busy = [solver for solver, holder in self._holders.items() if holder.held]
        if busy and not self._duties and now > self._progress_at + _NOTABLE_WAIT_S:
            self._progress_at = now
            (rank, index), iteration = busy[0], self._holders[busy[0]].held.first().start
            log.info("Waiting for solver %d of rank %d, at iteration %d", index, rank, iteration)

    def _order(self, rank: int, order: Order) -> None:
        order.ledger.CopyFrom(self.ledger)
        self.outbox.append((rank, order))
