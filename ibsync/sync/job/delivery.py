"""The delivery barrier, after which every rank's buffer holds all that any rank had merged.

A checkpoint in mid-run needs it, since it lists other ranks' work as done. A rank asks for a
barrier, and the leader announces a round. Every rank waits until what it has merged so far has
reached its owners, with what compression had held back. Once all have, every owner waits until its
present positions have reached all ranks. Solvers train on meanwhile.

All of it is state in reports and summaries. A new view begins with no round, and ranks ask again.
"""

from collections.abc import Mapping

from ibsync.sync.job.data_path import DataPath
from ibsync.sync.job_pb2 import DeliveryReport, DeliverySummary


class DeliveryBarrier:
    """A rank's side of the barrier."""

    def __init__(self, path: DataPath) -> None:
        self._path = path
        self.passed = 0  # The last of this rank's requests that has been served.
        self._asked = 0
        self.on_view()

    def on_view(self) -> None:
        self._announced = DeliverySummary()
        self._ticket = self._settled = self._marked = self._delivered = 0

    def request(self) -> int:
        """Return the number that `passed` is to reach."""
        self._asked += 1
        return self._asked

    def report(self) -> DeliveryReport:
        wanted = self._asked if self._asked > self.passed else 0
        return DeliveryReport(wanted=wanted, settled=self._settled, delivered=self._delivered)

    def take_summary(self, summary: DeliverySummary) -> bool:
        """Return whether there is news."""
        if summary.round != self._announced.round:
            self._ticket = self._path.last_ticket
        self.passed = max(self.passed, summary.passed)
        is_new, self._announced = summary != self._announced, summary
        return is_new

    def advance(self) -> bool:
        """Take part in the announced round. Return True while that waits for the engines."""
        number = self._announced.round
        if self._settled != number:
            if not self._path.is_settled(self._ticket):
                return True
            self._settled = number
        if self._announced.is_settled and self._delivered != number:
            if self._marked != number:
                self._path.mark_positions()
                self._marked = number
            if not self._path.has_delivered_marked():
                return True
            self._delivered = number
        return False


class DeliveryRounds:
    """The leader's side of the barrier, for one view."""

    def __init__(self) -> None:
        self._round = 0
        self._serving: dict[int, int] = {}  # The requests that came before the round began.
        self._passed: dict[int, int] = {}

    def summarize(self, reports: Mapping[int, DeliveryReport]) -> dict[int, DeliverySummary]:
        """Return each rank's summary, given the last reports of all."""
        if all(each.delivered == self._round for each in reports.values()):
            self._passed |= self._serving
            self._serving = {
                rank: each.wanted
                for rank, each in reports.items()
                if each.wanted > self._passed.get(rank, 0)
            }
            self._round += bool(self._serving)
        is_settled = all(each.settled == self._round for each in reports.values())
        return {
            rank: DeliverySummary(
                round=self._round, is_settled=is_settled, passed=self._passed.get(rank, 0)
            )
            for rank in reports
        }
