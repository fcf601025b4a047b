"""All that a rank of `ib-train` does differently in async and in sync mode."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable

from ibsync.caffe.solver.snapshot_order import Run
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.monitor.sample import Sample
from ibsync.sync.allreduce.path import AllReducePath
from ibsync.sync.engines.path import EnginePath
from ibsync.sync.job.data_path import DataPath
from ibsync.sync.job.job import Job
from ibsync.sync.merge.advice import RateAdvice
from ibsync.sync.merge.rate import Weights
from ibsync.train.pool import SolverDiedError, WorkerPool
from ibsync.train.protocol.messages import (
    AttachBuffer,
    Digest,
    ExportState,
    IsCurrent,
    JoinersWaiting,
    JoinGroup,
    RegroupReply,
    TrainTogether,
)
from ibsync.train.protocol.request import Request
from ibsync.train.scheduler.coordinator import Coordinator
from ibsync.train.scheduler.sync_coordinator import SyncCoordinator
from ibsync.train.train_pb2 import RunProgress
from ibsync.train.worker.sync_stepping import ABORT_SIGNAL

log = logging.getLogger("ibsync")


class Mode(ABC):
    """A mode's data path and coordinator, and how a rank's solvers are joined to them."""

    path: DataPath
    coordinator: type[Coordinator]
    shared_work: str  # What solvers divide among themselves, for the log.
    can_idle: bool  # Whether a solver that takes no more steps still gets the job's last weights.

    def prepare(self, floats: int, first: Callable[[], Weights]) -> None:  # noqa: B027
        """Take the size of the weights, and what gives them if this rank is the source."""

    @abstractmethod
    async def export_state(self) -> bytes:
        """On the leader: return what the control plane must bring to a rank that starts."""

    @abstractmethod
    async def attach(self, job: Job, state: bytes | None, run: Run, progress: RunProgress) -> int:
        """Give the solvers the job's weights, and but on the source the leader's `state`.

        Return how many solvers share an iteration.
        """

    @property
    def buffer(self) -> _native.Buffer | None:
        """Where the rank's own process can read the current weights, if anywhere."""
        return None

    def begin_training(self) -> None:  # noqa: B027
        """Start solvers that need no leases."""

    def regroup(self, job: Job, solver: int, check_in: bytes) -> None:  # noqa: B027
        """Answer a solver's `Regroup`."""

    def remove_solver(self, solver: int) -> None:  # noqa: B027
        """Keep the other solvers from waiting for this one."""

    def on_sample(self, last: Sample, now: Sample) -> None:  # noqa: B027
        """Give advice from the monitor's counters."""

    def abandon_step(self) -> None:  # noqa: B027
        """After a failure, end the solvers' waits for others that will never come."""

    async def final_digests(self) -> dict[int, str]:
        """Return each solver's digest, unless the data path compares the weights itself."""
        return {}


def make_mode(request: Request, launch: LaunchConfig, pool: WorkerPool) -> Mode:
    """Return the mode that `--mode` names."""
    if request.settings.mode == "sync":
        return SyncMode(request.settings, pool)
    return AsyncMode(request, launch, pool)


class AsyncMode(Mode):
    """Async mode: solvers merge into the rank's flat buffer."""

    path: EnginePath
    coordinator = Coordinator
    shared_work = "iterations"
    can_idle = True

    def __init__(self, request: Request, launch: LaunchConfig, pool: WorkerPool) -> None:
        self.path = EnginePath(launch, request.settings, shared=True)
        self._pool = pool
        # A solver that is alone for good merges nothing, so only it has the weights.
        self._merges = not (launch.alone and len(pool.solvers) == 1)
        self._advice = RateAdvice() if request.settings.merge == "adaptive" else None

    def prepare(self, floats: int, first: Callable[[], Weights]) -> None:
        self.path.set_weights(floats, first)

    async def export_state(self) -> bytes:
        return await self._pool.call_first(ExportState())

    async def attach(self, job: Job, state: bytes | None, run: Run, progress: RunProgress) -> int:
        states = [state] * len(self._pool.solvers)
        if state is None and len(states) > 1:
            states[1:] = [await self.export_state()] * (len(states) - 1)
        self._pool.share_fds(self.path.buffer.fds)
        before = sum(member.solvers for member in job.view.members if member.rank < job.rank)
        calls = [
            solver.call(AttachBuffer(state, run, before + solver.index, self._merges))
            for solver, state in zip(self._pool.solvers, states, strict=True)
        ]
        await asyncio.gather(*calls)
        return 1

    @property
    def buffer(self) -> _native.Buffer | None:
        return self.path.buffer if self._merges else None

    def on_sample(self, last: Sample, now: Sample) -> None:
        if self._advice:
            self._advice.consider(last, now)


class SyncMode(Mode):
    """Sync mode: solvers average their gradients in a group of their own."""

    path: AllReducePath
    coordinator = SyncCoordinator
    shared_work = "batches"
    can_idle = False

    def __init__(self, settings: Settings, pool: WorkerPool) -> None:
        self.path = AllReducePath(
            len(pool.solvers),
            settings,
            self.abandon_step,
            lambda waiting: pool.send_all(JoinersWaiting(waiting)),
            heartbeats=True,
        )
        self._pool = pool
        self._regrouping: dict[int, asyncio.Task[None]] = {}

    async def export_state(self) -> bytes:
        return b""  # It travels through the group, with the weights of the same step.

    async def attach(self, job: Job, state: bytes | None, run: Run, progress: RunProgress) -> int:
        start = progress.first, progress.next_test, progress.next_snapshot
        call = JoinGroup(run, self.path.place, job.rank, *start)
        size, transport = (await asyncio.gather(*(s.call(call) for s in self._pool.solvers)))[0]
        log.info("Gradients are averaged: %s", transport)
        return size

    def begin_training(self) -> None:
        self._pool.send_all(TrainTogether())

    def regroup(self, job: Job, solver: int, check_in: bytes) -> None:
        async def answer() -> None:
            try:
                job.check()
                reply = RegroupReply(await job.guard(self.path.regroup(solver, check_in)))
            except Exception as error:
                job.fail(error)
                reply = RegroupReply(b"", "The rank has left the job.")
            self._pool.solvers[solver].send(reply)

        self._regrouping[solver] = asyncio.create_task(answer())

    def remove_solver(self, solver: int) -> None:
        if task := self._regrouping.pop(solver, None):
            task.cancel()
        self.path.remove_solver(solver)

    def abandon_step(self) -> None:
        self._pool.signal_all(ABORT_SIGNAL)

    async def final_digests(self) -> dict[int, str]:
        digests = {}
        for solver in self._pool.alive:
            with contextlib.suppress(SolverDiedError):
                if await solver.call(IsCurrent()):
                    digests[solver.index] = await solver.call(Digest())
        return digests
