"""A solver's process: it runs the steps, tests and snapshots that its rank hands it."""

import contextlib
import logging
import math
import os
import secrets
import signal
import socket
import statistics
import time
import traceback
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import torch

from ibsync.caffe.solver import snapshot
from ibsync.caffe.solver.snapshot_order import Run
from ibsync.caffe.solver.solver import Output, Solver, StepResult
from ibsync.engine import _native
from ibsync.errors import ClusterError, DivergedError, IBSyncError, InputError
from ibsync.monitor.events import Event, make_event
from ibsync.sync.tensors.contexts import cores_near_gpu
from ibsync.train.protocol.heartbeat import SLOWDOWN, Heartbeat
from ibsync.train.protocol.messages import (
    BuildResult,
    Call,
    CollectSnapshotData,
    EventMessage,
    GroupFailed,
    Reply,
    Snapshot,
    SnapshotData,
    Steps,
    StepsDone,
    TaskDone,
    TaskFailed,
    Test,
)
from ibsync.train.protocol.request import Request
from ibsync.train.worker import emergency
from ibsync.train.worker.inbox import Inbox, ParentClosed
from ibsync.train.worker.processes import INTERRUPT_SIGNAL
from ibsync.train.worker.stepping import AsyncStepper, Stepper
from ibsync.train.worker.sync_stepping import SyncStepper

log = logging.getLogger("ibsync")

# The most that a snapshot holds of the other solvers' histories.
_OTHER_HISTORIES_BYTES = 256 << 20
_SLOW_LINK_BYTES_PER_S = 50e6
_BRIEF_S = 0.25  # A solver whose steps exceed this, and three of the lead solver's, is slow.
_FROZEN_S = 2.0  # One that has frozen costs the lead solver this once.
_LAST_TIMEOUT_S = 30.0  # After the last iteration, waiting holds up no training.
# Work that has never been timed may take this many peer timeouts before its solver counts as hung.
_UNTIMED_TIMEOUTS = 30
_SLOW_DISK_BYTES_PER_S = 1e6


class _TestInterrupted(Exception):
    pass


class _Interrupted(BaseException):
    """Abandons a step or a test. It is no `Exception`, so that layers do not catch it."""


def serve(
    request: Request,
    devices: Sequence[str],
    index: int,
    connection: socket.socket,
    fd_slot: socket.socket,
    heartbeat: Heartbeat,
) -> int:
    """The whole life of a solver's process."""
    inbox = Inbox(connection, heartbeat)
    log.handlers = [inbox]
    with contextlib.suppress(ParentClosed):
        Worker(request, devices, index, inbox, fd_slot).run()
    return 0


