"""Takes a rank from its forked solvers to a member of the job that is ready to train."""

import asyncio
import dataclasses
import logging

from ibsync.caffe.solver import snapshot
from ibsync.caffe.solver.snapshot_order import Run
from ibsync.config.launch import LaunchConfig
from ibsync.monitor.events import FORMAT_VERSION, make_event
from ibsync.sync.job.job import Job
from ibsync.sync.merge.context import Weights
from ibsync.train import cores
from ibsync.train.agent import RankAgent
from ibsync.train.modes import Mode
from ibsync.train.pool import WorkerPool
from ibsync.train.protocol.messages import (
    Build,
    ExportTemplate,
    SetThreads,
)
from ibsync.train.protocol.request import Request
from ibsync.train.shutdown import Shutdown
from ibsync.train.start_state import find_latest, load_start_state

log = logging.getLogger("ibsync")

FINISHED = (
    "The latest snapshot is that of a finished job, so nothing is left to do. To train for longer, "
    "raise max_iter. To train anew, change snapshot_prefix, as with --set snapshot_prefix=PATH, or "
    "delete the snapshots on every machine"
)


class Startup:
    """Builds the nets, joins the job, and gives the solvers the job's weights and state."""

    def __init__(
        self,
        request: Request,
        launch: LaunchConfig,
        job: Job,
        agent: RankAgent,
        pool: WorkerPool,
        mode: Mode,
    ) -> None:
        self.batch_size = 0  # Of one solver.
        self._readers = 1  # The solvers that share an iteration.
        self._request, self._param, self._launch = request, request.config.param, launch
        self._job, self._agent, self._pool, self._mode = job, agent, pool, mode
        self._priority: tuple[int, ...] = ()
        self._run: Run

    async def run(self) -> Shutdown:
        """Start this rank, and return what will stop it."""
        job = self._job
        description = await job.guard(self._build())
        await job.start(self._agent, description, cores.machine_tag(), self._priority)
        state = await self._agent.receive_state() if job.rank else None
        return await job.guard(self._attach(state))

    def is_finished(self) -> bool:
        """Return whether this rank resumes from the last snapshot of a finished job."""
        folder = self._request.config.snapshot_prefix, self._param.max_iter
        return find_latest(self._request) is not None and snapshot.is_finished(*folder)

    def log_start(self) -> None:
        """Log the job's settings, and on rank 0 send the start event."""
        config, settings, job = self._request.config, self._request.settings, self._job
        solvers = sum(member.solvers for member in job.view.members)
        iteration_size = self.batch_size * self._readers
        if job.rank and self._priority:
            log.info("This rank has taken the job's weights and state in place of its own")
        log.info("Solving %s", config.name)
        log.info("Learning Rate Policy: %s", self._param.lr_policy)
        log.info(
            "The job has %d solver%s. An iteration is one step of %s of them, on a batch of %d",
            *(solvers, "s" * (solvers > 1), "all" if settings.mode == "sync" else "any"),
            iteration_size,
        )
        if self._agent.progress.was_finished:
            log.warning(FINISHED)
        log.info("Start training")
        if job.rank == 0:
            event = make_event(
                "start",
                version=FORMAT_VERSION,
                name=config.name,
                iteration=self._agent.progress.first,
                max_iter=self._param.max_iter,
                batch_size=iteration_size,
                mode=settings.mode,
                ranks=len(job.view.members),
                solvers=solvers,
            )
            self._agent.send_event(event)

    async def _build(self) -> dict[str, str]:
        """Have the solvers build their nets. Return what must be the same on all ranks."""
        request, solvers = self._request, self._pool.solvers
        self._pool.send_all(
            SetThreads(cores.threads_for_each(len(solvers) * self._launch.local_size))
        )
        built = (await asyncio.gather(*(solver.call(Build()) for solver in solvers)))[0]
        self.batch_size = built.batch_size
        description = request.config.describe()
        description |= {f"the shape of {name}": shape for name, shape in built.blobs.items()}
        await self._resume_if_restarted(description)
        start = await load_start_state(self._request, self._launch, solvers[0])
        self._agent.start_state = start
        if start:
            self._priority, self._run = start.priority, start.run
        self._mode.prepare(built.floats, self._first_weights)
        return description

    async def _resume_if_restarted(self, description: dict[str, str]) -> None:
        """Keep a restarted server from training over what the others have done without it."""
        launch = self._launch
        if launch.clients is None or launch.suspension or self._request.resume_latest:
            return
        if memory := await self._job.find_memory(description):
            log.warning(
                "This server did not see its last job end, so it goes on as with --snapshot "
                "latest. To train anew, stop it, make sure that %s is deleted, and start it again",
                memory,
            )
            self._request = dataclasses.replace(self._request, resume_latest=True)

    def _first_weights(self) -> Weights:
        assert self._agent.start_state
        return self._agent.start_state.weights

    async def _attach(self, state: bytes | None) -> Shutdown:
        job, agent, solvers = self._job, self._agent, self._pool.solvers
        if state is not None:  # Its folder may be another than rank 0's.
            prefix, progress = self._request.config.snapshot_prefix, agent.progress
            self._run = await asyncio.to_thread(
                snapshot.begin_run, prefix, progress.run_id, progress.run_number
            )
            agent.raise_run_number(self._run.number)
        run, mode = self._run, self._mode
        self._readers = await mode.attach(job, state, run, agent.progress)
        template = await solvers[0].call(ExportTemplate()) if mode.buffer else None
        return Shutdown(self._request, job, agent, self._pool, mode, run, template)
