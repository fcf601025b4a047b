"""A GPU solver's context. It runs on CPU tensors too, whose streams finish their work at once.

A *round* carries the GPU's flat copy to the host in pieces, merges each, and carries it back. A
thread of its own does that, on a side stream, while training goes on. At the first step's boundary
after a round has ended, one kernel adds what it brought to the weights and fills the flat copy for
the next. So the training stream is only ever given work whose inputs are there already.
"""

import os
import time
from collections.abc import Callable, Generator, Sequence
from concurrent import futures
from contextlib import closing
from typing import Any, TypeVar

import torch

from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.errors import InputError
from ibsync.sync.merge.context import CHECK_INTERVAL_S, Context, Weights, WeightSample
from ibsync.sync.merge.policy import Assignment, MergeOptions
from ibsync.sync.tensors.affinity import cores_near_gpu
from ibsync.sync.tensors.device_copy import DeviceCopy, Part

_T = TypeVar("_T")

PIECE_FLOATS = 4096 * _native.BLOCK_FLOATS
_SLOTS = 3  # One piece on its way to the host, one being merged, and one on its way back.


class DeviceContext(Context):
    """Merges a GPU's weights in rounds, on a thread of its own."""

    def __init__(
        self,
        buffer: _native.Buffer,
        parts: Sequence[Part],
        settings: Settings,
        check: Callable[[], None],
        merge_options: MergeOptions,
    ) -> None:
        super().__init__(buffer, settings, check, merge_options)
        self.rounds = 0
        self._device = parts[0].values.device
        self._copy = DeviceCopy(parts)
        self._staging = _StagingBuffer(self._copy)
        self._executor = futures.ThreadPoolExecutor(1, "ibsync-gpu", _settle_near, (self._device,))
        self._round: futures.Future[int] | None = None
        self._round_steps = 0  # The steps that the last round to begin holds.
        self._has_arrived = False
        self.take()

    def rebind_parts(self, parts: Sequence[Part]) -> None:
        """The same weights now lie in other tensors."""
        self._copy.rebind(parts)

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
        ready = self._staging.mark()

        def fetch() -> None:
            with closing(self._staging.pieces(ready, to_host=False)) as pieces:
                self._policy.take(pieces)

        self._await(self._executor.submit(fetch))
        self._copy.trade(has_arrived=True, keep_change=False)
        self._has_arrived = False

    def settle(self) -> None:
        self._end_round()
        super().settle()

    def assign(self, assignments: Sequence[Assignment]) -> None:
        for each in assignments:
            if each.start < len(self._copy.sent):  # What is not merged lies beyond.
                self._copy.assign(each.span, torch.from_numpy(each.values))
        super().assign(assignments)

    @property
    def held_steps(self) -> int:
        return self.steps - self._round_steps

    def baseline(self, span: slice) -> Weights:
        return self._copy.sent[span].cpu().numpy()

    def sample(self, most: int) -> WeightSample:
        self._refuse_capture()
        values = self._copy.sample(most).to("cpu", non_blocking=True)
        copied = self._staging.mark(blocking=False)

        def fetch() -> Weights:
            copied.synchronize()
            return values.numpy()

        return fetch

    def close(self) -> None:
        self._executor.shutdown()

    def _refuse_capture(self) -> None:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise InputError(
                "A CUDA graph cannot hold a merge. Give IBSync no optimizer, and call its step() "
                "after each replay."
            )

    def _step(self) -> None:
        self._refuse_capture()
        if self._round is None or self._round.done():
            self._end_round()
            self._begin_round(training=True)
        while self._count_unsettled() > self.max_staleness:
            if self._unsettled:
                self._wait(self._unsettled[0][0])
                continue
            began = time.monotonic()
            self._end_round()
            self.waited_s += time.monotonic() - began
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
        ready = self._staging.mark()

        def carry() -> int:
            with closing(self._staging.pieces(ready, to_host=True)) as pieces:
                return self._policy.merge(pieces, training=training, steps=steps)

        self._round = self._executor.submit(carry)

    def _end_round(self) -> int:
        """Return its ticket. A round that has failed stays, so every later call raises too."""
        if self._round is None:
            return 0
        ticket = self._await(self._round)
        self._round, self._has_arrived = None, True
        self._unsettled.append((ticket, self._round_steps))
        self.rounds += 1
        return ticket

    def _land(self) -> None:
        if self._has_arrived:
            self._copy.trade(has_arrived=True)
            self._has_arrived = False

    def _await(self, work: futures.Future[_T]) -> _T:
        while not futures.wait([work], CHECK_INTERVAL_S).done:
            self._check()
        return work.result()


class _StagingBuffer:
    """Carries the flat copy through a few slots of pinned memory, on the side stream."""

    def __init__(self, copy: DeviceCopy) -> None:
        self._device = device = copy.sent.device
        self._streams = streams_of(device)
        self._side = self._streams.Stream(device)
        self._sent, self._arrived = copy.sent.split(PIECE_FLOATS), copy.arrived.split(PIECE_FLOATS)
        pinned = device.type == "cuda"
        slots = [
            torch.empty(len(piece), dtype=torch.float32, device="cpu", pin_memory=pinned)
            for piece in self._sent[:_SLOTS]
        ]
        self._staged = [slots[i % _SLOTS][: len(piece)] for i, piece in enumerate(self._sent)]
        self._segments = [
            _native.Segments(
                [(index * PIECE_FLOATS, len(slot), slot.data_ptr(), _native.Format.FLOAT32)]
            )
            for index, slot in enumerate(self._staged)
        ]

    def mark(self, *, blocking: bool = True) -> Any:
        """An event that follows all that has been queued on this thread's stream."""
        event = self._streams.Event(
            **({"blocking": blocking} if self._device.type == "cuda" else {})
        )
        event.record(self._streams.current_stream(self._device))
        return event

    def pieces(self, ready: Any, *, to_host: bool) -> Generator[_native.Segments, None, None]:
        """Yield each piece of `sent` in host memory, and then copy what lies there to `arrived`."""

        def fill_slot(index: int) -> Any:
            if to_host and index < len(self._staged):
                self._staged[index].copy_(self._sent[index], non_blocking=True)
            return self.mark()

        with self._streams.stream(self._side):
            ready.wait(self._side)
            try:
                filled = [fill_slot(index) for index in range(_SLOTS)]
                for index, segments in enumerate(self._segments):
                    filled[index].synchronize()
                    yield segments
                    self._arrived[index].copy_(self._staged[index], non_blocking=True)
                    filled.append(fill_slot(index + _SLOTS))
            finally:
                self.mark().synchronize()


def streams_of(device: torch.device) -> Any:
    return getattr(torch, device.type)


def _settle_near(device: torch.device) -> None:
    """Pin the calling thread, and those that it starts, to the cores near the GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if near := (cores_near_gpu(device.index) or set()) & os.sched_getaffinity(0):
            os.sched_setaffinity(0, near)
