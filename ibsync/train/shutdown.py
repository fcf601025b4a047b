"""Stops a rank's solvers, at the job's end or after a failure, without losing their weights."""

import asyncio
import dataclasses
import logging
import signal
from pathlib import Path

from ibsync.caffe.solver.snapshot import diverged_prefix, emergency_prefix
from ibsync.caffe.solver.snapshot_order import Run
from ibsync.errors import DivergedError, IBSyncError
from ibsync.sync.job.job import Job
from ibsync.train.agent import RankAgent
from ibsync.train.modes import Mode
from ibsync.train.pool import SolverProcess, WorkerPool
from ibsync.train.protocol.messages import Finish, SnapshotTemplate, Stop, WriteEmergencySnapshot
from ibsync.train.protocol.request import Request
from ibsync.train.scheduler.coordinator import STOPPING_S
from ibsync.train.train_pb2 import StopReason
from ibsync.train.worker import snapshots
from ibsync.train.worker.processes import INTERRUPT_SIGNAL

log = logging.getLogger("ibsync")

_INTERRUPTED_S = 2.0  # From a solver's interruption to its kill, if its weights are not needed.


class Shutdown:
    """Stops the solvers, kills those that hang, and has an emergency snapshot written."""

    def __init__(
        self,
        request: Request,
        job: Job,
        agent: RankAgent,
        pool: WorkerPool,
        mode: Mode,
        run: Run,
        template: SnapshotTemplate | None,
    ) -> None:
        """`template` is None if the buffer is not kept current."""
        self._request, self._job, self._agent, self._pool = request, job, agent, pool
        self._run, self._template = run, template
        self._mode = mode

    async def finish_solvers(self) -> None:
        """Have the solvers hand over their last changes, as the job ends or this rank leaves."""
        agent, pool = self._agent, self._pool
        if agent.stop_reason != StopReason():
            pool.send_all(Stop(drop_steps=True, whole_job=agent.stop_reason is not None))
        agent.refuse_leases()
        alive = 0
        watchdog = asyncio.create_task(self._kill_stuck_solvers(can_ask_leader=True))
        try:
            while alive != len(pool.alive):  # One that died in mid-merge has told no engine of it.
                alive = len(pool.alive)
                await pool.call_all(Finish())
        finally:
            watchdog.cancel()
            agent.report_stuck([])
        if agent.leader:
            agent.leader.coordinator.on_lead_solver_lost()
        agent.send_status()

    async def leave_and_save(self, error: Exception, *, to_rejoin: bool) -> Path | None:
        """Leave the job after a failure, and write an emergency snapshot.

        Return its state's path, or None if there is nothing to save or it cannot be written.
        With `to_rejoin` the job stays open for `Job.suspend`, and even the first weights are saved.
        """
        job, agent, pool = self._job, self._agent, self._pool
        job.fail(error)
        agent.detach()
        pool.send_all(Stop(drop_steps=True, whole_job=False))
        self._mode.abandon_step()
        if to_rejoin:
            self._mode.path.close()
        else:
            await job.close(f"it failed: {error}")
        if agent.killed_last_solver:
            return None
        watchdog = asyncio.create_task(self._kill_stuck_solvers(can_ask_leader=False))
        solvers = pool.alive
        try:
            calls = [solver.call(Finish()) for solver in solvers]
            replies = await asyncio.gather(*calls, return_exceptions=True)
        finally:
            watchdog.cancel()
        iteration = min(agent.iteration, self._request.config.param.max_iter)
        if iteration <= agent.progress.first and not to_rejoin:
            return None
        stopped = [each for each, reply in zip(solvers, replies, strict=True) if reply is None]
        # Weights that have led to divergence are not what an unattended resume should take.
        name = diverged_prefix if isinstance(error, DivergedError) else emergency_prefix
        prefix = name(self._request.config.snapshot_prefix, job.rank)
        return await self._save(stopped, WriteEmergencySnapshot(iteration, agent.done, prefix))

    async def _save(
        self, solvers: list[SolverProcess], call: WriteEmergencySnapshot
    ) -> Path | None:
        job, config = self._job, self._request.config
        for solver in solvers:
            try:
                return await solver.call(call)
            except IBSyncError as error:
                log.error("%s", error)
        if (buffer := self._mode.buffer) is None or self._template is None:
            return None
        log.info("No solver can write a snapshot, so this one holds no history")
        run = dataclasses.replace(
            self._run, number=self._agent.progress.run_number, epoch=job.view.epoch
        )
        # The write blocks the loop, which could then not act on a SIGINT.
        asyncio.get_running_loop().remove_signal_handler(signal.SIGINT)
        try:
            return snapshots.write_from_buffer(config, buffer, self._template, run, call)
        except IBSyncError as error:
            log.error("%s", error)
            return None

    async def _kill_stuck_solvers(self, can_ask_leader: bool) -> None:
        """Interrupt solvers that do not stop in time, and kill those that still do not."""
        agent, pool = self._agent, self._pool
        slowest_s = max((agent.step_s(each.index) for each in pool.alive), default=0)
        while True:  # In sync mode, one that has waited for a stuck solver may get stuck itself.
            await asyncio.sleep(STOPPING_S + 3 * slowest_s)
            stuck = [s for s in pool.alive if s.has_pending_call and not s.is_waiting]
            await self._end_stuck(stuck, can_ask_leader)

    async def _end_stuck(self, stuck: list[SolverProcess], can_ask_leader: bool) -> None:
        agent, pool = self._agent, self._pool
        for solver in stuck:
            log.warning("Waiting for solver %d (process %d) to stop", solver.index, solver.pid)
            solver.signal(INTERRUPT_SIGNAL)
        only_they_have_weights = len(stuck) == len(pool.alive) and self._template is None
        if only_they_have_weights and can_ask_leader:  # It knows whether another rank has them.
            agent.report_stuck(stuck)
            return
        await asyncio.sleep(agent.hang_s if only_they_have_weights else _INTERRUPTED_S)
        for solver in stuck:
            if solver.has_pending_call:
                solver.kill("has not stopped in time")
