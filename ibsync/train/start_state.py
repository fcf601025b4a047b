"""The state that a rank brings to a job that forms, and how far advanced it is.

No rank knows before the rendezvous whether the job will start from its state. So each that might
be the source loads what it has, and a file that cannot be loaded is an error only on the source.
"""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import Path

from ibsync.caffe.caffe_pb2 import SnapshotOrder
from ibsync.caffe.solver import snapshot, snapshot_order
from ibsync.caffe.solver.snapshot_order import Run
from ibsync.config.launch import LaunchConfig
from ibsync.errors import InputError
from ibsync.sync.job.spans import Spans
from ibsync.sync.merge.policy import Weights
from ibsync.train.pool import SolverProcess
from ibsync.train.protocol.messages import LoadResult, LoadStart
from ibsync.train.protocol.request import Request
from ibsync.train.train_pb2 import RunProgress

log = logging.getLogger("ibsync")

_UNUSABLE, _FIRST_WEIGHTS, _SNAPSHOT = range(3)


@dataclass(frozen=True)
class StartState:
    """What a rank's first solver has loaded, and the run that would begin from it."""

    priority: tuple[int, ...]  # The rank with the highest is the source.
    weights: Weights
    run: Run
    progress: RunProgress
    done: list[range]  # The iterations that the run leaves out.
    error: InputError | None


async def load_start_state(
    request: Request, launch: LaunchConfig, solver: SolverProcess
) -> StartState | None:
    """Have a solver load the snapshot or the weights. Return None if this rank brings neither."""
    prefix, param = request.config.snapshot_prefix, request.config.param
    is_client = launch.server is not None and not launch.suspension
    if is_client and (launch.rank is not None or not request.resume_latest):
        return None
    state = request.snapshot
    if request.resume_latest and not (state := await _find_latest(prefix)) and is_client:
        return None
    order = (snapshot_order.read(state) if state else None) or SnapshotOrder()
    proves_tests = not is_client and not launch.suspension
    loaded = await solver.call(LoadStart(state, request.weights, proves_tests))
    level = _SNAPSHOT if state else _FIRST_WEIGHTS
    if loaded.error:
        # A job that runs may just have deleted the latest snapshot.
        is_latest = request.resume_latest and state is not None
        may_join = bool(launch.peers) or (is_latest and launch.rank is None and not launch.alone)
        if not may_join and not launch.suspension:
            raise loaded.error
        log.warning("The job cannot start from this rank's state. %s", loaded.error)
        level = _SNAPSHOT if is_latest else _UNUSABLE  # Rather fail than go back to an older one.
    first, done = loaded.first_iteration, _resumed_iterations(request, loaded)
    run = await asyncio.to_thread(snapshot.begin_run, prefix, None, order.run_number + 1)
    is_regular = request.resume_latest and state is not None and not order.emergency
    progress = RunProgress(
        first=len(done),
        done_below=0 if done.first().start else done.first().stop,
        done_count=len(done),
        next_test=first if first or param.test_initialization else 1,
        next_snapshot=first + 1,
        run_id=run.id,
        run_number=run.number,
        was_finished=is_regular and not loaded.error and first >= param.max_iter,
    )
    priority = level, *snapshot_order.across_folders(order, first)
    return StartState(priority, loaded.weights, run, progress, list(done), loaded.error)


async def _find_latest(prefix: str) -> Path | None:
    state = await asyncio.to_thread(snapshot.find_latest, prefix)
    if state is None:
        log.info("No snapshot starts with %s yet", prefix)
    return state


def _resumed_iterations(request: Request, loaded: LoadResult) -> Spans:
    first, max_iter = loaded.first_iteration, request.config.param.max_iter
    # In sync mode an iteration reads other batches, and none can be left out.
    if loaded.done is None or first >= max_iter or request.settings.mode == "sync":
        return Spans([range(first)])
    return Spans(range(each.start, min(each.stop, max_iter)) for each in loaded.done)
