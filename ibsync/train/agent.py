"""A rank's side of a run: it passes leases to its solvers, and their progress to the leader."""

import asyncio
import json
import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

from ibsync.cluster.control_pb2 import View
from ibsync.errors import ClusterError
from ibsync.monitor.caffe_log import CaffeLog
from ibsync.monitor.events import Event, make_event
from ibsync.monitor.sample import SolverTotals
from ibsync.monitor.sinks import Sinks
from ibsync.sync.job.job import Job
from ibsync.sync.job.spans import Spans
from ibsync.train import cores
from ibsync.train.histories import HistoryServer
from ibsync.train.leader import Leader
from ibsync.train.modes import Mode
from ibsync.train.pool import SolverDiedError, SolverProcess, WorkerPool
from ibsync.train.protocol.messages import (
    CollectSnapshotData,
    EventMessage,
    GroupLeft,
    History,
    Regroup,
    SetOrder,
    SetThreads,
    SnapshotData,
    SolverEvent,
    Steps,
    StepsDone,
    TaskDone,
    encode_spans,
)
from ibsync.train.scheduler.coordinator import Coordinator, merge_progress
from ibsync.train.start_state import StartState
from ibsync.train.train_pb2 import (
    LeaderMessage,
    Lease,
    LeaseState,
    RankMessage,
    RankStatus,
    RunProgress,
    StepReport,
    StopReason,
)

log = logging.getLogger("ibsync")


