"""The leader's sum of what the ranks report: their stage, their steps and their solvers."""

import functools
import operator

from ibsync.cluster.control_pb2 import View
from ibsync.errors import ClusterError
from ibsync.sync.job.delivery import DeliveryRounds
from ibsync.sync.job_pb2 import HASHED, Load, Report, Summary


class StatusAggregator:
    """Turns the ranks' reports into summaries.

    Holds for one view. Every rank reports again in the next, so a new leader needs no past.
    """

    def __init__(self, view: View, steps_so_far: int) -> None:
        self._ranks = {member.rank for member in view.members}
        self._reports: dict[int, Report] = {}
        self._steps_so_far = steps_so_far
        self._departed_steps: int | None = None
        self._sent: dict[int, Summary] = {}
        self._load_id = 0
        self._last_loader: int | None = None
        self._deliveries = DeliveryRounds()

    def find_loaded_state(self) -> tuple[int, int] | None:
        """The rank whose loaded state the job takes, and its size. None until all have reported.

        It is the rank that loaded last, or else any that has one.
        """
        if not self._ranks <= self._reports.keys():
            return None
        sizes = {rank: self._reports[rank].loaded_bytes for rank in self._ranks}
        chosen = min(sizes, key=lambda rank: (not sizes[rank], rank != self._last_loader, rank))
        return chosen, sizes[chosen]

    def add(self, rank: int, report: Report) -> bool:
        """Return whether the news is more than a count of steps."""
        last, self._reports[rank] = self._reports.get(rank), report
        return last is None or _urgent_part(last) != _urgent_part(report)

    def news(self) -> dict[int, Summary]:
        """The summaries that have changed, by rank. There are none until all have reported."""
        if not self._ranks <= self._reports.keys():
            return {}
        reports = [self._reports[rank] for rank in self._ranks]
        stage = min(report.stage for report in reports)
        if stage == HASHED and len({report.digest for report in reports}) > 1:
            raise ClusterError(
                "The ranks ended with different weights. Suspect faulty memory or a network that "
                "corrupts datagrams; otherwise this is a bug in ibsync."
            )
        steps = sum(report.steps for report in reports)
        if self._departed_steps is None:
            self._departed_steps = max(0, self._steps_so_far - steps)
        steps += self._departed_steps
        solvers = sum(report.solvers for report in reports)
        resumed_steps = max(report.resumed_steps for report in reports)
        load = self._choose_load(reports)
        granted = all(report.fenced == self._load_id for report in reports)
        filled = granted and all(report.filled == self._load_id for report in reports)
        masks = (int.from_bytes(report.thawed, "little") for report in reports)
        thawed = mask_bytes(functools.reduce(operator.or_, masks))
        deliveries = self._deliveries.summarize(
            {rank: report.delivery for rank, report in self._reports.items()}
        )
        summaries = {
            rank: Summary(
                stage=stage,
                other_steps=steps - report.steps,
                solvers=solvers,
                resumed_steps=resumed_steps,
                load=load,
                load_granted=granted,
                load_filled=filled,
                thawed=thawed,
                delivery=deliveries[rank],
            )
            for rank, report in self._reports.items()
        }
        changed = {rank: each for rank, each in summaries.items() if self._sent.get(rank) != each}
        self._sent = summaries
        return changed

    def _choose_load(self, reports: list[Report]) -> Load | None:
        """The load under way, or else the one that comes from the rank with the fewest so far."""
        wanted = {report.load.id: report.load for report in reports if report.load.id}
        if self._load_id not in wanted:
            self._load_id = min(wanted, key=lambda each: (each % (1 << 32), each), default=0)
            self._last_loader = self._load_id >> 32 if self._load_id else self._last_loader
        return wanted.get(self._load_id)


def mask_bytes(mask: int) -> bytes:
    return mask.to_bytes((mask.bit_length() + 7) // 8, "little")


def _urgent_part(report: Report) -> tuple[object, ...]:
    loading = report.load.id, report.fenced, report.filled
    return report.stage, report.solvers, loading, report.delivery
