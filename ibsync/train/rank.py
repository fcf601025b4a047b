"""One rank of `ib-train`, from starting its solvers to its exit status."""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import logging
import signal
import time
from collections.abc import Callable
from pathlib import Path

from ibsync.caffe.caffe_pb2 import SolverParameter
from ibsync.caffe.solver import snapshot
from ibsync.caffe.solver.checks import require_extras
from ibsync.config.devices import choose_devices
from ibsync.config.launch import LaunchConfig
from ibsync.errors import ClusterError, CutOffError, IBSyncError, InputError
from ibsync.monitor.caffe_log import CaffeLog
from ibsync.monitor.events import describe_rank, make_event
from ibsync.monitor.glog import queued_log
from ibsync.monitor.monitor import Monitor
from ibsync.monitor.sample import Sample
from ibsync.monitor.sinks import Sinks
from ibsync.sync.job.job import Job
from ibsync.train import outcome
from ibsync.train.agent import RankAgent
from ibsync.train.gpu_count import count_gpus
from ibsync.train.modes import Mode, make_mode
from ibsync.train.pool import WorkerPool
from ibsync.train.protocol.messages import (
    Digest,
)
from ibsync.train.protocol.request import Request
from ibsync.train.scheduler.coordinator import Coordinator, Schedule
from ibsync.train.shutdown import Shutdown
from ibsync.train.signal_queue import SignalQueue
from ibsync.train.signals import SignalHandler
from ibsync.train.startup import FINISHED, Startup
from ibsync.train.train_pb2 import Outcome, StopReason
from ibsync.train.worker.worker import Worker

log = logging.getLogger("ibsync")

# A solver is reported as hung after this many peer timeouts, and killed after as many again.
_HANG_TIMEOUTS = 3
_FOLDER_POLL_S = 2.0


@dataclasses.dataclass(frozen=True)
class _Pause:
    """What a rank that has lost its job keeps, in order to start again and rejoin."""

    launch: LaunchConfig
    state: Path  # Its emergency snapshot.
    cause: str
    advice: str  # For the error, if it gives up.


def run_rank(
    request: Request, launch: LaunchConfig, on_start: Callable[[], None] = lambda: None
) -> int:
    """Train, and return the exit status. The process must have no other thread yet."""
    require_extras(request.config)
    wants_gpu = request.config.param.solver_mode == SolverParameter.GPU
    devices = choose_devices(request.devices, wants_gpu, count_gpus(), launch)
    _check_snapshot_folder(request, launch)
    log.info("Solvers: %s", ", ".join(f"{index} on {name}" for index, name in enumerate(devices)))
    pause = None
    with SignalQueue() as signals:
        while True:
            pool = _fork_solvers(request, launch, devices)
            with queued_log():
                result = asyncio.run(_run(request, launch, pool, on_start, pause, signals))
            if isinstance(result, int):
                return result
            pause, launch = result, result.launch
            # The folder may also have a later snapshot, of a side that went on for a while.
            in_folder = snapshot.is_beside(pause.state, request.config.snapshot_prefix)
            named = None if in_folder else pause.state
            request = dataclasses.replace(request, snapshot=named, resume_latest=in_folder)
            gc.collect()  # The new solvers are not to inherit the old buffer.


