"""A GPU solver's context. It runs on CPU tensors too, whose streams finish their work at once.

A *round* merges the GPU's flat copy, on threads and streams of its own, while training goes on. At
the first step's boundary after a round has ended, one kernel adds what it brought to the weights
and fills the flat copy for the next. So the training stream is only ever given work whose inputs
are there already.

The host queues steps before they run. The staleness bound counts queued steps, since those will
run whatever happens. The staleness that is measured, and the time lost at the bound, go by the
event that ends each step.
"""

import time
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from typing import Any, TypeVar

import torch

from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.errors import InputError
from ibsync.sync.merge.context import CHECK_INTERVAL_S, Context, Weights, WeightSample
from ibsync.sync.merge.policy import Assignment, MergeOptions
from ibsync.sync.tensors import streams
from ibsync.sync.tensors.device_copy import DeviceCopy, Part
from ibsync.sync.tensors.device_merger import DeviceMerger

_T = TypeVar("_T")


class DeviceContext(Context):
    """Merges a GPU's weights in rounds, on a thread of its own."""

    _least_staleness = 4  # A step's change waits for one round, and leaves in the next.

    def __init__(
        self,
        buffer: _native.Buffer,
        parts: Sequence[Part],
        settings: Settings,
        check: Callable[[], None],
        merge_options: MergeOptions,
        frozen: Collection[int] = (),
    ) -> None:
        self._device = parts[0].values.device
        self._copy = DeviceCopy(parts, frozen)
        self._merger = DeviceMerger(buffer, self._copy, merge_options)
        super().__init__(buffer, self._merger, settings, check, merge_options)
        self._executor = streams.start_threads(self._device, 1)
        self._round: futures.Future[int] | None = None
        self._round_steps = 0  # The steps that the last round to begin holds.
        self._merged = 0, 0  # The ticket and the steps of the last round to end.
        self._has_arrived = False
        self._step_watcher = streams.start_threads(self._device, 1)
        self._last_run = 0, 0.0  # How many steps the device has run, and since when.
        self.take()

    @property
    def settled_steps(self) -> int:
        ticket, steps = self._merged  # The training thread may not have seen that round end.
        return max(super().settled_steps, steps if ticket <= self._buffer.settled else 0)

    @property
    def unmerged_steps(self) -> int:
        return self.steps - self._merged[1]

    def rebind_parts(self, parts: Sequence[Part]) -> None:
        """The same weights now lie in other tensors."""
        self._copy.rebind(parts)

    def thaw(self, parts: Collection[int]) -> None:
        """Give these frozen parts the buffer's values, and merge them from now on."""
        if self._round:  # What it brings is left for the next trade.
            futures.wait([self._round])
        with torch.inference_mode(False):  # Other threads write the new copies.
            self._copy.thaw(parts, self.shared)
            self._merger.follow_thaw()

    def merge(self) -> int:
        self._end_round()
        self._begin_round(training=False)
        ticket = self._end_round()
        self._land()
        return ticket

    def take(self) -> None:
        self._end_round()
        if self._policy.solo:
            self._land()
        else:
            self._drop_change()

    def _drop_change(self) -> None:
        self._round, self._round_steps = None, self.steps
        ready = streams.mark(self._device)

        def fetch() -> None:
            ready.synchronize()
            self._policy.take()

        self._await(self._executor.submit(fetch))
        self._copy.trade(has_arrived=True, keep_change=False)
        self._has_arrived = False

    def settle(self) -> None:
        self._end_round()
        super().settle()

    def assign(self, assignments: Sequence[Assignment]) -> None:
        for each in assignments:
            if each.start < self._copy.packing.end:  # What is not merged lies beyond.
                self._copy.assign(each.span, torch.from_numpy(each.values))
        super().assign(assignments)

    def baseline(self, span: slice) -> Weights:
        return self._copy.sent[self._copy.packing.pack(span.start, span.stop)].cpu().numpy()

    def sample(self, most: int) -> WeightSample:
        self._refuse_capture()
        values = self._copy.sample(most).to("cpu", non_blocking=True)
        copied = streams.mark(self._device, blocking=False)

        def fetch() -> Weights:
            copied.synchronize()
            return values.numpy()

        return fetch

    def close(self) -> None:
        self._executor.shutdown()
        self._step_watcher.shutdown()
        self._merger.close()

    def _refuse_capture(self) -> None:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise InputError(
                "A CUDA graph cannot hold a merge. Give IBSync no optimizer, and call its step() "
                "after each replay."
            )

    def _measure_staleness(self) -> None:
        self._refuse_capture()
        ended = streams.mark(self._device)
        if self._last_run[0] == self.steps and ended.query():
            self._watch_step(self.steps, None)
        else:
            self._step_watcher.submit(self._watch_step, self.steps, ended)

    def _watch_step(self, earlier_steps: int, ended: Any) -> None:
        """Count the earlier steps that are unsettled at the moment when this one has run."""
        if ended:
            ended.synchronize()
        self._note_staleness(max(0, earlier_steps - self.settled_steps))
        self._last_run = earlier_steps + 1, time.monotonic()

    def _note_wait(self, began: float) -> None:
        """Count only the time in which the device had no step to run."""
        steps, since = self._last_run
        if steps == self.steps:
            super()._note_wait(max(began, since))

    def _step(self) -> None:
        if self._round is None or self._round.done():
            self._end_round()
            self._begin_round(training=True)
        while self._count_unsettled() > self.max_staleness:
            if self._unsettled:
                self._wait(self._unsettled[0][0])
                continue
            began = time.monotonic()
            self._end_round()
            self._note_wait(began)
            if self._round_steps < self.steps:
                self._begin_round(training=True)
            else:
                self._land()

    def _begin_round(self, *, training: bool) -> None:
        self._round_steps = steps = self.steps
        if self._policy.needless:
            self._land()
            self._unsettled.append((0, self.steps))
            return
        self._copy.trade(has_arrived=self._has_arrived)
        self._has_arrived = False
        ready = streams.mark(self._device)

        def run_round() -> int:
            ready.synchronize()  # First, so that the position is read as late as it can be.
            ticket = self._policy.merge(training=training, steps=steps)
            self._merged = ticket, steps
            return ticket

        self._round = self._executor.submit(run_round)

    def _end_round(self) -> int:
        """Return its ticket. A round that has failed stays, so every later call raises too."""
        if self._round is None:
            return 0
        ticket = self._await(self._round)
        self._round, self._has_arrived = None, True
        self._unsettled.append((ticket, self._round_steps))
        return ticket

    def _land(self) -> None:
        if self._has_arrived:
            self._copy.trade(has_arrived=True)
            self._has_arrived = False

    def _await(self, work: futures.Future[_T]) -> _T:
        while not futures.wait([work], CHECK_INTERVAL_S).done:
            self._check()
        return work.result()
