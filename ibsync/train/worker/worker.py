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

import torch

from ibsync.caffe.net.evaluate import list_outputs
from ibsync.caffe.solver.snapshot_order import Run
from ibsync.caffe.solver.solver import Solver, StepResult
from ibsync.engine import _native
from ibsync.errors import ClusterError, IBSyncError, InputError
from ibsync.monitor.events import make_event
from ibsync.sync.tensors.contexts import cores_near_gpu
from ibsync.train.protocol.heartbeat import SLOWDOWN, Heartbeat
from ibsync.train.protocol.messages import (
    AttachBuffer,
    Build,
    BuildResult,
    Call,
    CloseRun,
    Digest,
    ExportState,
    ExportTemplate,
    Finish,
    GroupLeft,
    IsCurrent,
    JoinGroup,
    LoadResult,
    LoadStart,
    Reply,
    Snapshot,
    SnapshotTemplate,
    Steps,
    StepsDone,
    Task,
    TaskDone,
    TaskFailed,
    Test,
    TrainTogether,
    WriteEmergencySnapshot,
)
from ibsync.train.protocol.request import Request
from ibsync.train.worker.inbox import Inbox, ParentClosed
from ibsync.train.worker.processes import INTERRUPT_SIGNAL
from ibsync.train.worker.snapshots import SnapshotWriter
from ibsync.train.worker.stepping import AsyncStepper, Stepper
from ibsync.train.worker.sync_stepping import ABORT_SIGNAL, SyncStepper
from ibsync.train.worker.testing import TestRunner, encode_outputs

log = logging.getLogger("ibsync")

# Work that has never been timed may take this many peer timeouts before its solver counts as hung.
_UNTIMED_TIMEOUTS = 30
_REPORT_INTERVAL_S = 0.1  # In sync mode, where no lease depends on a report.


class _Interrupted(BaseException):
    """Abandons a step or a test. It is no `Exception`, so that layers do not catch it."""


def _describe_exit(error: SystemExit) -> InputError:
    """Return the error for a `sys.exit`. No signal raises one here, so a user's code has."""
    frames = traceback.extract_tb(error.__traceback__)
    last = next((each for each in reversed(frames) if each.filename[:1] != "<"), frames[-1])
    return InputError(
        f"A Python layer called sys.exit({error.code!r}) at {last.filename}:{last.lineno}."
    )


