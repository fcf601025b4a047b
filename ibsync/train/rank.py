"""One rank of `ib-train`, from starting its solvers to its exit status."""

import asyncio
import contextlib
import functools
import logging
import signal
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from ibsync.caffe.caffe_pb2 import SolverParameter
from ibsync.caffe.solver import snapshot
from ibsync.caffe.solver.snapshot_order import Run
from ibsync.config.devices import choose_devices
from ibsync.config.launch import LaunchConfig
from ibsync.errors import ChannelError, ClusterError, DivergedError, IBSyncError, InputError
from ibsync.monitor.caffe_log import CaffeLog
from ibsync.monitor.events import FORMAT_VERSION, describe_rank, make_event
from ibsync.monitor.monitor import Monitor
from ibsync.monitor.sample import Sample
from ibsync.monitor.sinks import Sinks
from ibsync.sync.job.job import Job
from ibsync.train import cores
from ibsync.train.agent import RankAgent
from ibsync.train.modes import Mode, make_mode
from ibsync.train.pool import WorkerPool
from ibsync.train.protocol.messages import BuildResult, SetThreads, Stop
from ibsync.train.protocol.request import Request
from ibsync.train.protocol.spans import Spans
from ibsync.train.scheduler.coordinator import Coordinator, Schedule
from ibsync.train.shutdown import Shutdown
from ibsync.train.train_pb2 import Outcome, RankMessage, RankStatus, RunProgress, StopReason
from ibsync.train.worker import worker
from ibsync.train.worker.processes import JOB_SIGNALS

log = logging.getLogger("ibsync")

# A terminal and a launcher may each pass the same Ctrl-C on.
_SAME_SIGNAL_S = 1.0


