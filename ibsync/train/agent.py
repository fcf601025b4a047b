"""A rank's side of a run: it passes leases to its solvers, and their progress to the leader."""

import asyncio
import json
import logging
import math
import time
from collections.abc import Callable

from ibsync.cluster.control_pb2 import View
from ibsync.errors import ClusterError
from ibsync.monitor.caffe_log import CaffeLog
from ibsync.monitor.events import Event, make_event
from ibsync.monitor.sample import SolverTotals
from ibsync.monitor.sinks import Sinks
from ibsync.sync.job.job import Job
from ibsync.train import cores
from ibsync.train.histories import HistoryLender
from ibsync.train.leader import Leader
from ibsync.train.pool import SolverDiedError, SolverProcess, WorkerPool
from ibsync.train.protocol.messages import (
    Broken,
    Epoch,
    Happened,
    History,
    OtherHistories,
    Served,
    Stepped,
    Steps,
    Threads,
    WantHistories,
)
from ibsync.train.protocol.spans import Spans
from ibsync.train.scheduler.coordinator import Coordinator, merge_ledgers
from ibsync.train.train_pb2 import (
    Ending,
    Holdings,
    Lease,
    Ledger,
    Note,
    Order,
    Progress,
    Standing,
)

log = logging.getLogger("ibsync")


