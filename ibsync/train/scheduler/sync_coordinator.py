"""Leases iterations in sync mode, where every solver runs every iteration.

What is leased to the lead solver is leased to all, and only its steps are counted.
"""

from ibsync.train.protocol.messages import Snapshot, Stop, encode_spans
from ibsync.train.scheduler.coordinator import STOPPING_S, Coordinator, Schedule, SolverId
from ibsync.train.train_pb2 import LeaderMessage, Lease, StepReport, StopReason


class SyncCoordinator(Coordinator):
    """A coordinator that gives all solvers the same leases, and stops when one goes."""

    def __init__(self, schedule: Schedule, rank: int, now: float) -> None:
        super().__init__(schedule, rank, now)
        self._requested_stop: StopReason | None = (
            None  # To stop, once all have done what they hold.
        )
        self._requested_at: float | None = None

    def on_view(self, ranks: set[int]) -> None:
        if self._ranks or self._rank:
            self._end(StopReason(failure="In sync mode every rank is needed, and one has gone."))
        super().on_view(ranks)

    def tick(self, now: float) -> None:
        super().tick(now)
        if self._requested_stop is not None and self.stop_reason is None:
            self._end_if_stuck(now)

    def _end_if_stuck(self, now: float) -> None:
        """End without the leased steps if a solver holds them up, so as to write a snapshot."""
        self._requested_at = self._requested_at or now
        step_s = (
            self._leaseholders[lead_solver].step_s
            if (lead_solver := self._lead_solver()) in self._leaseholders
            else 0.0
        )
        waited_s = now - max(self._requested_at, self._progress_at)
        if waited_s > STOPPING_S + 3 * step_s and not self._is_pending(Snapshot):
            self._end(
                StopReason(failure="A solver did not finish its step when the job was to stop.")
            )

    def _count(self, rank: int, step_report: StepReport) -> None:
        if (rank, step_report.solver) == (self._rank, 0):
            super()._count(rank, step_report)

    def _parallelism(self) -> int:
        return 1

    def _lease(self, solver: SolverId) -> None:
        if solver == self._lead_solver() and self._requested_stop is None:
            super()._lease(solver)

    def _grant(self, solver: SolverId, iterations: range) -> None:
        super()._grant(solver, iterations)
        for rank, index in self._leaseholders.keys() - {solver}:
            lease = Lease(solver=index, iterations=encode_spans([iterations]))
            self._send(rank, LeaderMessage(lease=lease))

    def _end(self, stop_reason: StopReason) -> None:
        if not stop_reason.signal or not self._begun:
            super()._end(stop_reason)
        elif self._requested_stop is None:
            self._requested_stop = stop_reason
            self.outbox.append(Stop(drop_steps=False))

    def _end_if_done(self) -> bool:
        if self._requested_stop is not None and not any(
            each.held for each in self._leaseholders.values()
        ):
            super()._end(self._requested_stop)
        return super()._end_if_done()
