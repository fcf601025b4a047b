"""One rank of `ib-train`, from starting its solvers to its exit status."""

import asyncio
import contextlib
import functools
import logging
import signal
import time
from collections.abc import Callable

import torch

from ibsync.caffe.caffe_pb2 import SolverParameter
from ibsync.caffe.solver import snapshot
from ibsync.caffe.solver.checks import require_extras
from ibsync.config.devices import choose_devices
from ibsync.config.launch import LaunchConfig
from ibsync.errors import ClusterError, IBSyncError, InputError
from ibsync.monitor.caffe_log import CaffeLog
from ibsync.monitor.events import describe_rank, make_event
from ibsync.monitor.glog import queued_log
from ibsync.monitor.monitor import Monitor
from ibsync.monitor.sample import Sample
from ibsync.monitor.sinks import Sinks
from ibsync.sync.job.job import Job
from ibsync.train import outcome
from ibsync.train.agent import RankAgent
from ibsync.train.modes import Mode, make_mode
from ibsync.train.pool import WorkerPool
from ibsync.train.protocol.messages import (
    Digest,
)
from ibsync.train.protocol.request import Request
from ibsync.train.scheduler.coordinator import Coordinator, Schedule
from ibsync.train.shutdown import Shutdown
from ibsync.train.signals import SignalHandler
from ibsync.train.startup import Startup
from ibsync.train.train_pb2 import Outcome
from ibsync.train.worker.worker import Worker

log = logging.getLogger("ibsync")


def run_rank(
    request: Request, launch: LaunchConfig, on_start: Callable[[], None] = lambda: None
) -> int:
    """Train, and return the exit status. The process must have no other thread yet."""
    require_extras(request.config)
    wants_gpu = request.config.param.solver_mode == SolverParameter.GPU
    devices = choose_devices(request.devices, wants_gpu, torch.cuda.device_count(), launch)
    _check_snapshot_folder(request, launch)
    log.info("Solvers: %s", ", ".join(f"{index} on {name}" for index, name in enumerate(devices)))
    pool = WorkerPool(
        len(devices),
        lambda index, *links: Worker(request, devices, index, *links).run(),
        [launch.listener] if launch.listener else [],
    )
    with queued_log():
        return asyncio.run(_run(request, launch, pool, on_start))


def _check_snapshot_folder(request: Request, launch: LaunchConfig) -> None:
    param = request.config.param
    if param.snapshot or param.snapshot_after_train:
        try:
            snapshot.check_writable(request.config.snapshot_prefix)
        except InputError as error:
            if launch.server is None:
                raise
            log.warning("This rank could not take over from rank 0. %s", error)


async def _run(
    request: Request, launch: LaunchConfig, pool: WorkerPool, on_start: Callable[[], None]
) -> int:
    try:
        mode = make_mode(request, launch, pool)
        with contextlib.closing(Sinks(request.sinks)) as sinks:
            return await Rank(request, launch, pool, mode, sinks, on_start).run()
    finally:
        await pool.close()