class RankAgent:
    """The job's `Program`, and the crew's `Observer`."""

    def __init__(
        self,
        job: Job,
        pool: WorkerPool,
        sinks: Sinks,
        caffe_log: CaffeLog,
        make_coordinator: Callable[[int], Coordinator],
        hang_s: float,
        *,
        needs_every_solver: bool,
    ) -> None:
        """A solver is reported as hung once its heartbeat is `hang_s` overdue."""
        self.ledger = Ledger()
        self.standing = Standing(watching=sinks.watching)
        self.leader: Leader | None = None  # On the rank that leads.
        self.state: bytes | None = None  # The solver state, once all of it has come.
        self.ending: Ending | None = None  # As the leader has ordered it.
        self.dismissed = False
        self.hang_s = hang_s
        self.stuck: set[int] = set()  # Solvers that have not stopped in time.
        self.killed_last_solver = False  # On the leader's order, so another solver lives.
        self._needs_every_solver = needs_every_solver
        self.totals = SolverTotals(len(pool.solvers))
        self._job, self._pool, self._sinks, self._caffe_log = job, pool, sinks, caffe_log
        self._make_coordinator = make_coordinator
        self._held = {solver.index: Spans() for solver in pool.solvers}
        self._done = Spans()
        self._last_reports: dict[int, Stepped] = {}
        self._pieces: bytearray | None = bytearray()  # None once this rank needs no state.
        self._lender = HistoryLender(pool, self.tell)
        self._view = View()
        self._threads = 0
        self._uncounted = 0  # This rank's steps since the leader's count last came.
        self._detached = False

    def found(self, ledger: Ledger) -> None:
        """On rank 0, before the job starts."""
        self.ledger, self._pieces = ledger, None

    @property
    def iteration(self) -> int:
        """How many iterations this rank knows to have been done."""
        ledger = self.ledger
        return max(ledger.done_count + self._uncounted, ledger.done_below + len(self._done))

    @property
    def own_steps(self) -> int:
        return self.totals.steps

    @property
    def solvers(self) -> int:
        return len(self._pool.alive)

    def detach(self) -> None:
        """Stop following or leading the job. The solvers' last steps are still counted."""
        if self.leader:
            self._take_count(self.leader.coordinator.iteration)
            self.leader.close()
        self.leader, self._detached = None, True
        del self.standing.solvers[:]

    def step_s(self, solver: int) -> float:
        """How long this solver's last steps took."""
        return self._last_reports[solver].step_s if solver in self._last_reports else 0.0

    def tell_standing(self) -> None:
        self.tell(Note(standing=self.standing))

    def wish_end(self, ending: Ending) -> None:
        if self.ending is None:
            self.standing.ending.CopyFrom(ending)
            self.tell_standing()

    def tell_event(self, event: Event) -> None:
        self.tell(Note(event=json.dumps(event)))

    def tell(self, note: Note) -> None:
        if self.leader:
            self.leader.take_note(self._job.rank, note)
        elif self._view.members and not self._detached:
            self._job.send(self._job.leader, note.SerializeToString())

    def on_view(self, view: View) -> None:
        if self._detached:
            return
        before, self._view = self._view, view
        self._pool.tell_all(Epoch(view.epoch))
        self._share_cores()
        self._lender.forget()
        if self._job.is_leader:
            if self._pieces is not None:
                self.fail(ClusterError("The job's other ranks went before this one had started."))
                return
            if self.leader is None:
                coordinator = self._make_coordinator(self._job.rank)
                self.leader = Leader(coordinator, self._pool, self._order, self._show)
            self.leader.on_view(view)
        held = [Lease(solver=index, iterations=each.encode()) for index, each in self._held.items()]
        holdings = Holdings(
            held=held, done=self._done.encode(), ledger=self.ledger, standing=self.standing
        )
        self.tell(Note(holdings=holdings))
        if self._pieces is not None:
            self._pieces.clear()
            self.tell(Note(state_offset=0))
        if self.leader and before.members:
            for event in _describe_change(before, view):
                self.leader.publish(event)

    def on_payload(self, sender: int, payload: bytes) -> None:
        if self.leader:
            self.leader.take_note(sender, Note.FromString(payload))
        else:
            self._take_order(Order.FromString(payload))

    def on_solver_message(self, solver: int, message: object) -> None:
        match message:
            case Stepped():
                self._take_steps(solver, message)
            case Happened(event):
                self.tell_event(event)
            case Broken(reason):
                self.wish_end(Ending(failure=f"In sync mode every solver is needed. {reason}"))
            case History():
                self._lender.take_history(solver, message)
            case WantHistories() if self.leader:
                self.leader.fetch_histories((self._job.rank, solver), message)
            case WantHistories():
                self._pool.solvers[solver].send(OtherHistories([]))
            case Served(duty, took_s) if self.leader:
                self.leader.coordinator.take_served(duty, took_s, time.monotonic())
                self.leader.carry_out()

    def on_solver_death(self, solver: int, error: SolverDiedError) -> None:
        if self._detached:
            log.warning("%s", error)
            return
        if not self._pool.alive or not self.standing.ready:
            self.fail(error)
            return
        if self._needs_every_solver and self.ending is not None:
            log.warning("%s", error)
        elif self._needs_every_solver:
            self.on_solver_message(solver, Broken(str(error)))
        else:
            log.warning("%s The others take over its iterations", error)
        self._held.pop(solver, None)
        if self.leader and solver < self._pool.alive[0].index:
            self.leader.coordinator.on_chief_lost()
        if solver in self.standing.solvers:
            self.standing.solvers.remove(solver)
            self.tell_standing()

    def fail(self, error: BaseException) -> None:
        self._job.fail(error)

    async def tick_forever(self) -> None:
        try:
            while self._job.error is None:
                if self.standing.ready:
                    self._report_hung_solvers()
                if self.leader:
                    self.leader.tick()
                await asyncio.sleep(0.1)
        except Exception as error:
            self.fail(error)

    def _is_hung(self, solver: SolverProcess) -> bool:
        return solver.index in self.stuck or solver.heartbeat.overdue_s > self.hang_s

    def _report_hung_solvers(self) -> None:
        standing, alive = self.standing, self._pool.alive
        hung = [solver.index for solver in alive if self._is_hung(solver)]
        # Beside a stopped process, the others may only be waiting for a lock that it holds.
        hung = [index for index in hung if self._pool.solvers[index].is_stopped] or hung
        if (hung, len(hung) < len(alive)) != (list(standing.hung), standing.responsive):
            for index in sorted(set(hung) - set(standing.hung) - self.stuck):
                pid = self._pool.solvers[index].pid
                log.warning("Solver %d (process %d) seems to hang", index, pid)
            standing.hung[:], standing.responsive = hung, len(hung) < len(alive)
            self.tell_standing()

    def _kill_if_hung(self, solver: SolverProcess) -> None:
        if solver.error is None and self._is_hung(solver):
            self.killed_last_solver = len(self._pool.alive) == 1
            solver.kill("has not stopped in time" if solver.index in self.stuck else "hung")

    def _take_count(self, done_count: int) -> None:
        if done_count > self.ledger.done_count:
            self.ledger.done_count, self._uncounted = done_count, 0

    def _busy_s(self, solver: int) -> float:
        if not self.standing.ready:
            return math.inf
        return self.step_s(solver) if solver in self.standing.solvers else 0.0

    def _share_cores(self) -> None:
        members, mine = self._view.members, self._job.member.cores
        threads = cores.threads_for_each(sum(m.solvers for m in members if m.cores == mine))
        if threads != self._threads:
            self._threads = threads
            log.info("Each solver has %d thread%s", threads, "s" * (threads > 1))
            self._pool.tell_all(Threads(threads))

    def _take_steps(self, solver: int, report: Stepped) -> None:
        done = Spans(report.iterations)
        self._done.add(done)
        self._uncounted += len(done)
        self._held.get(solver, Spans()).remove(done)
        self._last_reports[solver] = report
        living = (self._last_reports.get(each.index) for each in self._pool.alive)
        self.totals = SolverTotals(
            len(self._pool.alive),
            self.totals.steps + len(done),
            sum(each.staleness_sum for each in self._last_reports.values()),
            sum(each.waited_s for each in self._last_reports.values()),
            max((each.max_staleness for each in living if each), default=None),
        )
        self.tell(Note(progress=Progress(solver=solver, done=done.encode(), step_s=report.step_s)))

    def _order(self, rank: int, order: Order) -> None:
        if rank != self._job.rank:
            self._job.send(rank, order.SerializeToString())
        elif not order.HasField("event"):
            self._take_order(order)

    def _take_order(self, order: Order) -> None:
        self._take_count(order.ledger.done_count)
        merge_ledgers(self.ledger, order.ledger)
        self._done.add(order.done)
        self._done.remove([range(self.ledger.done_below)])
        match order.WhichOneof("body"):
            case "lease" if order.lease.solver in self.standing.solvers:
                self._held[order.lease.solver].add(order.lease.iterations)
                for span in order.lease.iterations:
                    self._pool.solvers[order.lease.solver].send(Steps(range(span.start, span.stop)))
            case "ending":
                self.ending = order.ending
                self.standing.ending.CopyFrom(order.ending)
            case "history":
                self._lender.take_request(order.history, self._busy_s(order.history.solver))
            case "kill":
                self._kill_if_hung(self._pool.solvers[order.kill])
            case "dismissal":
                self.dismissed = True
            case "event":
                self._sinks.emit(json.loads(order.event), leading=False)
            case "state" if self._pieces is not None:
                self._pieces += order.state.piece
                if len(self._pieces) < order.state.total_bytes:
                    self.tell(Note(state_offset=len(self._pieces)))
                else:
                    self.state, self._pieces = bytes(self._pieces), None
        self._job.notify()

    def _show(self, event: Event) -> None:
        self._caffe_log.emit(event)
        self._sinks.emit(event, leading=True)


def _describe_change(before: View, after: View) -> list[Event]:
    old, new = ({member.rank: member.host for member in view.members} for view in (before, after))
    left = [
        make_event("leave", rank=rank, host=old[rank], reason=after.departures.get(rank, ""))
        for rank in sorted(old.keys() - new.keys())
    ]
    return left + [make_event("join", rank=r, host=new[r]) for r in sorted(new.keys() - old.keys())]
