"""Reads the frozen tensors, a share in each step, for writes that no version and no sample shows.

A sweep only marks tensors as suspect. `FrozenTensor.find_changes` has the last word.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ibsync.library.async_mode.frozen_tensor import PIECE_VALUES, FrozenTensor
from ibsync.sync.tensors import streams

# Each step reads at least so many values, and enough to read all in so many steps.
_LEAST_READ_VALUES, _SWEEP_STEPS = 1 << 19, 64


class HostSweep:
    """For tensors in host memory. It compares their blocks' own checksums."""

    _run_values = 4 * PIECE_VALUES

    def __init__(self, tensors: Mapping[int, FrozenTensor]) -> None:
        self._tensors = tensors
        self._runs = deque(  # Each is a tensor's number, and where the run starts in it.
            (number, start)
            for number, each in tensors.items()
            for start in range(0, len(each.values), self._run_values)
        )
        total = sum(len(each.values) for each in tensors.values())
        self._share_values = max(_LEAST_READ_VALUES, -(-total // _SWEEP_STEPS))

    def keep(self, tensors: Mapping[int, FrozenTensor]) -> None:
        """Only these are still frozen."""
        self._tensors, self._runs = tensors, deque(run for run in self._runs if run[0] in tensors)

    def read_share(self) -> None:
        for number, start in self._next_share():
            self._tensors[number].check_run(start, start + self._run_values)

    def read_all(self) -> None:
        for each in self._tensors.values():
            each.is_suspect = True

    def _next_share(self) -> Iterator[tuple[int, int]]:
        due = self._share_values
        for _ in range(len(self._runs)):
            if due <= 0:
                return
            number, start = self._runs[0]
            self._runs.rotate(-1)
            due -= min(self._run_values, len(self._tensors[number].values) - start)
            yield number, start


class DeviceSweep(HostSweep):
    """For tensors on a GPU, which adds them up itself. A share's result is read a step later."""

    _run_values = 1 << 22  # Bounds the temporaries.

    def __init__(self, tensors: Mapping[int, FrozenTensor]) -> None:
        super().__init__(tensors)
        self._sums = {run: self._add_up(*run) for run in self._runs}
        self._queued: tuple[list[tuple[int, int]], Tensor, Any] | None = None

    def read_share(self) -> None:
        self._collect()
        self._queue(list(self._next_share()))

    def read_all(self) -> None:
        self._queue(list(self._runs))
        self._collect()

    def _queue(self, runs: list[tuple[int, int]]) -> None:
        if runs:
            now = torch.stack([self._add_up(*run) for run in runs])
            differ = (now != torch.stack([self._sums[run] for run in runs])).any(1)
            found = differ.to("cpu", non_blocking=True)
            self._queued = runs, found, streams.mark(now.device, blocking=False)

    def _collect(self) -> None:
        if self._queued:
            (runs, found, copied), self._queued = self._queued, None
            copied.synchronize()
            for number, _ in itertools.compress(runs, found.tolist()):
                if tensor := self._tensors.get(number):
                    tensor.is_suspect = True

    def _add_up(self, number: int, start: int) -> Tensor:
        """Fletcher's two sums."""
        values = self._tensors[number].values[start : start + self._run_values]
        words = values.view(torch.int32 if values.element_size() == 4 else torch.int16)
        sums = words.cumsum(0, dtype=torch.int64)
        return torch.stack([sums[-1], sums.sum()])