class Rank:
    """A rank's life cycle: start, train, and stop with a snapshot."""

    def __init__(
        self,
        request: Request,
        launch: LaunchConfig,
        pool: WorkerPool,
        mode: Mode,
        sinks: Sinks,
        on_start: Callable[[], None],
    ) -> None:
        self._request, self._param = request, request.config.param
        self._pool, self._mode, self._on_start = pool, mode, on_start
        self._job = Job(launch, request.settings, mode.path)
        self._hang_s = mode.hang_timeouts * request.settings.peer_timeout
        self._agent = RankAgent(
            self._job,
            pool,
            sinks,
            CaffeLog(self._param.display),
            self._make_coordinator,
            self._hang_s,
            needs_every_solver=mode.needs_every_solver,
        )
        self._startup = Startup(request, launch, self._job, self._agent, pool, mode)
        self._monitor: Monitor | None = None

    async def run(self) -> int:
        """Train, and return the exit status."""
        await self._pool.open(self._agent)
        main = asyncio.create_task(self._main())
        ticker = asyncio.create_task(self._agent.tick_forever())
        can_leave = not self._mode.needs_every_solver
        signals = SignalHandler(
            self._request, self._job, self._agent, self._pool, main.cancel, can_leave=can_leave
        )
        reason = "it left."
        try:
            return await main
        except asyncio.CancelledError:
            reason = "it was stopped."
            return 128 + signals.received
        except IBSyncError as error:
            reason = f"it failed: {error}"
            raise
        finally:
            ticker.cancel()
            self._stop_monitor()
            await self._job.close(reason)
            signals.close()

    def _make_coordinator(self, rank: int) -> Coordinator:
        param, request = self._param, self._request
        tests = param.test_interval if request.config.test_nets else 0
        least = request.settings.min_ranks
        schedule = Schedule(param.max_iter, tests, param.snapshot, least, self._hang_s)
        return self._mode.coordinator(schedule, rank, time.monotonic())

    async def _main(self) -> int:
        shutdown = await self._startup.run()
        self._monitor = Monitor(
            lambda: self._mode.path.sample(self._agent.totals),
            functools.partial(asyncio.get_running_loop().call_soon_threadsafe, self._on_sample),  # type: ignore[arg-type]
        )
        self._startup.log_start()
        self._on_start()
        self._agent.accept_leases()
        try:
            ended = await self._train(shutdown)
        except Exception as error:
            self._stop_monitor()
            saved = await shutdown.leave_and_save(error)
            if saved is None or not isinstance(error, IBSyncError):
                raise
            prefix = self._request.config.snapshot_prefix
            words = outcome.describe_saved(error, saved, prefix, self._agent.stop_reason)
            raise type(error)(f"{error} {words}") from None
        if ended is None:
            log.info("This rank has handed over its work, and the job goes on")
            return 128 + signal.SIGTERM
        return outcome.report(*ended)

    async def _train(self, shutdown: Shutdown) -> tuple[Outcome, str] | None:
        """Return the job's outcome and the weights' digest, or None if this rank has left."""
        job, agent = self._job, self._agent
        await job.until(lambda: agent.stop_reason is not None or agent.status.leaving)
        await job.guard(shutdown.finish_solvers())
        log.info("This rank took %d of the job's steps", agent.totals.steps)
        await job.until(lambda: agent.stop_reason is not None or agent.may_leave)
        if agent.stop_reason is None and await self._hand_over():
            return None
        stop_reason = agent.stop_reason
        assert stop_reason is not None
        if not stop_reason.failure:
            agent.report_digests(await job.guard(self._mode.final_digests()))
        await job.converge()
        self._stop_monitor()
        digest = await job.guard(self._pool.call_first(Digest()))
        size = self._startup.iteration_size
        result = await job.conclude(lambda: outcome.close_run(job, agent, self._pool, digest, size))
        return Outcome.FromString(result), digest

    async def _hand_over(self) -> bool:
        """Return True if the job goes on with this rank's work, False if this rank must end it."""
        job, agent = self._job, self._agent
        confirmed = await job.hand_over()
        job.check()
        if len(job.view.members) == 1:
            await job.until(lambda: agent.stop_reason is not None)
            return False
        # Its engines take no more deltas, so it cannot converge with other ranks.
        if agent.stop_reason is not None:
            raise ClusterError("The job began to end while this rank was leaving it.")
        if not confirmed:
            raise ClusterError("This rank is leaving, but the others have not confirmed its work.")
        return True

    def _on_sample(self, last: Sample, now: Sample) -> None:
        job, agent = self._job, self._agent
        if self._monitor and job.error is None:
            host = job.member.host
            agent.send_event(describe_rank(job.rank, host, self._startup.batch_size, last, now))
            if agent.leader:
                iteration = agent.leader.coordinator.iteration
                agent.send_event(make_event("progress", iteration=iteration))
            self._mode.on_sample(last, now)

    def _stop_monitor(self) -> None:
        if monitor := self._monitor:
            self._monitor = None
            monitor.stop()
