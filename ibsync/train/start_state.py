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
from ibsync.sync.merge.context import Weights
from ibsync.train.pool import SolverProcess
from ibsync.train.protocol.messages import LoadResult, LoadStart
from ibsync.train.protocol.request import Request
from ibsync.train.train_pb2 import RunProgress

log = logging.getLogger("ibsync")

# What a rank brings. Files that cannot be loaded beat a fresh start, which would hide the error.
_UNUSABLE, _FRESH, _UNUSABLE_FILES, _SOLVERS_WEIGHTS, _GIVEN_WEIGHTS, _SNAPSHOT = range(6)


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
    latest = await asyncio.to_thread(find_latest, request)
    state = latest or request.snapshot
    if request.resume_latest and not state:
        log.info("No snapshot starts with %s yet", prefix)
        if is_client:
            return None
    if latest and request.snapshot:
        log.warning(
            "%s is of a later run than %s, and is taken in its place. To start from the snapshot "
            "that is named, change snapshot_prefix",
            *(latest, request.snapshot),
        )
    order = (snapshot_order.read(state) if state else None) or SnapshotOrder()
    proves_tests = not is_client and not launch.suspension
    loaded = await solver.call(LoadStart(state, request.weights, proves_tests))
    level = _level(request, state)
    if loaded.error:
        # A job that runs may just have deleted the latest snapshot.
        may_join = bool(launch.peers) or (latest and launch.rank is None and not launch.alone)
        if not may_join and not launch.suspension:
            raise loaded.error
        log.warning("The job cannot start from this rank's state. %s", loaded.error)
        if not latest:  # Else rather fail than go back to an older one.
            level = _UNUSABLE if level == _FRESH else _UNUSABLE_FILES
    first, done = loaded.first_iteration, _resumed_iterations(request, loaded)
    run = await asyncio.to_thread(snapshot.begin_run, prefix, None, order.run_number + 1)
    is_regular = latest is not None and not order.emergency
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
    # A snapshot that is named comes above the rest of its run, on any disk.
    is_named = state is not None and not latest and not launch.suspension
    run_number, *within_run = snapshot_order.across_folders(order, first)
    priority = level, run_number, int(is_named), *within_run
    return StartState(priority, loaded.weights, run, progress, list(done), loaded.error)


def find_latest(request: Request) -> Path | None:
    """Return the folder's latest snapshot, if the request is to resume that one."""
    latest = snapshot.find_latest(request.config.snapshot_prefix) if request.resume_latest else None
    if latest and request.snapshot and _run_number(latest) <= _run_number(request.snapshot):
        return None
    return latest


def _run_number(state: Path) -> int:
    return (snapshot_order.read(state) or SnapshotOrder()).run_number


def _level(request: Request, state: Path | None) -> int:
    if state:
        return _SNAPSHOT
    if request.weights:
        return _GIVEN_WEIGHTS
    return _SOLVERS_WEIGHTS if request.config.param.weights else _FRESH


def _resumed_iterations(request: Request, loaded: LoadResult) -> Spans:
    first, max_iter = loaded.first_iteration, request.config.param.max_iter
    # In sync mode an iteration reads other batches, and none can be left out.
    if loaded.done is None or first >= max_iter or request.settings.mode == "sync":
        return Spans([range(first)])
    return Spans(range(each.start, min(each.stop, max_iter)) for each in loaded.done)
