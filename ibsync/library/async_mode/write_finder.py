"""Finds, value by value, what the user's code has written between an optimizer's steps.

It compares the weights themselves, so the route of a write does not matter.
"""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ibsync.engine import _native
from ibsync.library.async_mode.load_detector import WriteFinder
from ibsync.library.model.array import sparse_zeros
from ibsync.library.model.runs import Run, cut_into_runs
from ibsync.sync.merge.context import Weights
from ibsync.sync.tensors import streams
from ibsync.sync.tensors.device_copy import Part

_FORMATS = {
    torch.float32: _native.Format.FLOAT32,
    torch.bfloat16: _native.Format.BFLOAT16,
    torch.float16: _native.Format.FLOAT16,
}
_SEGMENT_VALUES = 1 << 16  # A GPU gives each segment only one block of threads.


class BaselineFinder(WriteFinder):
    """For weights in host memory.

    After a merge these equal its baseline, so only a step that no merge follows needs a record of
    them. `is_trained` says whether a step may change a tensor.
    """

    def __init__(self, baseline: Weights, is_trained: Callable[[int], bool]) -> None:
        self._baseline, self._is_trained = baseline, is_trained
        self._parts: Sequence[Part] = ()
        self._copy: Weights | None = None
        self._unwritten = baseline  # Or the copy: what the weights would be with no writes.
        self._changes: dict[int, Weights] = {}  # Taken before a step adds its own.
        self._record: _native.HeldSteps | None = None  # Made when a step is first held.
        self._held: _native.HeldSteps | None = None  # The same, while the weights hold steps.

    def bind(self, parts: Sequence[Part]) -> None:
        rows = [(start, len(each), each.data_ptr(), _FORMATS[each.dtype]) for start, each in parts]
        if [len(each) for _, each in parts] != [len(each) for _, each in self._parts]:
            self._held = self._record = None  # A tensor has thawed, just before a merge.
        self._parts, self._scan = parts, _native.WeightScan(rows)

    def look(self) -> None:
        if self._held:
            self._largest = self._held.largest_changes(self._scan, torch.get_num_threads())
        else:
            self._largest = self._scan.largest_changes(self._unwritten, torch.get_num_threads())
        written = filter(self._is_trained, np.flatnonzero(self._largest).tolist())
        self._changes = {tensor: self._subtract(tensor) for tensor in written}

    def hold_step(self) -> None:
        self._changes = {}
        self._held = self._record = self._record or _native.HeldSteps(self._scan, self._baseline)
        self._held.record(self._scan, torch.get_num_threads())

    def skip_step(self) -> None:
        if self._copy is None:
            self._copy = sparse_zeros(len(self._baseline))
        copy = torch.from_numpy(self._copy)
        for tensor, (start, values) in enumerate(self._parts):
            span = slice(start, start + len(values))
            if tensor in self._changes:
                copy[span] = values - torch.from_numpy(self._changes[tensor])
            elif self._largest[tensor]:
                self._copy[span] = self._unwritten[span]
            else:
                copy[span] = values
        self._unwritten = self._copy

    def reset(self) -> None:
        self._changes, self._unwritten, self._held = {}, self._baseline, None

    def largest(self) -> Weights:
        return self._largest

    def change(self, tensor: int) -> Weights:
        return self._changes[tensor] if tensor in self._changes else self._subtract(tensor)

    def _subtract(self, tensor: int) -> Weights:
        if self._held:
            return self._held.change(self._scan, tensor)
        start, values = self._parts[tensor]
        unwritten = torch.from_numpy(self._unwritten[start : start + len(values)])
        return (values - unwritten.to(values.dtype)).float().numpy()


class CopyFinder(WriteFinder):
    """For weights on a GPU, which hold steps that are not merged yet.

    It keeps a copy of what they would be with no writes, in their own dtype. From `look` until the
    step's end the copy holds the writes instead. Only `largest` and `change` wait for a GPU.
    """

    def __init__(self) -> None:
        self._runs: list[_KeptRun] = []
        self._numbers: list[int] = []  # Of the parts that are not empty, as a frozen one is.
        self._holds_writes = False

    def bind(self, parts: Sequence[Part]) -> None:
        self._device = parts[0].values.device
        numbers = [number for number, (_, values) in enumerate(parts) if len(values)]
        if numbers != self._numbers:  # A tensor has thawed, just before a merge.
            self._numbers, self._count, self._runs = numbers, len(parts), []
            self._holds_writes = False
        groups = cut_into_runs(parts[number].values for number in numbers)
        self._runs = self._runs or list(map(_KeptRun, groups))
        for run, group in zip(self._runs, groups, strict=True):
            run.pieces = [piece for _, piece in group]
        tensors = [tensor for run in self._runs for tensor in run.segment_tensors]
        self._first_segments = np.searchsorted(tensors, range(len(numbers)))

    def look(self) -> None:
        if self._holds_writes:  # A step has raised, or one optimizer's step calls another's.
            return
        self._flip()
        found = torch.cat([run.find_largest() for run in self._runs])
        self._found = found.to("cpu", non_blocking=True)
        self._copied = streams.mark(self._device, blocking=False)

    def skip_step(self) -> None:
        if self._holds_writes:
            self._flip()
        else:
            self.reset()

    def reset(self) -> None:
        self._holds_writes = False
        for run in self._runs:
            torch.cat(run.pieces, out=run.kept)

    def largest(self) -> Weights:
        self._copied.synchronize()
        largest = np.zeros(self._count, np.float32)
        largest[self._numbers] = np.maximum.reduceat(self._found.numpy(), self._first_segments)
        return largest

    def change(self, tensor: int) -> Weights:
        pieces = [piece for run in self._runs for piece in run.kept_of(self._numbers.index(tensor))]
        return torch.cat(pieces).to("cpu", torch.float32).numpy()

    def _flip(self) -> None:
        self._holds_writes = not self._holds_writes
        for run in self._runs:
            torch.sub(torch.cat(run.pieces), run.kept, out=run.kept)


class _KeptRun:
    """A run of the weights, and its part of the copy."""

    def __init__(self, group: Run) -> None:
        self._tensors = [tensor for tensor, _ in group]
        self.pieces = [piece for _, piece in group]
        with torch.inference_mode(False):
            self.kept = torch.cat(self.pieces)
        segments = [(n, len(each)) for n, piece in group for each in piece.split(_SEGMENT_VALUES)]
        self.segment_tensors = [tensor for tensor, _ in segments]
        self._lengths = torch.tensor([count for _, count in segments], device=self.kept.device)

    def find_largest(self) -> Tensor:
        sizes = self.kept.abs()
        return torch.segment_reduce(sizes, "max", lengths=self._lengths, unsafe=True).float()

    def kept_of(self, tensor: int) -> list[Tensor]:
        pieces = self.kept.split(list(map(len, self.pieces)))
        return list(itertools.compress(pieces, (each == tensor for each in self._tensors)))
