"""A rank's counters at one moment. All of them count from the start."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

LOW_RATE = 0.5  # Under this merge rate, solvers wait for each merge by choice.


@dataclass(frozen=True)
class RailSample:
    """The counters of one rail's engine and device."""

    adapter: str
    chunks: int
    engine: Mapping[str, int]
    device: Mapping[str, int]  # The adapter's own, which other programs' traffic moves too.

    @property
    def cycles(self) -> float:
        return self.engine["chunks_exchanged"] / max(1, self.chunks)


@dataclass(frozen=True)
class SolverTotals:
    """The counters of a rank's solvers, summed."""

    solvers: int = 0
    steps: int = 0
    staleness_sum: int = 0
    waited_s: float = 0.0
    max_staleness: int | None = None  # No sum: the highest bound in force, once one is known.
    merge_rate: float = 1.0  # No sum: the mean share of their changes that they hand over now.
    effective_solvers: float = 1.0  # That rate times the job's solvers.


@dataclass(frozen=True)
class Sample:
    """All of a rank's counters at one moment."""

    time_s: float  # Of the monotonic clock.
    rails: Sequence[RailSample]
    totals: SolverTotals
    silent_s: Mapping[int, float]  # By rank: how long since its engine last answered.
    round_trip_s: Mapping[int, float] = field(default_factory=dict)  # By rank.

    def staleness_since(self, last: "Sample") -> float:
        steps = self.totals.steps - last.totals.steps
        return (self.totals.staleness_sum - last.totals.staleness_sum) / max(1, steps)

    def waiting_share_since(self, last: "Sample") -> float:
        """Return the share of the solvers' time that was spent at the staleness bound."""
        available_s = (self.time_s - last.time_s) * self.totals.solvers
        return min(1.0, (self.totals.waited_s - last.totals.waited_s) / max(available_s, 1e-9))