class Worker:
    """The public methods after `run` are those that the rank may `Call`."""

    def __init__(
        self,
        request: Request,
        devices: Sequence[str],
        index: int,
        inbox: Inbox,
        fd_slot: socket.socket,
    ) -> None:
        self._request, self._param = request, request.config.param
        self._device, self._index = torch.device(devices[index]), index
        self._has_siblings = len(devices) > 1
        self._inbox, self._fd_slot = inbox, fd_slot
        self._solver: Solver
        self._stepper: Stepper
        self._cleanup = contextlib.ExitStack()
        self._losses: deque[float] = deque(maxlen=self._param.average_loss)
        self._unreported: list[range] = []
        self._step_s = 0.0
        self._untimed_s = _UNTIMED_TIMEOUTS * request.settings.peer_timeout
        self._test_batch_s = 0.0  # The longest of the last whole test.
        self._failed = self._wrote_last_snapshot = False

    def run(self) -> None:
        """Do tasks until dismissed. A failure leaves the weights here, for a snapshot."""
        with self._cleanup:
            while True:
                self._inbox.collect()
                if self._unreported and not self._step_is_next():
                    self._report()
                self._inbox.collect(wait=True)
                task = self._inbox.tasks.popleft()
                try:
                    self._do(task)
                except _Interrupted:
                    log.warning("Solver %d has abandoned its step or test", self._index)
                    self._inbox.drop_steps()
                except IBSyncError as error:
                    self._fail(error, task)
                except Exception as error:
                    if self._has_siblings:
                        raise  # They go on without it.
                    traceback.print_exc()
                    self._fail(IBSyncError(f"Solver {self._index} raised {error!r}."), task)

    def build(self, is_first: bool) -> BuildResult:
        """The `is_first` gives the job its first weights and state."""
        if self._device.type == "cuda":
            if near := (cores_near_gpu(self._device.index) or set()) & os.sched_getaffinity(0):
                os.sched_setaffinity(0, near)
            torch.cuda.set_device(self._device)
        seed = self._param.random_seed if self._param.random_seed >= 0 else secrets.randbits(62)
        level = log.level
        log.setLevel(logging.ERROR if self._index else level)  # The first solver says it all.
        solver = Solver(
            self._request.config,
            device=self._device,
            seed=seed,
            index=self._index,
            on_progress=self._inbox.heartbeat.beat,
        )
        log.setLevel(level)
        self._solver = self._cleanup.enter_context(contextlib.closing(solver))
        first_iteration, weights = 0, None
        if is_first:
            first_iteration = self._load_start()
            solver.prepare_tests()
            weights = solver.weights.detach().cpu().numpy()
        floats, blobs = solver.weights.numel(), solver.describe_blobs()
        return BuildResult(
            floats, blobs, solver.batch_size, first_iteration, solver.restored_done, weights
        )

    def export_state(self) -> bytes:
        return self._solver.export_state()

    def export_position(self) -> bytes:
        return self._solver.export_position()

    def attach_buffer(self, state: bytes | None, run: Run, number: int, joinable: bool) -> None:
        """Async mode: take the job's state, and its weights from the buffer that has been sent.

        `number` counts the solvers of all ranks.
        """
        _, fds, _, _ = socket.recv_fds(self._fd_slot, 1, 1 + _native.MAX_RAILS)
        buffer, settings = _native.Buffer.attach(fds), self._request.settings
        self._import_state(state, run, number)
        self._stepper = AsyncStepper(self._solver, buffer, settings, self._inbox.collect, joinable)
        self._cleanup.callback(self._stepper.close)
        self._inbox.export_history = self._export_history

    def open_connector(self, host: str, label: str) -> bytes:
        """Sync mode: return the address by which the other solvers find this one."""
        settings, heartbeat = self._request.settings, self._inbox.heartbeat
        self._stepper = stepper = SyncStepper(self._solver, settings, host, label, heartbeat)
        self._cleanup.callback(stepper.close)
        return stepper.address

    def join_group(
        self, state: bytes | None, run: Run, number: int, addresses: list[bytes], first: int
    ) -> str:
        """Sync mode: take the job's state, and its weights from the group. Return its transport."""
        assert isinstance(self._stepper, SyncStepper)
        self._import_state(state, run, 0)  # All solvers need the same history.
        return self._stepper.join_group(number, addresses, first)

    def finish(self) -> None:
        self._stepper.finish()

    def digest(self) -> str:
        """Call once the ranks agree."""
        self._stepper.take_last()
        return self._solver.digest()

    def close_run(self, iteration: int, stopped: bool) -> None:
        """Do what Caffe does after its last iteration."""
        param, iteration = self._param, self._stepper.last_iteration(iteration)
        due = param.snapshot and iteration and iteration % param.snapshot == 0
        if stopped or param.snapshot_after_train or due:
            self._snapshot(iteration, _FROZEN_S if stopped else _LAST_TIMEOUT_S, last=True)
        if stopped:
            return
        if param.display and iteration % param.display == 0:
            self._losses.append(self._solver.forward(iteration).loss)
            self._send_event(make_event("train", iteration=iteration, loss=self._mean_loss()))
        if param.test_interval and iteration % param.test_interval == 0:
            self._test(iteration)

    def write_emergency_snapshot(self, iteration: int, done: list[range], rank: int) -> Path | None:
        """Call after `finish`. Return the state's path, or None if all has been saved already."""
        if self._wrote_last_snapshot:
            return None
        self._stepper.take_last()
        self._update_epoch()
        return emergency.write(
            self._solver, self._stepper.last_iteration(iteration), self._stepper.done(done), rank
        )

    def _import_state(self, state: bytes | None, run: Run, history: int) -> None:
        self._solver.run = run
        signal.signal(INTERRUPT_SIGNAL, lambda *_: self._interrupt())
        if state is not None:
            self._solver.import_state(state, history)

    def _do(self, task: Steps | Test | Snapshot | Call) -> None:
        match task:
            case Call(method, arguments):
                with self._inbox.heartbeat.allowing(self._untimed_s):
                    self._inbox.send(Reply(getattr(self, method)(*arguments)))
            case _ if self._failed:
                pass
            case Steps(iterations):
                if len(iterations) > 1:
                    self._inbox.tasks.appendleft(Steps(iterations[1:]))
                with self._inbox.heartbeat.allowing(SLOWDOWN * self._step_s or self._untimed_s):
                    self._step(iterations[0])
            case Test() | Snapshot():
                self._run_task(task)

    def _fail(self, error: IBSyncError, task: object) -> None:
        self._failed = True
        self._inbox.send(TaskFailed(error, is_reply=isinstance(task, Call)))

    def _interrupt(self) -> None:
        if self._solver.interruptible:
            raise _Interrupted

    def _update_epoch(self) -> None:
        assert self._solver.run
        self._solver.run.epoch = self._inbox.epoch

    def _load_start(self) -> int:
        request = self._request
        state = request.snapshot
        if request.resume_latest:
            state = snapshot.find_latest(request.config.snapshot_prefix)
            if state is None:
                log.info("No snapshot starts with %s yet", request.config.snapshot_prefix)
        if state:
            return self._solver.restore(state)
        self._solver.load_weights(request.weights or list(self._param.weights))
        return 0

    def _step_is_next(self) -> bool:
        return bool(self._inbox.tasks) and isinstance(self._inbox.tasks[0], Steps)

    def _step(self, iteration: int) -> None:
        while self._inbox.announced:
            self._solver.prefetch(self._inbox.announced.pop(0))
        began = time.monotonic()
        display = self._param.display
        to_display = -iteration % display if display else math.inf  # Steps until the next line.
        try:
            result = self._stepper.step(iteration, to_display < self._param.average_loss)
        except ClusterError as error:
            self._inbox.drop_steps()
            self._inbox.send(GroupFailed(str(error)))
            return
        took_s = time.monotonic() - began
        self._step_s = (3 * self._step_s + took_s) / 4 if self._step_s else took_s
        if result:
            self._losses.append(result.loss)
            if to_display == 0 and self._stepper.displays:
                self._display(iteration, result)
        self._unreported.append(range(iteration, iteration + 1))
        if len(self._unreported) >= self._inbox.steps_queued():  # In time for the next lease.
            self._report()

    def _report(self) -> None:
        done, self._unreported = self._unreported, []
        stepper = self._stepper
        staleness = stepper.staleness_sum, stepper.waited_s, stepper.max_staleness
        self._inbox.send(StepsDone(done, self._step_s, *staleness))

    def _export_history(self) -> bytes:
        if self._unreported:  # The snapshot is to list these as done.
            self._report()
        return self._solver.export_history()

    def _display(self, iteration: int, result: StepResult) -> None:
        loss, outputs = self._mean_loss(), _plain(result.outputs)
        self._send_event(
            make_event("train", iteration=iteration, loss=loss, rate=result.rate, outputs=outputs)
        )

    def _mean_loss(self) -> float:
        return statistics.fmean(self._losses)

    def _run_task(self, task: Test | Snapshot) -> None:
        began = time.monotonic()
        self._stepper.refresh()
        if isinstance(task, Test):
            self._test(task.iteration)
        else:
            try:
                self._snapshot(task.iteration)
            except DivergedError:
                raise
            except IBSyncError as error:
                # Stopping would lose all since the last snapshot, and the disk may yet be freed.
                log.error("%s Training goes on", error)
        self._stepper.refresh()
        self._inbox.send(TaskDone(task, time.monotonic() - began))

    def _test(self, iteration: int) -> None:
        with self._inbox.heartbeat.allowing(SLOWDOWN * self._test_batch_s or self._untimed_s):
            self._run_test(iteration)

    def _run_test(self, iteration: int) -> None:
        polled_at, longest_s = time.monotonic(), 0.0

        def poll_rank() -> None:
            nonlocal polled_at, longest_s
            longest_s, polled_at = max(longest_s, time.monotonic() - polled_at), time.monotonic()
            self._inbox.collect()
            if self._inbox.stopping:
                raise _TestInterrupted

        try:
            self._solver.prepare_tests()
        except InputError as error:  # Only rank 0 has had to prove that it can test.
            log.error("This rank cannot test: %s", error)
            return
        try:
            poll_rank()
            log.info("Running the tests of iteration %d", iteration)
            results = self._solver.test(poll_rank)
        except _TestInterrupted:
            log.info("Test interrupted.")
            return
        self._test_batch_s = max(longest_s, time.monotonic() - polled_at)
        for net, result in enumerate(results):
            loss = {"loss": result.loss} if self._param.test_compute_loss else {}
            outputs = _plain(result.outputs)
            self._send_event(
                make_event("test", iteration=iteration, net=net, outputs=outputs, **loss)
            )

    def _snapshot(self, iteration: int, timeout_s: float = _FROZEN_S, last: bool = False) -> None:
        solver, heartbeat = self._solver, self._inbox.heartbeat
        with heartbeat.allowing(self._untimed_s + timeout_s):
            data = self._collect_snapshot_data(timeout_s)
            histories = data.histories
            if not last:
                self._stepper.refresh()  # As late as can be, so that the weights match `done`.
            size_bytes = solver.weights.nbytes + solver.history_bytes + sum(map(len, histories))
            self._update_epoch()
            with heartbeat.allowing(size_bytes / _SLOW_DISK_BYTES_PER_S):
                paths = solver.snapshot(iteration, histories, done=self._stepper.done(data.done))
            self._wrote_last_snapshot = last
            self._send_event(make_event("snapshot", iteration=iteration, path=str(paths.state)))
            if keep := self._request.keep_snapshots:
                snapshot.prune(self._request.config.snapshot_prefix, keep, paths)

    def _collect_snapshot_data(self, timeout_s: float) -> SnapshotData:
        each_bytes, others = self._solver.history_bytes, self._stepper.other_histories
        if not (each_bytes and others):
            return self._inbox.collect_snapshot_data(CollectSnapshotData(0, 0.0, 0.0))
        max_count = _OTHER_HISTORIES_BYTES // each_bytes
        if max_count < others:
            log.info("The snapshot has room for the histories of only %d solvers", max_count + 1)
        slowest_step_s = max(_BRIEF_S, 3 * self._step_s)
        wire_s = min(max_count, others) * each_bytes / _SLOW_LINK_BYTES_PER_S
        request = CollectSnapshotData(
            max_count, slowest_step_s, timeout_s + slowest_step_s + wire_s
        )
        return self._inbox.collect_snapshot_data(request)

    def _send_event(self, event: Event) -> None:
        self._inbox.send(EventMessage(event))


def _plain(outputs: Sequence[Output]) -> list[dict[str, object]]:
    return [output._asdict() for output in outputs]
