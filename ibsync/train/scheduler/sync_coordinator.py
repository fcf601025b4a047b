"""Follows a job in sync mode, whose solvers run every iteration together and need no leases."""

from ibsync.train.scheduler.coordinator import Coordinator, SolverId
from ibsync.train.train_pb2 import StepReport


class SyncCoordinator(Coordinator):
    """A coordinator that only counts steps, and decides on stops, leaves and hung solvers."""

    @property
    def solver_steps(self) -> int:
        return self.progress.solver_steps

    def on_step_report(self, rank: int, step_report: StepReport, now: float) -> None:
        self.progress.solver_steps += sum(each.stop - each.start for each in step_report.done)
        super().on_step_report(rank, step_report, now)

    def _update_count(self) -> None:
        # A rank that has joined knows only of the later steps.
        self._done.add([range(max((each.stop for each in self._done), default=0))])
        super()._update_count()

    def _parallelism(self) -> int:
        return 1

    def _lease(self, solver: SolverId) -> None:
        pass
