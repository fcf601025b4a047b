"""Writes a job's snapshots: the regular ones, and that of a rank that fails or loses the job."""

import dataclasses
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch

from ibsync.caffe.formats.config import SolverConfig
from ibsync.caffe.solver import snapshot
from ibsync.caffe.solver.snapshot_contents import SnapshotContents
from ibsync.caffe.solver.snapshot_order import Run
from ibsync.caffe.solver.solver import Solver
from ibsync.engine import _native
from ibsync.errors import DivergedError, IBSyncError
from ibsync.monitor.events import make_event
from ibsync.train.protocol.messages import (
    CollectSnapshotData,
    SnapshotData,
    SnapshotTemplate,
    WriteEmergencySnapshot,
)
from ibsync.train.worker.inbox import Inbox
from ibsync.train.worker.stepping import Stepper

log = logging.getLogger("ibsync")

# The most that a snapshot holds of the other solvers' histories.
_OTHER_HISTORIES_BYTES = 256 << 20
_SLOW_LINK_BYTES_PER_S = 50e6
_BRIEF_S = 0.25  # A solver whose steps exceed this, and three of the lead solver's, is slow.
_FROZEN_S = 2.0  # One that has frozen costs the lead solver this once.
_LAST_TIMEOUT_S = 30.0  # After the last iteration, waiting holds up no training.
_SLOW_DISK_BYTES_PER_S = 1e6


class SnapshotWriter:
    """Writes one solver's snapshots, and deletes all but the last `keep`.

    `step_s`, in its methods, is the time of that solver's steps.
    """

    def __init__(
        self,
        solver: Solver,
        stepper: Stepper,
        inbox: Inbox,
        run: Run,
        keep: int | None,
        untimed_s: float,
    ) -> None:
        self._solver, self._stepper, self._inbox = solver, stepper, inbox
        self._run, self._keep, self._untimed_s = run, keep, untimed_s
        self._wrote_last = False

    def write(self, iteration: int, step_s: float) -> None:
        """Write a snapshot in mid-run. A failure to write is only logged."""
        data = self._collect(_FROZEN_S, step_s, others_train=True)
        self._stepper.refresh()  # As late as can be, so that the weights hold `data.done`.
        try:
            self._write(iteration, data, is_last=False)
        except DivergedError:
            raise
        except IBSyncError as error:
            # Stopping would lose all since the last snapshot, and the disk may yet be freed.
            log.error("%s Training goes on", error)

    def write_last(self, iteration: int, step_s: float, *, stopped: bool) -> None:
        """Write the weights on which the ranks have agreed."""
        data = self._collect(_FROZEN_S if stopped else _LAST_TIMEOUT_S, step_s, others_train=False)
        self._write(iteration, data, is_last=True)

    def write_emergency(self, call: WriteEmergencySnapshot) -> Path | None:
        """Return the state's path, or None if the last snapshot is written already."""
        if self._wrote_last:
            return None
        stepper = self._stepper
        stepper.take_last()
        iteration, done = stepper.last_iteration(call.iteration), stepper.done(call.done)
        return _write_emergency(
            self._solver.snapshot_contents(iteration), self._current_run(), done, call.prefix
        )

    def _write(self, iteration: int, data: SnapshotData, is_last: bool) -> None:
        solver, done = self._solver, self._stepper.done(data.done)
        size_bytes = solver.weights.nbytes + solver.history_bytes + sum(map(len, data.histories))
        with self._inbox.heartbeat.allowing(self._untimed_s + size_bytes / _SLOW_DISK_BYTES_PER_S):
            paths = solver.snapshot(iteration, data.histories, run=self._current_run(), done=done)
            self._wrote_last = is_last
            self._inbox.send_event(
                make_event("snapshot", iteration=iteration, path=str(paths.state))
            )
            if self._keep:
                snapshot.prune(solver.config.snapshot_prefix, self._keep, paths)

    def _current_run(self) -> Run:
        order, run = self._inbox.order, self._run
        run.number, run.epoch = max(run.number, order.run_number), order.epoch
        return run

    def _collect(self, timeout_s: float, step_s: float, *, others_train: bool) -> SnapshotData:
        each_bytes, others = self._solver.history_bytes, self._stepper.other_histories
        request = CollectSnapshotData()
        if each_bytes and others:
            room = _OTHER_HISTORIES_BYTES // each_bytes
            if room < others:
                log.info("The snapshot has room for the histories of only %d solvers", room + 1)
            slowest_step_s = max(_BRIEF_S, 3 * step_s)
            wire_s = min(room, others) * each_bytes / _SLOW_LINK_BYTES_PER_S
            request = CollectSnapshotData(room, slowest_step_s, timeout_s + slowest_step_s + wire_s)
        request = dataclasses.replace(request, others_train=others_train and others > 0)
        with self._inbox.heartbeat.allowing(self._untimed_s):
            return self._inbox.collect_snapshot_data(request)


def write_from_buffer(
    config: SolverConfig,
    buffer: _native.Buffer,
    template: SnapshotTemplate,
    run: Run,
    call: WriteEmergencySnapshot,
) -> Path:
    """Write an emergency snapshot in the rank's own process, when no solver is left.

    Its history is zero. It builds no net, as the data may be what has stopped the solvers.
    """
    weights = np.empty(buffer.floats, np.float32)
    buffer.read(weights)
    contents = SnapshotContents.of_weights(
        config, template.layout, template.position, call.iteration, torch.from_numpy(weights)
    )
    return _write_emergency(contents, run, call.done, call.prefix)


def _write_emergency(
    contents: SnapshotContents, run: Run, done: list[range] | None, prefix: str
) -> Path:
    """Write beside the job's snapshots, or else in a temporary folder. Return the state's path."""
    try:
        return contents.write(run, done, prefix).state
    except IBSyncError as error:
        log.error("%s Trying a temporary folder", error)
    try:
        folder = tempfile.mkdtemp(prefix="ibsync-")
    except OSError as error:
        raise IBSyncError(f"No temporary folder can be made: {error.strerror}.") from None
    prefix = str(Path(folder) / Path(prefix).name)
    return contents.write(run, done, prefix).state
