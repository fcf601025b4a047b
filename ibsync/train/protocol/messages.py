"""The messages between a rank and its solver processes, over a socket pair for each."""

import pickle
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from ibsync.caffe.solver.snapshot_order import Run
from ibsync.errors import IBSyncError, InputError
from ibsync.monitor.events import Event
from ibsync.sync.merge.context import Weights
from ibsync.train.train_pb2 import Span

if TYPE_CHECKING:
    from ibsync.caffe.net.weights import Layout
    from ibsync.collectives.transport.connector import Place

HEADER_BYTES = 8

_Result_co = TypeVar("_Result_co", covariant=True)

# Tasks, which a solver does in order.


@dataclass(frozen=True)
class Steps:
    """Train on these iterations."""

    iterations: range


@dataclass(frozen=True)
class Test:
    """Run the test nets, and report their scores for this iteration."""

    iteration: int


@dataclass(frozen=True)
class Snapshot:
    """Write the snapshot that is due at this iteration."""

    iteration: int


class TrainTogether:
    """Sync mode: take steps with the other solvers, up to the last iteration or a `Stop`."""


class Call(Generic[_Result_co]):
    """A task whose result comes back in a `Reply`. A solver that has failed still does these."""


@dataclass(frozen=True)
class BuildResult:
    """The sizes of a solver's net."""

    floats: int
    blobs: dict[str, str]
    batch_size: int


class Build(Call[BuildResult]):
    """Build the nets."""


@dataclass(frozen=True)
class LoadResult:
    """Where a run from a solver's state would start, or why none can."""

    weights: Weights
    first_iteration: int
    done: list[range] | None  # As `Solver.restored_done`.
    error: InputError | None


@dataclass(frozen=True)
class LoadStart(Call[LoadResult]):
    """Load the snapshot or else the weights, and with `proves_tests` open the test data."""

    state: Path | None
    weights: tuple[str, ...]
    proves_tests: bool


class ExportState(Call[bytes]):
    """Return `Solver.export_state`."""


@dataclass(frozen=True)
class SnapshotTemplate:
    """What a rank needs, besides its buffer, to write a snapshot with no solver."""

    layout: "Layout"
    position: bytes  # From `Solver.export_position`.


class ExportTemplate(Call[SnapshotTemplate]):
    """Return the solver's `SnapshotTemplate`."""


@dataclass(frozen=True)
class AttachBuffer(Call[None]):
    """Async mode: take the job's state, and its weights from the buffer that has been sent."""

    state: bytes | None
    run: Run
    number: int  # Among the solvers of all ranks.
    joinable: bool


@dataclass(frozen=True)
class JoinGroup(Call[tuple[int, str]]):
    """Sync mode: take the job's weights and state from the group. Return its size and transport."""

    run: Run
    place: "Place"
    rank: int
    first_iteration: int  # These three are as in `RunProgress`.
    next_test: int
    next_snapshot: int


class Finish(Call[None]):
    """Merge all that the solver has learnt."""


class Digest(Call[str]):
    """Take the weights on which the ranks have agreed, and return their digest."""


class IsCurrent(Call[bool]):
    """Sync mode: return whether the solver has taken the job's last step."""


@dataclass(frozen=True)
class CloseRun(Call[None]):
    """Do what Caffe does after its last iteration, or only the snapshot if the job was stopped."""

    iteration: int
    stopped: bool
    is_saved: bool  # The run has taken no step from a snapshot that it would write again.


@dataclass(frozen=True)
class WriteEmergencySnapshot(Call[Path | None]):
    """Follows `Finish`. Return the state's path, or None if all has been saved already."""

    iteration: int
    done: list[range]
    prefix: str


# Messages on which a solver acts at its next step or test batch.


@dataclass(frozen=True)
class SetThreads:
    """Compute on so many threads."""

    count: int


@dataclass(frozen=True)
class SetOrder:
    """The run's number and the view's, by which snapshots are ordered."""

    run_number: int
    epoch: int


@dataclass(frozen=True)
class Stop:
    """Skip tests, and with `drop_steps` all other work that is queued."""

    drop_steps: bool
    whole_job: bool  # Or else only this rank stops.


@dataclass(frozen=True)
class JoinersWaiting:
    """Sync mode: whether any solver waits to be admitted."""

    waiting: bool


@dataclass(frozen=True)
class RegroupReply:
    """Sync mode: the answer to a `Regroup`, or why there is none."""

    formation: bytes
    failure: str = ""


class SendHistory:
    """Report all finished steps, and send a `History`."""


@dataclass(frozen=True)
class SnapshotData:
    """The other solvers' histories, and the iterations that the snapshot is to list as done."""

    histories: list[bytes]
    done: list[range]


# Messages from a solver.


@dataclass(frozen=True)
class History:
    """A solver's history, from `Solver.export_history`."""

    encoded: bytes


@dataclass(frozen=True)
class CollectSnapshotData:
    """The lead solver is about to write a snapshot, and waits for `SnapshotData`."""

    max_histories: int = 0
    slowest_step_s: float = 0.0  # A solver with longer steps is not asked.
    timeout_s: float = 0.0
    others_train: bool = False  # Their steps must then be brought to this rank's buffer first.


@dataclass(frozen=True)
class Reply:
    """The result of the oldest `Call` that has none yet."""

    value: object


@dataclass(frozen=True)
class StepsDone:
    """The iterations done since the last such message, and the solver's counters."""

    iterations: list[range]
    step_s: float
    staleness_sum: int  # These two count from the start.
    waited_s: float
    max_staleness: int
    merge_rate: float
    unmerged: list[range]  # Of all that it has reported, those that wait for a later merge.


@dataclass(frozen=True)
class TaskDone:
    """A test or a snapshot has ended."""

    task: Test | Snapshot
    took_s: float


@dataclass(frozen=True)
class EventMessage:
    event: Event


@dataclass(frozen=True)
class LogMessage:
    record: dict[str, object]


@dataclass(frozen=True)
class Regroup:
    """Sync mode: the solver needs a new group, and waits for a `RegroupReply`."""

    check_in: bytes


@dataclass(frozen=True)
class GroupLeft:
    """Sync mode: the others must not wait for this solver. With a `failure`, none can go on."""

    failure: str


@dataclass(frozen=True)
class TaskFailed:
    """A task has raised. From now on the solver does only calls."""

    error: IBSyncError
    is_reply: bool


Task = Steps | Test | Snapshot | TrainTogether | Call[object]
RankToSolver = (
    Task | SetThreads | SetOrder | Stop | SendHistory | SnapshotData | JoinersWaiting | RegroupReply
)
GroupEvent = Regroup | GroupLeft
SolverEvent = StepsDone | TaskDone | EventMessage | GroupEvent | History | CollectSnapshotData
SolverToRank = SolverEvent | Reply | TaskFailed | LogMessage


def pack(message: RankToSolver | SolverToRank) -> bytes:
    """Return a message's bytes, after a header that gives their count."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(HEADER_BYTES, "little") + body


def body_bytes(header: bytes) -> int:
    """Return the size of the message that follows this header."""
    return int.from_bytes(header, "little")


def encode_spans(ranges: Iterable[range]) -> list[Span]:
    """Return ranges of iterations as they travel between ranks."""
    return [Span(start=each.start, stop=each.stop) for each in ranges]
