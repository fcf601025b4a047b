"""A solver's steps in sync mode: all take each step together, on the mean of their gradients.

Nothing is leased. At a step's boundary the solvers agree among themselves on who joins, who leaves
and whether all stop. That costs nothing until one of them has such news.
"""

import math
import signal
from collections.abc import Callable

import numpy as np
import torch

from ibsync.caffe.solver.solver import Solver, StepResult
from ibsync.collectives.group import Group
from ibsync.config.settings import GroupSettings, Settings
from ibsync.sync.allreduce.buckets import FlatAverager
from ibsync.sync.allreduce.elastic import ElasticGroup
from ibsync.sync.allreduce.formation import SolverId
from ibsync.sync.tensors import contexts
from ibsync.train.protocol.messages import JoinGroup, Snapshot, Test
from ibsync.train.worker.inbox import Inbox

# From the rank, to a solver that may be waiting for others which will never come.
ABORT_SIGNAL = signal.SIGUSR1

_PREFETCH_STEPS = 16


def _gpu_of(solver: Solver) -> int | None:
    """A number that two solvers of a rank share only if they share a GPU. None on the CPU."""
    if contexts.is_in_host_memory(solver.weights):
        return None
    return solver.weights.device.index if solver.weights.is_cuda else solver.index


class SyncStepper:
    """Takes one solver's steps in sync mode, with whichever solvers are alive."""

    staleness_sum = max_staleness = other_histories = unmerged_steps = 0
    merge_rate = 1.0
    waited_s = 0.0  # No wait is for the staleness bound.

    def __init__(self, solver: Solver, settings: Settings, inbox: Inbox, call: JoinGroup) -> None:
        self.iteration = call.first_iteration  # The next one.
        self.displays = False  # As in Caffe, only the first solver. It also tests and snapshots.
        self.is_current = True  # False once the others have gone on without this solver.
        self._solver, self._inbox, self._call = solver, inbox, call
        self._id = call.rank, solver.index
        self._has_state = self._id == (0, 0)
        timeouts_s = settings.join_timeout, settings.peer_timeout
        self._group = group = ElasticGroup(
            call.place,
            GroupSettings.for_training(settings.network, *timeouts_s),
            f"solver {solver.index} of rank {call.rank}",
            inbox.regroup,
            lambda: inbox.joiners_waiting or inbox.stopping,
            has_state=self._has_state,
            batch_size=solver.batch_size,
            gpu=_gpu_of(solver),
        )
        learnt = [blob for blob in solver.net.parameters.blobs if blob.lr_mult]
        spans = [(blob.offset, blob.offset + blob.size) for blob in learnt]
        self._averager = FlatAverager(group, solver.gradients, spans)
        self._readers: list[SolverId] = [self._id]  # Among whom the next batches are divided.
        self._prefetched = 0  # The first iteration whose batches have not been announced.
        self._owed_from = 0  # The tests and snapshots below this iteration are known to be done.
        solver.share_clipping(self._smallest_of_all)
        signal.signal(ABORT_SIGNAL, lambda *_: group.interrupt())

    def join(self) -> tuple[int, str]:
        """Wait to be admitted, with the job's state. Return the group's size and its transport."""
        self._admit()
        self._owed_from = self.iteration
        return len(self._readers), self._group.transport

    def run(self, do: Callable[[Test | Snapshot], None], step: Callable[[int], None]) -> None:
        """Have `step` called until the last iteration, or until this solver stops or leaves.

        The tests and snapshots that fall to this solver go to `do`, in Caffe's order.
        """
        try:
            while self.iteration < self._solver.config.param.max_iter and self._goes_on():
                for task in self._due_tasks() if self.displays else ():
                    do(task)
                self._prefetch()
                step(self.iteration)
            if self.is_current:
                self._group.finish()
        except BaseException:
            self.is_current = False
            raise
        finally:
            self.close()

    def step(self, iteration: int, shown: bool) -> StepResult:
        solver = self._solver
        result = solver.compute_gradients(iteration, self._averager.ready)
        parts = [solver.weights[start:stop] for start, stop in solver.statistics]
        with self._inbox.heartbeat.allowing(math.inf):  # One that waits is not the hung one.
            averaged = self._averager.finish()
            if parts:
                joined = self._group.run(lambda group: group.all_reduce(torch.cat(parts), "mean"))
                torch.split_with_sizes_copy(joined, [len(part) for part in parts], out=parts)
            rate = solver.apply_update(iteration)
        self.iteration = iteration + 1
        if self._readers[0] in averaged:
            self._owed_from = self.iteration
        if lost := [index for index, each in enumerate(self._readers) if each not in averaged]:
            solver.repeat_share(iteration, lost[0])
            self._share_data(averaged)
        return result._replace(rate=rate)

    def refresh(self) -> None:
        pass

    finish = take_last = refresh

    def last_iteration(self, counted: int) -> int:
        """Return this solver's own count, as the leader hears of steps only later."""
        return self.iteration

    def done(self, reported: list[range]) -> list[range] | None:
        return None

    def close(self) -> None:
        self._averager.close()
        self._group.close()

    def _goes_on(self) -> bool:
        """Act on all solvers' news at a step's boundary. Return whether this one takes the step."""
        inbox = self._inbox
        inbox.collect()
        if not self._group.joiners_waiting:  # Which stands for any news.
            return True
        with inbox.heartbeat.allowing(math.inf):
            rows = self._group.exchange([inbox.stopping, inbox.job_stopping, inbox.joiners_waiting])
        staying = [solver for solver, (stopping, _, _) in rows.items() if not stopping]
        if not staying or any(job_stopping for _, job_stopping, _ in rows.values()):
            return False
        if self._id not in staying:
            self.is_current = False
            return False
        if staying != self._readers:
            self._share_data(staying)
        if any(joiners for _, _, joiners in rows.values()):
            self._admit()
        return True

    def _admit(self) -> None:
        self._solver.share_data(0, len(self._readers), self.iteration)  # Exports this position.
        with self._inbox.heartbeat.allowing(math.inf):
            sent = self._group.admit(self._send_state)
        readers = self._readers
        if sent:
            readers, iteration, state, weights = sent
            if not self._has_state:
                self._solver.import_state(state)
                self._solver.weights.detach().copy_(weights)
                self.iteration, self._has_state = iteration, True
        self._share_data(readers)

    def _send_state(
        self, group: Group, source: int
    ) -> tuple[list[SolverId], int, bytes, torch.Tensor]:
        own = self._solver.export_state() if group.rank == source else b""
        iteration, size_bytes = group.broadcast(np.array([self.iteration, len(own)]), source)
        state = np.frombuffer(own, np.uint8).copy() if own else np.empty(size_bytes, np.uint8)
        group.broadcast(state, source)
        weights = group.broadcast(self._solver.weights.detach().clone(), source)
        return list(self._group.members), int(iteration), state.tobytes(), weights

    def _share_data(self, readers: list[SolverId]) -> None:
        index = readers.index(self._id)
        self._readers, self.displays, self._prefetched = readers, index == 0, self.iteration
        self._solver.share_data(index, len(readers), self.iteration)

    def _prefetch(self) -> None:
        stop = min(self.iteration + _PREFETCH_STEPS, self._solver.config.param.max_iter)
        self._solver.prefetch(range(self._prefetched, stop))
        self._prefetched = stop

    def _due_tasks(self) -> list[Test | Snapshot]:
        """Return those of this iteration, and any that a dead solver may not have done."""
        config, now = self._solver.config, self.iteration

        def is_due(interval: int, first: int) -> bool:
            return interval > 0 and now - now % interval >= max(first, self._owed_from)

        tasks: list[Test | Snapshot] = []
        if is_due(config.param.snapshot, self._call.next_snapshot):
            tasks.append(Snapshot(now))
        if config.test_nets and is_due(config.param.test_interval, self._call.next_test):
            tasks.append(Test(now))
        return tasks

    def _smallest_of_all(self, value: float) -> float:
        return min(row[0] for row in self._group.exchange([value]).values())