class RankAgent:
    """Relays between a rank's solvers and the leader, and tracks this rank's leases.

    It is the job's `Program` and the pool's `PoolObserver`.
    """

    def __init__(
        self,
        job: Job,
        pool: WorkerPool,
        mode: Mode,
        sinks: Sinks,
        caffe_log: CaffeLog,
        make_coordinator: Callable[[int], Coordinator],
        hang_s: float,
    ) -> None:
        """A solver is reported as hung once its heartbeat is `hang_s` overdue."""
        self.progress = RunProgress()
        self.status = RankStatus(wants_events=sinks.watching)
        self.leader: Leader | None = None  # On the rank that leads.
        self._state: bytes | None = None  # The solver state, once all of it has come.
        self.stop_reason: StopReason | None = None  # As the leader has announced it.
        self.may_leave = False
        self.start_state: StartState | None = None  # Until the first view.
        self.hang_s = hang_s
        self._stuck: set[int] = set()  # Solvers that have not stopped in time.
        self.killed_last_solver = False  # As the leader asked, so another solver lives.
        self.totals = SolverTotals(len(pool.solvers))
        self._job, self._pool, self._sinks, self._caffe_log = job, pool, sinks, caffe_log
        self._mode, self._make_coordinator = mode, make_coordinator
        self._held = {solver.index: Spans() for solver in pool.solvers}
        self._done = Spans()
        self._last_reports: dict[int, StepsDone] = {}
        self._pieces: bytearray | None = bytearray()  # None once this rank needs no state.
        self._history_server = HistoryServer(pool, self.send)
        self._view = View()
        self._threads = 0
        self._uncounted = 0  # This rank's steps since the leader's count last came.
        self._detached = False

    def raise_run_number(self, number: int) -> None:
        """Have all ranks give the run at least this number, so that their disks compare."""
        if number > self.progress.run_number:
            self.progress.run_number = number
            self._send_order()
            self.send(RankMessage(run_number=number))

    @property
    def done(self) -> list[range]:
        """The iterations that this rank knows to have been done."""
        return list(Spans([range(self.progress.done_below), *self._done]))

    @property
    def iteration(self) -> int:
        """How many iterations this rank knows to have been done."""
        progress = self.progress
        return max(progress.done_count + self._uncounted, sum(map(len, self.done)))

    @property
    def own_steps(self) -> int:
        return self.totals.steps

    @property
    def solvers(self) -> int:
        return len(self._pool.alive)

    def detach(self) -> None:
        """Stop following or leading the job. The solvers' last steps are still counted."""
        if self.leader:
            self._update_count(self.leader.coordinator.iteration)
            self._done.add(self.leader.coordinator.done)
            self.leader.close()
        self.leader, self._detached = None, True
        self.refuse_leases()

    async def receive_state(self) -> bytes:
        """On a rank that joins: wait for the leader's solver state, and return it."""
        await self._job.until(lambda: self._state is not None)
        state, self._state = self._state, None
        assert state is not None
        return state

    def accept_leases(self) -> None:
        """Report that this rank's solvers are ready to train."""
        self.status.ready = True
        self.status.solvers.extend(solver.index for solver in self._pool.alive)
        self.send_status()
        self._mode.begin_training()

    def refuse_leases(self) -> None:
        """Pass no more leases on. The leader learns of it with the next status."""
        del self.status.solvers[:]

    def request_leave(self) -> None:
        """Ask the leader to let this rank go."""
        self.status.leaving = True
        self.send_status()

    def report_digests(self, digests: Mapping[int, str]) -> None:
        """Send the leader the digest of each solver's final weights."""
        self.status.digests.update(digests)
        self.send_status()

    def report_stuck(self, solvers: Sequence[SolverProcess]) -> None:
        """Count these solvers as hung, as they have not stopped in time."""
        self._stuck = {solver.index for solver in solvers}

    def step_s(self, solver: int) -> float:
        """Return how long this solver's last steps took."""
        return self._last_reports[solver].step_s if solver in self._last_reports else 0.0

    def send_status(self) -> None:
        self.send(RankMessage(status=self.status))

    def request_stop(self, stop_reason: StopReason) -> None:
        """Ask the leader to stop the job, unless it is stopping already."""
        if self.stop_reason is None:
            self.status.stop_reason.CopyFrom(stop_reason)
            self.send_status()

    def send_event(self, event: Event) -> None:
        self.send(RankMessage(event=json.dumps(event)))

    def send(self, message: RankMessage) -> None:
        """Send a message to the leader, which may be this rank."""
        if self.leader:
            self.leader.on_message(self._job.rank, message)
        elif self._view.members and not self._detached:
            self._job.send(self._job.leader, message.SerializeToString())

    def on_view(self, view: View) -> None:
        """Start or update the `Leader` if this rank leads, and send it this rank's leases."""
        if self._detached:
            return
        start, self.start_state = self.start_state, None
        if start and self._job.rank == 0:
            if start.error:
                self._job.abort(start.error)
                return
            self.progress, self._pieces = start.progress, None
            self._done.add(start.done)
        before, self._view = self._view, view
        self._send_order()
        self._share_cores()
        self._history_server.forget()
        if self._job.is_leader:
            if self._pieces is not None:
                self.fail(ClusterError("The job's other ranks went before this one had started."))
                return
            if self.leader is None:
                coordinator = self._make_coordinator(self._job.rank)
                self.leader = Leader(
                    coordinator,
                    self._pool,
                    self._mode.export_state,
                    self._job.deliver_all,
                    self._send_to_rank,
                    self._show,
                )
            self.leader.on_view(view)
        held = [
            Lease(solver=index, iterations=encode_spans(each)) for index, each in self._held.items()
        ]
        lease_state = LeaseState(
            held=held, done=encode_spans(self._done), progress=self.progress, status=self.status
        )
        self.send(RankMessage(lease_state=lease_state))
        if self._pieces is not None:
            self._pieces.clear()
            self.send(RankMessage(state_offset=0))
        if self.leader and before.members:
            for event in _describe_change(before, view):
                self.leader.publish(event)

    def on_payload(self, sender: int, payload: bytes) -> None:
        if self.leader:
            self.leader.on_message(sender, RankMessage.FromString(payload))
        else:
            self._on_leader_message(LeaderMessage.FromString(payload))

    def on_solver_message(self, solver: int, message: SolverEvent) -> None:
        match message:
            case StepsDone():
                self._on_steps_done(solver, message)
            case EventMessage(event):
                self.send_event(event)
            case GroupLeft(failure):
                self._mode.remove_solver(solver)
                if failure:
                    self.request_stop(StopReason(failure=failure))
            case Regroup(check_in):
                self._mode.regroup(self._job, solver, check_in)
            case History():
                self._history_server.on_history(solver, message)
            case CollectSnapshotData() if self.leader:
                self.leader.collect_snapshot_data((self._job.rank, solver), message)
            case CollectSnapshotData():
                self._pool.solvers[solver].send(SnapshotData([], self.done))
            case TaskDone(task, took_s) if self.leader:
                self.leader.coordinator.on_task_done(task, took_s, time.monotonic())
                self.leader.flush()

    def on_solver_death(self, solver: int, error: SolverDiedError) -> None:
        """Go on without a solver, or fail if it was this rank's last."""
        if self._detached:
            log.warning("%s", error)
            return
        if not self._pool.alive or not self.status.ready:
            self.fail(error)
            return
        log.warning("%s The others take over its %s", error, self._mode.shared_work)
        self._mode.remove_solver(solver)
        self._held.pop(solver, None)
        if self.leader and solver < self._pool.alive[0].index:
            self.leader.coordinator.on_lead_solver_lost()
        if solver in self.status.solvers:
            self.status.solvers.remove(solver)
            self.send_status()

    def fail(self, error: BaseException) -> None:
        self._job.fail(error)

    async def tick_forever(self) -> None:
        """Watch for hung solvers, and give the `Leader` the time."""
        try:
            while self._job.error is None:
                if self._view.members:
                    self._report_hung_solvers()
                if self.leader:
                    self.leader.tick()
                await asyncio.sleep(0.1)
        except Exception as error:
            self.fail(error)

    def _send_order(self) -> None:
        self._pool.send_all(SetOrder(self.progress.run_number, self._view.epoch))

    def _is_hung(self, solver: SolverProcess) -> bool:
        return solver.index in self._stuck or solver.overdue_s() > self.hang_s

    def _report_hung_solvers(self) -> None:
        status, alive = self.status, self._pool.alive
        hung = [solver.index for solver in alive if self._is_hung(solver)]
        # Beside a stopped process, the others may only be waiting for a lock that it holds.
        hung = [index for index in hung if self._pool.solvers[index].is_stopped] or hung
        responsive = status.ready and len(hung) < len(alive)  # Else it can replace no solver.
        if (hung, responsive) != (list(status.hung), status.responsive):
            for index in sorted(set(hung) - set(status.hung) - self._stuck):
                pid = self._pool.solvers[index].pid
                log.warning("Solver %d (process %d) seems to hang", index, pid)
            status.hung[:], status.responsive = hung, responsive
            self.send_status()

    def _kill_if_hung(self, solver: SolverProcess) -> None:
        if solver.error is None and self._is_hung(solver):
            self.killed_last_solver = len(self._pool.alive) == 1
            solver.kill("has not stopped in time" if solver.index in self._stuck else "hung")

    def _update_count(self, done_count: int) -> None:
        if done_count > self.progress.done_count:
            self.progress.done_count, self._uncounted = done_count, 0

    def _busy_s(self, solver: int) -> float:
        if not self.status.ready:
            return math.inf
        return self.step_s(solver) if solver in self.status.solvers else 0.0

    def _share_cores(self) -> None:
        members, mine = self._view.members, self._job.member.cores
        threads = cores.threads_for_each(sum(m.solvers for m in members if m.cores == mine))
        if threads != self._threads:
            self._threads = threads
            log.info("Each solver has %d thread%s", threads, "s" * (threads > 1))
            self._pool.send_all(SetThreads(threads))

    def _on_steps_done(self, solver: int, report: StepsDone) -> None:
        done = Spans(report.iterations)
        self._done.add(done)
        self._uncounted += len(done)
        self._held.get(solver, Spans()).remove(done)
        self._last_reports[solver] = report
        reports = self._last_reports
        living = [reports[each.index] for each in self._pool.alive if each.index in reports]
        rate = statistics.fmean(each.merge_rate for each in living or [report])
        self.totals = SolverTotals(
            len(self._pool.alive),
            self.totals.steps + len(done),
            sum(each.staleness_sum for each in self._last_reports.values()),
            sum(each.waited_s for each in self._last_reports.values()),
            max((each.max_staleness for each in living), default=None),
            rate,
            rate * (buffer.solvers if (buffer := self._mode.buffer) else 1),
        )
        step_report = StepReport(
            solver=solver,
            done=encode_spans(done),
            step_s=report.step_s,
            unmerged=encode_spans(Spans(report.unmerged)),
        )
        self.send(RankMessage(step_report=step_report))

    def _send_to_rank(self, rank: int, message: LeaderMessage) -> None:
        if rank != self._job.rank:
            self._job.send(rank, message.SerializeToString())
        elif not message.HasField("event"):
            self._on_leader_message(message)

    def _on_leader_message(self, message: LeaderMessage) -> None:
        self._update_count(message.progress.done_count)
        run_number = self.progress.run_number
        merge_progress(self.progress, message.progress)
        if self.progress.run_number != run_number:
            self._send_order()
        self._done.add(message.done)
        self._done.remove([range(self.progress.done_below)])
        match message.WhichOneof("body"):
            case "lease" if message.lease.solver in self.status.solvers:
                self._held[message.lease.solver].add(message.lease.iterations)
                for span in message.lease.iterations:
                    self._pool.solvers[message.lease.solver].send(
                        Steps(range(span.start, span.stop))
                    )
            case "stop_reason" if not self.status.ready:  # The others would wait for it.
                words = "The job ended before this rank was ready to train."
                self.fail(ClusterError(f"{words} {message.stop_reason.failure}".rstrip()))
            case "stop_reason":
                self.stop_reason = message.stop_reason
                self.status.stop_reason.CopyFrom(message.stop_reason)
            case "history":
                self._history_server.on_request(
                    message.history, self._busy_s(message.history.solver)
                )
            case "kill":
                self._kill_if_hung(self._pool.solvers[message.kill])
            case "may_leave":
                self.may_leave = True
            case "event":
                self._sinks.emit(json.loads(message.event), leading=False)
            case "state" if self._pieces is not None:
                self._pieces += message.state.piece
                if len(self._pieces) < message.state.total_bytes:
                    self.send(RankMessage(state_offset=len(self._pieces)))
                else:
                    self._state, self._pieces = bytes(self._pieces), None
        self._job.notify()

    def _show(self, event: Event) -> None:
        self._caffe_log.emit(event)
        self._sinks.emit(event, leading=not self.progress.was_finished)


def _describe_change(before: View, after: View) -> list[Event]:
    old, new = ({member.rank: member.host for member in view.members} for view in (before, after))
    left = [
        make_event("leave", rank=rank, host=old[rank], reason=after.departures.get(rank, ""))
        for rank in sorted(old.keys() - new.keys())
    ]
    return left + [make_event("join", rank=r, host=new[r]) for r in sorted(new.keys() - old.keys())]