def _fork_solvers(request: Request, launch: LaunchConfig, devices: list[str]) -> WorkerPool:
    return WorkerPool(
        len(devices),
        lambda index, *links: Worker(request, devices, index, *links).run(),
        [launch.listener] if launch.listener else [],
    )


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
    request: Request,
    launch: LaunchConfig,
    pool: WorkerPool,
    on_start: Callable[[], None],
    pause: _Pause | None,
    signals: SignalQueue,
) -> int | _Pause:
    try:
        mode = make_mode(request, launch, pool)
        with contextlib.closing(Sinks(request.sinks)) as sinks:
            return await Rank(request, launch, pool, mode, sinks, on_start, pause).run(signals)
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
        pause: _Pause | None,
    ) -> None:
        """`pause` is given to a rank that has lost its job, and starts again."""
        self._pause = pause
        self._request, self._param = request, request.config.param
        self._pool, self._mode, self._on_start = pool, mode, on_start
        self._job = Job(launch, request.settings, mode.path)
        self._hang_s = _HANG_TIMEOUTS * request.settings.peer_timeout
        self._agent = RankAgent(
            self._job,
            pool,
            mode,
            sinks,
            CaffeLog(self._param.display),
            self._make_coordinator,
            self._hang_s,
        )
        self._startup = Startup(request, launch, self._job, self._agent, pool, mode)
        self._monitor: Monitor | None = None
        self._signals: SignalHandler

    async def run(self, queue: SignalQueue) -> int | _Pause:
        """Train, and return the exit status, or what this rank needs in order to rejoin."""
        await self._pool.open(self._agent)
        main = asyncio.create_task(self._main())
        ticker = asyncio.create_task(self._agent.tick_forever())
        self._signals = signals = SignalHandler(
            self._request, self._job, self._agent, self._pool, main.cancel
        )
        reason = "it left."
        try:
            with queue.delivering(signals.on_signal):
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
            if signals.received:  # For the next start, if this one ends in a pause.
                queue.put(signals.received)

    def _make_coordinator(self, rank: int) -> Coordinator:
        param, request = self._param, self._request
        tests = param.test_interval if request.config.test_nets else 0
        least = request.settings.min_ranks
        schedule = Schedule(param.max_iter, tests, param.snapshot, least, self._hang_s)
        return self._mode.coordinator(schedule, rank, time.monotonic())

    async def _main(self) -> int | _Pause:
        try:
            shutdown = await self._start()
        except IBSyncError as error:
            return await self._on_failed_start(error)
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
            return await self._on_failure(error, shutdown)
        if ended is None:
            log.info("This rank has handed over its work, and the job goes on")
            return 128 + signal.SIGTERM
        return outcome.report(*ended)

    async def _start(self) -> Shutdown:
        """Start. A paused rank stops waiting if the job's last snapshot appears in its folder."""
        starting = asyncio.create_task(self._startup.run())
        try:
            while self._pause and not (await asyncio.wait([starting], timeout=_FOLDER_POLL_S))[0]:
                if not self._job.view.members and await self._is_finished():
                    raise ClusterError("The job has ended without this rank.")
            return await starting
        finally:
            starting.cancel()
            await asyncio.wait([starting])

    async def _is_finished(self) -> bool:
        return await asyncio.to_thread(self._startup.is_finished)

    async def _on_failed_start(self, error: IBSyncError) -> int | _Pause:
        if isinstance(error, ClusterError) and await self._is_finished():
            log.warning("%s", error)
            log.warning(FINISHED)
            return 0
        if self._pause is None:
            raise error
        if isinstance(error, CutOffError):
            return dataclasses.replace(self._pause, launch=await self._job.suspend())
        raise type(error)(f"{self._pause.cause} {error} {self._pause.advice}") from None

    async def _on_failure(self, error: Exception, shutdown: Shutdown) -> _Pause:
        """Write an emergency snapshot. Pause if this rank may find its job again, or else raise."""
        self._stop_monitor()
        request, stop_reason = self._request, self._agent.stop_reason
        # A job that is being stopped has nothing to go on with.
        is_stopping = self._signals.received or stop_reason not in (None, StopReason())
        timeout_s = request.settings.rejoin_timeout
        to_rejoin = isinstance(error, CutOffError) and timeout_s > 0 and not is_stopping
        saved = await shutdown.leave_and_save(error, to_rejoin=to_rejoin)
        if saved is None or not isinstance(error, IBSyncError):
            raise error
        advice = outcome.describe_saved(error, saved, request.config.snapshot_prefix, stop_reason)
        if not to_rejoin or not self._pool.alive:
            raise type(error)(f"{error} {advice}") from None
        log.warning(
            "%s This rank's weights are saved in %s. It pauses, and for up to %g s tries to rejoin "
            "the job or to form it again",
            *(error, saved, timeout_s),
        )
        return _Pause(await self._job.suspend(), saved, str(error), advice)

    async def _train(self, shutdown: Shutdown) -> tuple[Outcome, str] | None:
        """Return the job's outcome and the weights' digest, or None if this rank has left."""
        job, agent = self._job, self._agent

        def is_decided() -> bool:
            return agent.stop_reason is not None or agent.may_leave

        await job.until(lambda: is_decided() or (agent.status.leaving and self._mode.can_idle))
        is_let_go = agent.may_leave and agent.stop_reason is None
        await job.guard(shutdown.finish_solvers())
        log.info("This rank took %d of the job's steps", agent.totals.steps)
        await job.until(is_decided)
        if (is_let_go or agent.stop_reason is None) and await self._hand_over():
            return None
        stop_reason = agent.stop_reason
        assert stop_reason is not None
        if not stop_reason.failure:
            agent.report_digests(await job.guard(self._mode.final_digests()))
        await job.converge()
        self._stop_monitor()
        digest = await job.guard(self._pool.call_first(Digest()))
        size = self._startup.batch_size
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
