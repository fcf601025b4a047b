"""What a rank and its solver processes tell each other, over a socket pair of their own."""

import pickle
from dataclasses import dataclass
from typing import Any

from ibsync.errors import IBSyncError
from ibsync.monitor.events import Event
from ibsync.sync.merge.context import Weights

HEADER_BYTES = 8


def pack(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(HEADER_BYTES, "little") + body


def body_bytes(header: bytes) -> int:
    return int.from_bytes(header, "little")


# To a solver. It takes these up in order...


@dataclass(frozen=True)
class Steps:
    iterations: range


@dataclass(frozen=True)
class Test:
    iteration: int


@dataclass(frozen=True)
class Snapshot:
    iteration: int


@dataclass(frozen=True)
class Call:
    """Run a method of the worker, and send an `Reply`."""

    method: str
    arguments: tuple[Any, ...]


# ...and these at its next step or test batch.


@dataclass(frozen=True)
class SetThreads:
    count: int


@dataclass(frozen=True)
class SetEpoch:
    """The rank has installed a view with this number."""

    number: int


@dataclass(frozen=True)
class Stop:
    """The job is stopping: skip tests, and with `drop_steps` all other work that is queued."""

    drop_steps: bool


@dataclass(frozen=True)
class SendHistory:
    """Send a `History`."""


@dataclass(frozen=True)
class SnapshotData:
    histories: list[bytes]
    done: list[range]


# From a solver.


@dataclass(frozen=True)
class History:
    encoded: bytes


@dataclass(frozen=True)
class CollectSnapshotData:
    """The lead solver is writing a snapshot, and waits for `SnapshotData`."""

    max_count: int
    slowest_step_s: float
    timeout_s: float


@dataclass(frozen=True)
class Reply:
    value: Any


@dataclass(frozen=True)
class BuildResult:
    floats: int
    blobs: dict[str, str]
    batch_size: int
    first_iteration: int
    done: list[range] | None  # As `Solver.restored_done`.
    weights: Weights | None  # From the solver that gives the job its first.


@dataclass(frozen=True)
class StepsDone:
    iterations: list[range]
    step_s: float
    staleness_sum: int  # These two count from the start.
    waited_s: float
    max_staleness: int


@dataclass(frozen=True)
class TaskDone:
    task: Test | Snapshot
    took_s: float


@dataclass(frozen=True)
class EventMessage:
    event: Event


@dataclass(frozen=True)
class LogMessage:
    record: dict[str, Any]


@dataclass(frozen=True)
class GroupFailed:
    """In sync mode: the solvers' group has lost one, and this one can take no more steps."""

    reason: str


@dataclass(frozen=True)
class TaskFailed:
    """A task has raised. From now on the solver only answers calls."""

    error: IBSyncError
    is_reply: bool
