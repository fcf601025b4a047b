"""A solver's steps in sync mode: all take each step together, on the mean of their gradients."""

import math
import signal

import numpy as np
import torch

from ibsync.caffe.solver.solver import Solver, StepResult
from ibsync.collectives.group import Group, communicator_of, connect_group
from ibsync.collectives.transport.connector import Connector
from ibsync.config.settings import GroupSettings, Settings
from ibsync.sync.allreduce.fixed_group import FlatAverager
from ibsync.train.protocol.heartbeat import Heartbeat

# From the rank, to a solver that may be waiting for others which will never come.
ABORT_SIGNAL = signal.SIGUSR1


class SyncStepper:
    """Takes one solver's steps in sync mode."""

    staleness_sum = max_staleness = other_histories = 0

    def __init__(
        self,
        solver: Solver,
        settings: Settings,
        host: str,
        label: str,
        heartbeat: Heartbeat,
    ) -> None:
        self.displays = False
        self._solver, self._heartbeat = solver, heartbeat
        timeouts_s = settings.join_timeout, settings.peer_timeout
        self._connector = Connector(
            host, GroupSettings.for_training(settings.network, *timeouts_s), label
        )
        self.address = self._connector.address
        self._group: Group | None = None
        self._averager: FlatAverager | None = None
        self._next_iteration = 0
        signal.signal(ABORT_SIGNAL, lambda *_: self._abort_group())

    def join_group(self, index: int, addresses: list[bytes], first_iteration: int) -> str:
        """Connect to all other solvers, take the first one's weights, and return the transport."""
        solver = self._solver
        self._group = connect_group(self._connector, index, addresses)
        self._group.broadcast(solver.weights.detach())
        learnt = [blob for blob in solver.net.parameters.blobs if blob.lr_mult]
        spans = [(blob.offset, blob.offset + blob.size) for blob in learnt]
        self._averager = FlatAverager(self._group, solver.gradients, spans)
        solver.share_data(index, len(addresses))
        solver.share_clipping(self._smallest_of_all)
        self.displays = index == 0  # As in Caffe.
        self._next_iteration = first_iteration
        return self._group.transport

    @property
    def waited_s(self) -> float:
        return 0.0  # No wait is for the staleness bound.

    def step(self, iteration: int, shown: bool) -> StepResult:
        assert self._group and self._averager
        result = self._solver.compute_gradients(iteration, self._averager.ready)
        parts = [self._solver.weights[start:stop] for start, stop in self._solver.statistics]
        with self._heartbeat.allowing(math.inf):  # One that waits for another is not the hung one.
            self._averager.finish()
            if parts:
                joined = torch.cat(parts)
                self._group.all_reduce(joined, "mean")
                torch.split_with_sizes_copy(joined, [len(part) for part in parts], out=parts)
            rate = self._solver.apply_update(iteration)
        self._next_iteration = iteration + 1
        return result._replace(rate=rate)

    def refresh(self) -> None:
        pass

    finish = take_last = refresh

    def last_iteration(self, counted: int) -> int:
        """Return this solver's own count, as after a failure the solvers' may differ."""
        return self._next_iteration

    def done(self, reported: list[range]) -> list[range] | None:
        return None

    def close(self) -> None:
        if self._averager:
            self._averager.close()
        (self._group or self._connector).close()

    def _smallest_of_all(self, value: float) -> float:
        assert self._group
        values = np.array([value])
        self._group.all_reduce(values, "min")
        return float(values[0])

    def _abort_group(self) -> None:
        if self._group:
            communicator_of(self._group).abort("has stopped, as the job has lost a solver.")
