"""The end of a run: the leader's last work, and what each rank reports."""

import logging
from collections.abc import Mapping
from pathlib import Path

from ibsync.caffe.solver import snapshot
from ibsync.errors import ChannelError, ClusterError, DivergedError, IBSyncError
from ibsync.monitor.events import make_event
from ibsync.sync.job.job import Job
from ibsync.train.agent import RankAgent
from ibsync.train.pool import WorkerPool
from ibsync.train.protocol.messages import CloseRun
from ibsync.train.train_pb2 import Outcome, RankStatus, StopReason

log = logging.getLogger("ibsync")


async def close_run(
    job: Job, agent: RankAgent, pool: WorkerPool, digest: str, batch_size: int
) -> bytes:
    """On the leader: compare the weights, write the last snapshot, and return an `Outcome`."""
    assert agent.leader and agent.stop_reason is not None
    coordinator = agent.leader.coordinator
    await job.until(lambda: coordinator.has_all_states)
    if error := _compare_digests(coordinator.statuses):
        job.abort(error)
        raise error
    iteration, progress = coordinator.iteration, coordinator.progress
    stopped = agent.stop_reason != StopReason()
    await job.guard(pool.call_first(CloseRun(iteration, stopped, progress.was_finished)))
    images = coordinator.solver_steps * batch_size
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


def report(outcome: Outcome, digest: str) -> int:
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


def describe_saved(error: IBSyncError, state: Path, prefix: str, reason: StopReason | None) -> str:
    """Name the emergency snapshot. Batch scripts requeue a job that says how to resume."""
    if isinstance(error, DivergedError):
        return (
            f"This rank's last finite weights are saved in {state}. To go on from them, give "
            "that path to --snapshot."
        )
    words = f"This rank's weights are saved in {state}."
    interrupted = isinstance(error, ClusterError | ChannelError) and reason != StopReason()
    if interrupted and snapshot.is_beside(state, prefix):
        words += " Unless other ranks go on, resume with --snapshot latest."
    return words