class Worker:
    """Does the tasks that a rank sends to one of its solvers."""

    def __init__(
        self,
        request: Request,
        devices: Sequence[str],
        index: int,
        connection: socket.socket,
        fd_slot: socket.socket,
        heartbeat: Heartbeat,
    ) -> None:
        self._request, self._param = request, request.config.param
        self._device, self._index = torch.device(devices[index]), index
        # Whether the rank has the weights even if all such processes end.
        self._is_expendable = len(devices) > 1 and request.settings.mode != "sync"
        self._inbox = Inbox(connection, heartbeat, self._export_history)
        self._fd_slot = fd_slot
        self._solver: Solver
        self._stepper: Stepper
        self._tests: TestRunner
        self._snapshots: SnapshotWriter
        self._cleanup = contextlib.ExitStack()
        self._losses: deque[float] = deque(maxlen=self._param.average_loss)
        self._unreported: list[range] = []
        self._unmerged: list[range] = []  # As last reported.
        self._step_s = self._reported_at = 0.0
        self._untimed_s = _UNTIMED_TIMEOUTS * request.settings.peer_timeout
        self._failed = False

    def run(self) -> int:
        """Do tasks until the rank closes the connection, and return the exit status.

        After a failure the process lives on, as it may have to save its weights.
        """
        log.handlers = [self._inbox]
        signal.signal(ABORT_SIGNAL, signal.SIG_IGN)  # Until there is a group.
        with contextlib.suppress(ParentClosed), self._cleanup:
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
                except SystemExit as error:
                    self._fail(_describe_exit(error), task)
                except ParentClosed:
                    raise
                except BaseException as error:
                    for line in traceback.format_exc().splitlines():
                        log.error("%s", line)
                    if self._is_expendable:
                        return 1
                    self._fail(IBSyncError(f"Solver {self._index} raised {error!r}."), task)

        return 0

    def _do(self, task: Task) -> None:
        match task:
            case Call():
                with self._inbox.heartbeat.allowing(self._untimed_s):
                    self._inbox.send(Reply(self._call(task)))
            case _ if self._failed:
                pass
            case Steps(iterations):
                if len(iterations) > 1:
                    self._inbox.tasks.appendleft(Steps(iterations[1:]))
                while self._inbox.announced:
                    self._solver.prefetch(self._inbox.announced.pop(0))
                self._step(iterations[0])
                if len(self._unreported) >= self._inbox.steps_queued():  # In time for a new lease.
                    self._report()
            case TrainTogether():
                self._train_together()
            case Test() | Snapshot():
                began = time.monotonic()
                self._stepper.refresh()
                if isinstance(task, Test):
                    self._tests.run(task.iteration)
                else:
                    self._snapshots.write(
                        self._stepper.last_iteration(task.iteration), self._step_s
                    )
                self._stepper.refresh()
                self._inbox.send(TaskDone(task, time.monotonic() - began))

    def _call(self, call: Call[object]) -> object:
        match call:
            case Build():
                return self._build()
            case LoadStart():
                return self._load_start(call)
            case ExportState():
                return self._solver.export_state()
            case ExportTemplate():
                return SnapshotTemplate(self._solver.layout, self._solver.export_position())
            case AttachBuffer():
                self._attach_buffer(call)
            case JoinGroup():
                return self._join_group(call)
            case Finish():
                self._stepper.finish()
            case Digest():
                self._stepper.take_last()
                return self._solver.digest()
            case IsCurrent():
                assert isinstance(self._stepper, SyncStepper)
                return self._stepper.is_current
            case CloseRun():
                self._close_run(call)
            case WriteEmergencySnapshot():
                return self._snapshots.write_emergency(call)
            case _:
                raise NotImplementedError(call)
        return None

    def _build(self) -> BuildResult:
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
            mixed_precision=self._request.mixed_precision,
            on_progress=self._inbox.heartbeat.beat,
        )
        log.setLevel(level)
        self._solver = self._cleanup.enter_context(contextlib.closing(solver))
        self._tests = TestRunner(solver, self._inbox, self._untimed_s)
        return BuildResult(solver.weights.numel(), solver.describe_blobs(), solver.batch_size)

    def _load_start(self, call: LoadStart) -> LoadResult:
        solver, first_iteration, error = self._solver, 0, None
        try:
            if call.state:
                first_iteration = solver.restore(call.state)
            else:
                solver.load_weights(call.weights or list(self._param.weights))
            if call.proves_tests:
                solver.prepare_tests()
        except InputError as caught:
            error = caught
        weights = solver.weights.detach().cpu().numpy()
        return LoadResult(weights, first_iteration, solver.restored_done, error)

    def _attach_buffer(self, call: AttachBuffer) -> None:
        _, fds, _, _ = socket.recv_fds(self._fd_slot, 1, 1 + _native.MAX_RAILS)
        buffer, settings = _native.Buffer.attach(fds), self._request.settings
        self._stepper = AsyncStepper(
            self._solver, buffer, settings, self._inbox.collect, call.joinable
        )
        self._cleanup.callback(self._stepper.close)
        self._join_run(call.run)
        if call.state is not None:
            self._solver.import_state(call.state, call.number)

    def _join_group(self, call: JoinGroup) -> tuple[int, str]:
        self._stepper = SyncStepper(self._solver, self._request.settings, self._inbox, call)
        self._cleanup.callback(self._stepper.close)
        self._join_run(call.run)
        return self._stepper.join()

    def _train_together(self) -> None:
        def step(iteration: int) -> None:
            for task in self._inbox.take_snapshots():
                self._do(task)
            self._step(iteration)
            if time.monotonic() > self._reported_at + _REPORT_INTERVAL_S:
                self._report()

        stepper, failure = self._stepper, ""
        assert isinstance(stepper, SyncStepper)
        try:
            stepper.run(self._do, step)
        except ClusterError as error:
            failure = str(error)
        finally:
            if not stepper.is_current:
                self._inbox.send(GroupLeft(failure))

    def _join_run(self, run: Run) -> None:
        solver, keep = self._solver, self._request.keep_snapshots
        self._snapshots = SnapshotWriter(
            solver, self._stepper, self._inbox, run, keep, self._untimed_s
        )
        signal.signal(INTERRUPT_SIGNAL, lambda *_: self._interrupt())

    def _close_run(self, call: CloseRun) -> None:
        param, iteration = self._param, self._stepper.last_iteration(call.iteration)
        due = param.snapshot and iteration and iteration % param.snapshot == 0
        if (call.stopped or param.snapshot_after_train or due) and not call.is_saved:
            self._snapshots.write_last(iteration, self._step_s, stopped=call.stopped)
        if call.stopped:
            return
        if param.display and iteration % param.display == 0:
            self._losses.append(self._solver.forward(iteration).loss)
            self._inbox.send_event(make_event("train", iteration=iteration, loss=self._mean_loss()))
        if param.test_interval and iteration % param.test_interval == 0:
            self._tests.run(iteration)

    def _fail(self, error: IBSyncError, task: Task) -> None:
        self._failed = True
        self._inbox.send(TaskFailed(error, is_reply=isinstance(task, Call)))

    def _interrupt(self) -> None:
        if self._solver.interruptible:
            raise _Interrupted

    def _step_is_next(self) -> bool:
        return bool(self._inbox.tasks) and isinstance(self._inbox.tasks[0], Steps)

    def _step(self, iteration: int) -> None:
        began, display = time.monotonic(), self._param.display
        to_display = -iteration % display if display else math.inf  # Steps until the next line.
        displays = self._stepper.displays
        with self._inbox.heartbeat.allowing(SLOWDOWN * self._step_s or self._untimed_s):
            result = self._stepper.step(iteration, to_display < self._param.average_loss)
        took_s = time.monotonic() - began
        self._step_s = (3 * self._step_s + took_s) / 4 if self._step_s else took_s
        if result:
            self._losses.append(result.loss)
            if to_display == 0 and displays:
                self._display(iteration, result)
        self._unreported.append(range(iteration, iteration + 1))

    def _report(self) -> None:
        done, self._unreported, self._reported_at = self._unreported, [], time.monotonic()
        stepper = self._stepper
        staleness = stepper.staleness_sum, stepper.waited_s, stepper.max_staleness
        count = stepper.unmerged_steps
        self._unmerged = unmerged = [*self._unmerged, *done][-count:] if count else []
        self._inbox.send(StepsDone(done, self._step_s, *staleness, stepper.merge_rate, unmerged))

    def _export_history(self) -> bytes:
        if self._unreported:  # The snapshot is to list these as done.
            self._report()
        return self._solver.export_history()

    def _display(self, iteration: int, result: StepResult) -> None:
        loss = self._mean_loss()
        outputs = encode_outputs(list_outputs(self._solver.net, result.tops))
        self._inbox.send_event(
            make_event("train", iteration=iteration, loss=loss, rate=result.rate, outputs=outputs)
        )

    def _mean_loss(self) -> float:
        return statistics.fmean(self._losses)
