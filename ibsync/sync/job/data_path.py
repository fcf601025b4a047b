"""What a job needs of the path by which its weights or gradients travel."""

import time
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence

from ibsync.cluster.cluster import Cluster
from ibsync.cluster.control_pb2 import View
from ibsync.cluster.rendezvous.server import JoinTerms
from ibsync.monitor.sample import Sample, SolverTotals

# Sends to the leader's data path, or from it. What is on its way is lost when the view changes.
Send = Callable[[int, bytes], None]


class DataPath:
    """A data path. The defaults suit one that has nothing in flight between steps."""

    takeover = ""  # What the log adds when a rank has gone.
    thawed = 0  # A bit for each frozen tensor that the path has come to hold. The job sets them.

    @abstractmethod
    async def open(self, cluster: Cluster) -> str:
        """Open this rank's end, and return the endpoint by which the others reach it.

        If the job then fails to start, `close` may be followed by another `open`.
        """

    @abstractmethod
    def start(self, cluster: Cluster, send: Send) -> None:
        """Begin, now that every member's endpoint is known."""

    @property
    @abstractmethod
    def join_terms(self) -> JoinTerms | str:
        """What a rank needs to join later, or why none can."""

    @abstractmethod
    def silent_s(self) -> Mapping[int, float] | None:
        """How long each rank has not answered. With None the cluster uses its own heartbeats."""

    def on_view(self, view: View) -> None:
        """Follow a new view. The first comes right after `start`."""

    def on_payload(self, sender: int, payload: bytes) -> None:
        """Take what another rank's data path, or this one, has sent in this view."""

    def on_solvers(self, solvers: int) -> None:
        """Take note of how many solvers are alive in the whole job."""

    def is_ready(self, view: View) -> bool:
        """Whether this rank can begin to train. Raises once it is clear that it never will."""
        return True

    @property
    def last_ticket(self) -> int:
        """That of this rank's last merge."""
        return 0

    def is_settled(self, ticket: int | None = None) -> bool:
        """Whether this rank's changes, up to a ticket or else all, have reached their owners."""
        return True

    def is_drained(self) -> bool:
        """Whether every rank has what this rank owns."""
        return True

    def mark_positions(self) -> None:
        """Take note of what this rank owns now. It holds for the present view."""

    def has_delivered_marked(self) -> bool:
        """Whether every rank has at least what was marked."""
        return True

    def save(self, spans: Sequence[tuple[int, int]]) -> Callable[[], None]:
        """Copy these spans of the weights. Return a function that makes them the job's again."""
        return lambda: None

    def checksum(self, start: int, end: int) -> int:
        """Of this span of the weights, as a load's fill has it. It runs on a thread."""
        return 0

    def publish_alone(self, start: int, end: int) -> None:
        """In a job of one rank: make a fill the first thing that a joiner gets of this span."""

    def retire(self) -> None:
        """Take no more changes from other ranks."""

    def digest(self) -> bytes:
        """A digest of the weights that the path holds. It may take long, and runs on a thread."""
        return b""

    def sample(self, totals: SolverTotals) -> Sample:
        """The path's counters. Safe on any thread, until `close`."""
        return Sample(time.monotonic(), [], totals, {})

    def close(self) -> None:
        """Close this rank's end. A second call does nothing."""
