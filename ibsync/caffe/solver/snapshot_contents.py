"""What a snapshot holds, and the writing of it, which needs no net and opens no data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ibsync.caffe.caffe_pb2 import ResumeState, SolverParameter, SolverState
from ibsync.caffe.formats import rates, saved_files
from ibsync.caffe.formats.config import SolverConfig
from ibsync.caffe.net.weights import Layout
from ibsync.caffe.solver import snapshot, snapshot_order
from ibsync.caffe.solver.update import history_rows

log = logging.getLogger("ibsync")


@dataclass(frozen=True)
class SnapshotContents:
    """The weights, and the state from which `iteration` is the next to run."""

    config: SolverConfig
    layout: Layout
    iteration: int
    weights: Tensor
    gradients: Tensor
    history: Tensor
    resume: ResumeState
    solver: int = 0  # The writer's number in its rank.

    @classmethod
    def of_weights(
        cls, config: SolverConfig, layout: Layout, position: bytes, iteration: int, weights: Tensor
    ) -> "SnapshotContents":
        """Make one with a zero history. `position` is from a solver that shares no iteration."""
        start = SolverState.FromString(position)
        start.ibsync.next_batch += (iteration - start.iter) * config.param.iter_size
        zeros = torch.zeros_like(weights)
        history = zeros.expand(history_rows(config.param.type), -1)
        return cls(config, layout, iteration, weights, zeros, history, start.ibsync)

    def write(
        self, run: snapshot_order.Run, done: Sequence[range] | None, emergency_prefix: str = ""
    ) -> snapshot.Paths:
        """Write both files. `done` is as for `Solver.snapshot`."""
        param, iteration = self.config.param, self.iteration
        hdf5 = param.snapshot_format == SolverParameter.HDF5
        kind = "HDF5" if hdf5 else "binary proto"
        prefix = emergency_prefix or self.config.snapshot_prefix
        final = snapshot.paths(prefix, iteration, hdf5=hdf5)
        resume = ResumeState()
        resume.CopyFrom(self.resume)
        resume.order.CopyFrom(run.next_order(self.solver, emergency=bool(emergency_prefix)))
        resume.weights_digest = self.layout.digest(self.weights)
        if done is not None and (list(done) or [range(0)]) != [range(iteration)]:
            resume.done.edges.extend(edge for each in done for edge in (each.start, each.stop))
            resume.done.iter_size = param.iter_size
        step = rates.steps_taken(param, iteration - 1)
        with snapshot.staging(final, run) as staged:
            log.info("Snapshotting to %s file %s", kind, final.model)
            diffs = self.gradients if param.snapshot_diff else None
            self.layout.save(staged.model, self.weights, diffs, hdf5=hdf5)
            log.info("Snapshotting solver state to %s file %s", kind, final.state)
            history = self.layout.split(self.history)
            state = saved_files.State(iteration, str(final.model), history, step, resume)
            saved_files.write_state(staged.state, state, hdf5=hdf5)
            if not hdf5:
                snapshot_order.append(staged.state, resume.order)
        return final
