"""The snapshot that a rank writes when it fails or loses the job."""

import contextlib
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch

from ibsync.caffe.formats.config import SolverConfig
from ibsync.caffe.solver import snapshot
from ibsync.caffe.solver.snapshot_order import Run
from ibsync.caffe.solver.solver import Solver
from ibsync.engine import _native
from ibsync.errors import DivergedError, IBSyncError

log = logging.getLogger("ibsync")


def write(solver: Solver, iteration: int, done: list[range] | None, rank: int) -> Path:
    """Write beside the job's snapshots, or else in a temporary folder. Return the state's path."""
    prefix = snapshot.emergency_prefix(solver.config.snapshot_prefix, rank)
    try:
        return solver.snapshot(iteration, done=done, emergency_prefix=prefix).state
    except DivergedError:
        raise
    except IBSyncError as error:
        log.error("%s Trying a temporary folder", error)
    try:
        folder = tempfile.mkdtemp(prefix="ibsync-")
    except OSError as error:
        raise IBSyncError(f"No temporary folder can be made: {error.strerror}.") from None
    prefix = str(Path(folder) / Path(prefix).name)
    return solver.snapshot(iteration, done=done, emergency_prefix=prefix).state


def write_from_buffer(
    config: SolverConfig,
    buffer: _native.Buffer,
    position: bytes,
    run: Run,
    iteration: int,
    done: list[range],
    rank: int,
) -> Path:
    """As `write`, in the rank's own process when no solver is left. The history is zero.

    `position` is from `Solver.export_position`.
    """
    weights = np.empty(buffer.floats, np.float32)
    buffer.read(weights)
    with contextlib.closing(Solver(config, seed=0)) as solver:
        solver.import_state(position)
        solver.weights.copy_(torch.from_numpy(weights))
        solver.run = run
        return write(solver, iteration, done, rank)