def run_rank(
    request: Request, launch: LaunchConfig, on_start: Callable[[], None] = lambda: None
) -> int:
    """Train, and return the exit status. The process must have no other thread yet."""
    wants_gpu = request.config.param.solver_mode == SolverParameter.GPU
    devices = choose_devices(request.devices, wants_gpu, torch.cuda.device_count(), launch)
    _check_snapshot_folder(request, launch)
    log.info("Solvers: %s", ", ".join(f"{index} on {name}" for index, name in enumerate(devices)))
    pool = WorkerPool(
        len(devices),
        lambda index, *links: worker.serve(request, devices, index, *links),
        [launch.listener] if launch.listener else [],
    )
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
        self._launch, self._pool, self._mode, self._on_start = launch, pool, mode, on_start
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
        self._snapshot_run: Run
        self._shutdown: Shutdown
        self._batch_size = 0  # Of one solver.
        self._iteration_size = 0
        self._monitor: Monitor | None = None
        self._main_task: asyncio.Task[int]
        self._signal, self._signalled_at = 0, 0.0

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        await self._pool.open(self._agent)
        self._main_task = asyncio.create_task(self._main())
        ticker = asyncio.create_task(self._agent.tick_forever())
        for number in JOB_SIGNALS:
            loop.add_signal_handler(number, self._on_signal, number)
        reason = "it left."
        try:
            return await self._main_task
        except asyncio.CancelledError:
            reason = "it was stopped."
            return 128 + self._signal
        except IBSyncError as error:
            reason = f"it failed: {error}"
            raise
        finally:
            ticker.cancel()
            self._stop_monitor()
            await self._job.close(reason)
            for number in JOB_SIGNALS:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_IGN)

    def _make_coordinator(self, rank: int) -> Coordinator:
        param, request = self._param, self._request
        tests = param.test_interval if request.config.test_nets else 0
        schedule = Schedule(param.max_iter, tests, param.snapshot, request.min_ranks, self._hang_s)
        return self._mode.coordinator(schedule, rank, time.monotonic())

    def _on_signal(self, number: int) -> None:
        status, now = self._agent.status, time.monotonic()
        effect = self._request.signal_effects.get(number, "leave")
        if effect in ("snapshot", "none"):
            if status.ready and effect == "snapshot":
                log.info("%s: asking for a snapshot", signal.Signals(number).name)
                self._agent.send(RankMessage(snapshot=True))
            return
        first, again = not self._signal, now > self._signalled_at + _SAME_SIGNAL_S
        if first:
            self._signal, self._signalled_at = number, now
        if not status.ready or (not first and again and number == signal.SIGINT):
            self._main_task.cancel()
        elif first and self._agent.stop_reason is not None:
            log.info("The job is ending already. A second SIGINT stops this rank at once")
            self._pool.send_all(Stop(drop_steps=False))
        elif first:
            if effect == "stop" or self._mode.needs_every_solver:
                log.info("Writing a snapshot and stopping. A second SIGINT stops at once")
                self._agent.request_stop(StopReason(signal=number))
            else:
                log.info("SIGTERM: leaving the job")
                status.leaving = True
                self._agent.send_status()
            self._job.notify()

    async def _main(self) -> int:
        await self._start()
        try:
            ended = await self._train()
        except DivergedError:
            raise  # A resumed run would start from the weights that led there.
        except Exception as error:
            self._stop_monitor()
            saved = await self._shutdown.leave_and_save(error)
            if saved is None or not isinstance(error, IBSyncError):
                raise
            raise type(error)(f"{error} {self._describe_saved(error, saved)}") from None
        if ended is None:
            log.info("This rank has handed over its work, and the job goes on")
            return 128 + signal.SIGTERM
        return _report_outcome(*ended)

    async def _train(self) -> tuple[Outcome, str] | None:
        """Return the job's outcome and the weights' digest, or None if this rank has left."""
        job, agent = self._job, self._agent
        await job.until(lambda: agent.stop_reason is not None or agent.status.leaving)
        await job.guard(self._shutdown.finish_solvers())
        log.info("This rank took %d of the job's steps", agent.totals.steps)
        await job.until(lambda: agent.stop_reason is not None or agent.may_leave)
        if agent.stop_reason is None:
            await job.hand_over()
            job.check()
            return None
        if not agent.stop_reason.failure:
            agent.status.digests.update(await job.guard(self._mode.final_digests()))
            agent.send_status()
        await job.converge()
        self._stop_monitor()
        digest = await job.guard(self._pool.call_first("digest"))
        outcome = Outcome.FromString(await job.conclude(lambda: self._close_run(digest)))
        return outcome, digest

    def _describe_saved(self, error: IBSyncError, state: Path) -> str:
        """Name the emergency snapshot. Batch scripts requeue a job that says how to resume."""
        words = f"This rank's weights are saved in {state}."
        interrupted = (
            isinstance(error, ClusterError | ChannelError)
            and self._agent.stop_reason != StopReason()
        )
        if (
            interrupted
            and state.parent == snapshot.paths(self._request.config.snapshot_prefix, 0).state.parent
        ):
            words += " Unless other ranks go on, resume with --snapshot latest."
        return words

    async def _start(self) -> None:
        job, agent, pool = self._job, self._agent, self._pool
        is_first = self._launch.server is None
        description = await job.guard(self._build(is_first))
        await job.start(agent, description, cores.machine_tag())
        state = None
        if not is_first:
            await job.until(lambda: agent.state is not None)
            state, agent.state = agent.state, None
        await job.guard(self._attach(state))
        self._monitor = Monitor(
            lambda: self._mode.path.sample(agent.totals),
            functools.partial(asyncio.get_running_loop().call_soon_threadsafe, self._on_sample),  # type: ignore[arg-type]
        )
        self._log_start()
        self._on_start()
        agent.status.ready = True
        agent.status.solvers.extend(solver.index for solver in pool.alive)
        agent.send_status()

    async def _build(self, is_first: bool) -> dict[str, str]:
        """Have the solvers build their nets. Return what must be the same on all ranks."""
        request, param, solvers = self._request, self._param, self._pool.solvers
        self._pool.send_all(
            SetThreads(cores.threads_for_each(len(solvers) * self._launch.local_size))
        )
        calls = [solver.call("build", is_first and not solver.index) for solver in solvers]
        built: BuildResult = (await asyncio.gather(*calls))[0]
        self._batch_size = built.batch_size
        if is_first:
            first = built.first_iteration
            done = self._resumed_iterations(built)
            next_test = first if first or param.test_initialization else 1
            run = await asyncio.to_thread(snapshot.begin_run, request.config.snapshot_prefix)
            self._snapshot_run = run
            progress = RunProgress(
                first=len(done),
                done_below=0 if done.first().start else done.first().stop,
                done_count=len(done),
                next_test=next_test,
                next_snapshot=first + 1,
                run_id=run.id,
                run_number=run.number,
            )
            self._agent.begin_run(progress, list(done))
        description = request.config.describe()
        description |= {f"the shape of {name}": shape for name, shape in built.blobs.items()}
        description["--min-ranks"] = str(request.min_ranks)
        self._mode.prepare(built)
        return description

    def _resumed_iterations(self, built: BuildResult) -> Spans:
        """Return the iterations that this run leaves out, as the snapshot has done them."""
        first, max_iter = built.first_iteration, self._param.max_iter
        # In sync mode an iteration reads other batches, and none can be left out.
        if built.done is None or first >= max_iter or self._mode.needs_every_solver:
            return Spans([range(first)])
        return Spans(range(each.start, min(each.stop, max_iter)) for each in built.done)

    async def _attach(self, state: bytes | None) -> None:
        job, agent, solvers = self._job, self._agent, self._pool.solvers
        states = [state] * len(solvers)
        if state is None and len(solvers) > 1:
            states[1:] = [await solvers[0].call("export_state")] * (len(solvers) - 1)
        if state is not None:  # Its folder may be another than rank 0's.
            prefix, progress = self._request.config.snapshot_prefix, agent.progress
            self._snapshot_run = await asyncio.to_thread(
                snapshot.begin_run, prefix, progress.run_id, progress.run_number
            )
        run, mode = self._snapshot_run, self._mode
        await mode.attach(job, states, run, agent.progress.first)
        position = await solvers[0].call("export_position") if mode.buffer else None
        self._shutdown = Shutdown(self._request, job, agent, self._pool, mode, run, position)
        everyone = sum(member.solvers for member in job.view.members)
        self._iteration_size = self._batch_size * (everyone if mode.needs_every_solver else 1)

    def _log_start(self) -> None:
        config, settings, job = self._request.config, self._request.settings, self._job
        solvers = sum(member.solvers for member in job.view.members)
        log.info("Solving %s", config.name)
        log.info("Learning Rate Policy: %s", self._param.lr_policy)
        log.info(
            "The job has %d solver%s. An iteration is one step of %s of them, on a batch of %d",
            *(solvers, "s" * (solvers > 1), "all" if self._mode.needs_every_solver else "any"),
            self._iteration_size,
        )
        self._mode.log_start()
        log.info("Start training")
        if job.rank == 0:
            event = make_event(
                "start",
                version=FORMAT_VERSION,
                name=config.name,
                iteration=self._agent.progress.first,
                max_iter=self._param.max_iter,
                batch_size=self._iteration_size,
                mode=settings.mode,
                ranks=len(job.view.members),
                solvers=solvers,
            )
            self._agent.send_event(event)

    def _on_sample(self, last: Sample, now: Sample) -> None:
        job, agent = self._job, self._agent
        if self._monitor and job.error is None:
            host = job.member.host
            agent.send_event(describe_rank(job.rank, host, self._batch_size, last, now))
            if agent.leader:
                iteration = agent.leader.coordinator.iteration
                agent.send_event(make_event("progress", iteration=iteration))
            self._mode.on_sample(last, now)

    def _stop_monitor(self) -> None:
        if monitor := self._monitor:
            self._monitor = None
            monitor.stop()

    async def _close_run(self, digest: str) -> bytes:
        job, agent = self._job, self._agent
        assert agent.leader and agent.stop_reason is not None
        coordinator = agent.leader.coordinator
        await job.until(lambda: coordinator.has_all_states)
        if error := _compare_digests(coordinator.statuses):
            job.abort(error)
            raise error
        iteration, progress = coordinator.iteration, coordinator.progress
        await job.guard(
            self._pool.call_first("close_run", iteration, agent.stop_reason != StopReason())
        )
        images = (iteration - progress.first) * self._iteration_size
        rate = images / max(progress.training_s - progress.testing_s, 1e-9)
        event = make_event("end", iteration=iteration, images_per_s=round(rate, 2), digest=digest)
        agent.send_event(event)
        outcome = Outcome(stop_reason=agent.stop_reason, images_per_s=rate)
        return outcome.SerializeToString()


def _compare_digests(statuses: Mapping[int, RankStatus]) -> ClusterError | None:
    """Return an error that names two solvers whose final weights differ, if there are such."""
    names: dict[str, str] = {}
    for rank in sorted(statuses):
        for index, digest in sorted(statuses[rank].digests.items()):
            names.setdefault(digest, f"solver {index} of rank {rank}")
    if len(names) <= 1:
        return None
    first, second, *_ = names.values()
    return ClusterError(
        f"The solvers ended with different weights: {second} differs from {first}. Suspect a "
        "layer that changes its own blobs, faulty memory or a network that corrupts data; "
        "otherwise this is a bug in ibsync."
    )


def _report_outcome(outcome: Outcome, digest: str) -> int:
    """Log how the job ended, and return the exit status."""
    stopped = outcome.stop_reason != StopReason()
    log.info("Optimization %s", "stopped early." if stopped else "Done.")
    log.info("Throughput: %.1f images/s", outcome.images_per_s)
    if outcome.stop_reason.failure:
        raise ClusterError(
            f"{outcome.stop_reason.failure} A snapshot has been written; resume with "
            "--snapshot latest."
        )
    log.info("Weights digest: %s", digest)
    return 128 + outcome.stop_reason.signal if stopped else 0
