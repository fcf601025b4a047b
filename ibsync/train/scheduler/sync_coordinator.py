"""The leader's part in sync mode, where every solver runs every iteration.

The chief stands for them all: what is leased to it is leased to each, and what it has done is done.
"""

from ibsync.train.protocol.messages import Hurry, Snapshot
from ibsync.train.protocol.spans import Spans
from ibsync.train.scheduler.coordinator import STOPPING_S, Coordinator, Schedule, SolverId
from ibsync.train.train_pb2 import Ending, Lease, Order, Progress


class SyncCoordinator(Coordinator):
    def __init__(self, schedule: Schedule, rank: int, now: float) -> None:
        super().__init__(schedule, rank, now)
        self._wish: Ending | None = None  # To stop, once all have done what they hold.
        self._wished_at: float | None = None

    def on_view(self, ranks: set[int]) -> None:
        if self._ranks or self._rank:
            self._end(Ending(failure="In sync mode every rank is needed, and one has gone."))
        super().on_view(ranks)

    def tick(self, now: float) -> None:
        super().tick(now)
        if self._wish is not None and self.ending is None:
            self._end_if_stuck(now)

    def _end_if_stuck(self, now: float) -> None:
        """End without the leased steps if a solver holds them up, so as to write a snapshot."""
        self._wished_at = self._wished_at or now
        step_s = self._holders[chief].step_s if (chief := self._chief()) in self._holders else 0.0
        waited_s = now - max(self._wished_at, self._progress_at)
        if waited_s > STOPPING_S + 3 * step_s and not self._owes(Snapshot):
            self._end(Ending(failure="A solver did not finish its step when the job was to stop."))

    def _count(self, rank: int, progress: Progress) -> None:
        if (rank, progress.solver) == (self._rank, 0):
            super()._count(rank, progress)

    def _parallelism(self) -> int:
        return 1

    def _lease(self, solver: SolverId) -> None:
        if solver == self._chief() and self._wish is None:
            super()._lease(solver)

    def _grant(self, solver: SolverId, iterations: range) -> None:
        super()._grant(solver, iterations)
        for rank, index in self._holders.keys() - {solver}:
            lease = Lease(solver=index, iterations=Spans([iterations]).encode())
            self._order(rank, Order(lease=lease))

    def _end(self, ending: Ending) -> None:
        if not ending.signal or not self._begun:
            super()._end(ending)
        elif self._wish is None:
            self._wish = ending
            self.outbox.append(Hurry(drop_steps=False))

    def _end_if_done(self) -> bool:
        if self._wish is not None and not any(each.held for each in self._holders.values()):
            super()._end(self._wish)
        return super()._end_if_done()
