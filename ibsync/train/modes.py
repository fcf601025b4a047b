"""All that a rank of `ib-train` does differently in async and in sync mode."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from ibsync.caffe.solver.snapshot_order import Run
from ibsync.config.launch import LaunchConfig
from ibsync.engine import _native
from ibsync.monitor.sample import Sample
from ibsync.sync.allreduce.fixed_group import AllReducePath
from ibsync.sync.engines.path import EnginePath
from ibsync.sync.job.data_path import DataPath
from ibsync.sync.job.job import Job
from ibsync.sync.merge.advice import StalenessAdvice
from ibsync.sync.merge.policy import (
    FREE_LAG_STEPS,
    LOOK_AHEAD_STEPS,
    RAMP_STEPS,
    SAFE_LAG_STEPS,
    Weights,
)
from ibsync.train.pool import SolverDiedError, WorkerPool
from ibsync.train.protocol.messages import (
    AttachBuffer,
    Digest,
    JoinGroup,
    OpenConnector,
)
from ibsync.train.protocol.request import Request
from ibsync.train.scheduler.coordinator import Coordinator
from ibsync.train.scheduler.sync_coordinator import SyncCoordinator
from ibsync.train.worker.sync_stepping import ABORT_SIGNAL

log = logging.getLogger("ibsync")


class Mode(ABC):
    """A mode's data path and coordinator, and how a rank's solvers are joined to them."""

    path: DataPath
    coordinator: type[Coordinator]
    # A solver is reported as hung after this many peer timeouts, and killed after as many again.
    hang_timeouts: int
    needs_every_solver: bool  # Then each takes every step, and the loss of one ends the job.

    @abstractmethod
    def prepare(self, floats: int, first: Callable[[], Weights]) -> None:
        """Take the size of the weights, and what gives them if this rank is the source."""

    @abstractmethod
    async def attach(self, job: Job, states: Sequence[bytes | None], run: Run, first: int) -> None:
        """Give each solver its state and the job's weights. `first` is the first iteration."""

    @property
    def buffer(self) -> _native.Buffer | None:
        """Where the rank's own process can read the current weights, if anywhere."""
        return None

    def log_start(self) -> None:  # noqa: B027
        """Say what the mode changes in the solver's update."""

    def on_sample(self, last: Sample, now: Sample) -> None:  # noqa: B027
        """Give advice from the monitor's counters."""

    def abandon_step(self) -> None:  # noqa: B027
        """After a failure, end the solvers' waits for others that will never come."""

    async def final_digests(self) -> dict[int, str]:
        """Return each solver's digest, unless the data path compares the weights itself."""
        return {}


def make_mode(request: Request, launch: LaunchConfig, pool: WorkerPool) -> Mode:
    """Return the mode that `--mode` names."""
    return SyncMode(pool) if request.settings.mode == "sync" else AsyncMode(request, launch, pool)


class AsyncMode(Mode):
    """Async mode: solvers merge into the rank's flat buffer."""

    path: EnginePath
    coordinator = Coordinator
    hang_timeouts = 3
    needs_every_solver = False

    def __init__(self, request: Request, launch: LaunchConfig, pool: WorkerPool) -> None:
        self.path = EnginePath(launch, request.settings)
        self._param, self._pool = request.config.param, pool
        # A solver that is alone for good merges nothing, so only it has the weights.
        self._merges = not (launch.alone and len(pool.solvers) == 1)
        self._advice = StalenessAdvice() if request.settings.merge == "adaptive" else None

    def prepare(self, floats: int, first: Callable[[], Weights]) -> None:
        self.path.set_weights(floats, first)

    async def attach(self, job: Job, states: Sequence[bytes | None], run: Run, first: int) -> None:
        self._pool.share_fds(self.path.buffer.fds)
        before = _solvers_before(job)
        calls = [
            solver.call(AttachBuffer(state, run, before + solver.index, self._merges))
            for solver, state in zip(self._pool.solvers, states, strict=True)
        ]
        await asyncio.gather(*calls)

    @property
    def buffer(self) -> _native.Buffer | None:
        return self.path.buffer if self._merges else None

    def log_start(self) -> None:
        if self._advice and self._merges:
            momentum = self._param.type == "SGD" and self._param.momentum
            log.info(
                "While N solvers train, N > 1, --merge adaptive ramps the rate from 1/N up to "
                "iteration %d, holds it below %d / (N x (1 + staleness) - %d), and looks %d "
                "steps ahead%s",
                *(RAMP_STEPS, SAFE_LAG_STEPS, FREE_LAG_STEPS, LOOK_AHEAD_STEPS),
                ". It makes the momentum Nesterov's" if momentum else "",
            )

    def on_sample(self, last: Sample, now: Sample) -> None:
        if self._advice:
            self._advice.consider(self.path.buffer.solvers, last, now)


class SyncMode(Mode):
    """Sync mode: solvers average their gradients in a group of their own."""

    path: AllReducePath
    coordinator = SyncCoordinator
    hang_timeouts = 30
    needs_every_solver = True

    def __init__(self, pool: WorkerPool) -> None:
        self.path = AllReducePath(self._open_connectors, heartbeats=True)
        self._pool = pool

    def prepare(self, floats: int, first: Callable[[], Weights]) -> None:
        """Do nothing, as the first weights travel through the group."""

    async def attach(self, job: Job, states: Sequence[bytes | None], run: Run, first: int) -> None:
        before = _solvers_before(job)
        calls = [
            solver.call(JoinGroup(state, run, before + solver.index, self.path.addresses, first))
            for solver, state in zip(self._pool.solvers, states, strict=True)
        ]
        log.info("Gradients are averaged: %s", (await asyncio.gather(*calls))[0])

    def abandon_step(self) -> None:
        self._pool.signal_all(ABORT_SIGNAL)

    async def final_digests(self) -> dict[int, str]:
        digests = {}
        for solver in self._pool.alive:
            with contextlib.suppress(SolverDiedError):
                digests[solver.index] = await solver.call(Digest())
        return digests

    async def _open_connectors(self, host: str, rank: int) -> list[bytes]:
        calls = [
            solver.call(OpenConnector(host, f"solver {solver.index} of rank {rank}"))
            for solver in self._pool.solvers
        ]
        return list(await asyncio.gather(*calls))


def _solvers_before(job: Job) -> int:
    return sum(member.solvers for member in job.view.members if member.rank < job.rank)
