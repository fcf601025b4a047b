"""Finds, value by value, what the user's code has written between an optimizer's steps.

It compares the weights themselves, so the route of a write does not matter.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ibsync.engine import _native
from ibsync.library.async_mode.load_detector import WriteFinder
from ibsync.library.model.runs import Run, cut_into_runs
from ibsync.sync.merge.context import Weights, sample_stride
from ibsync.sync.tensors import streams
from ibsync.sync.tensors.device_copy import Part

_FORMATS = {
    torch.float32: _native.Format.FLOAT32,
    torch.bfloat16: _native.Format.BFLOAT16,
    torch.float16: _native.Format.FLOAT16,
}
_SEGMENT_VALUES = 1 << 16  # A GPU gives each segment only one block of threads.
_MOST_COPIED_VALUES = 1 << 16  # Of a parameter, after a step that waits for a later merge.
_SAMPLED_VALUES = 16  # Of a larger one.
_BLOCK = _native.BLOCK_FLOATS


class BaselineFinder(WriteFinder):
    """For weights in host memory.

    After a merge these equal its baseline, so only a step that no merge follows needs a record of
    them. `is_trained` says whether a step may change a tensor. Buffers begin at `first_buffer`.
    """

    def __init__(
        self, baseline: Weights, is_trained: Callable[[int], bool], first_buffer: int
    ) -> None:
        self._baseline, self._is_trained = baseline, is_trained
        self._copy: Weights | None = None
        self._unwritten = baseline  # Or the copy: what the weights would be with no writes.
        self._changes: dict[int, Weights] = {}  # Taken before a step adds its own.
        self._held, self._is_held = _HeldWeights(baseline, first_buffer), False

    def bind(self, parts: Sequence[Part]) -> None:
        self._parts, self._scan = parts, _native.WeightScan(_rows(parts))
        self._held.bind(parts)

    def look(self) -> None:
        if self._is_held:
            self._largest = self._held.largest_changes()
        else:
            self._largest = self._scan.largest_changes(self._unwritten, torch.get_num_threads())
        written = filter(self._is_trained, np.flatnonzero(self._largest).tolist())
        self._changes = {tensor: self._subtract(tensor) for tensor in written}

    def hold_step(self) -> None:
        self._changes, self._is_held = {}, True
        self._held.record()

    def skip_step(self) -> None:
        if self._copy is None:
            self._copy = np.zeros_like(self._baseline)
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
        self._changes, self._unwritten, self._is_held = {}, self._baseline, False

    def largest(self) -> Weights:
        return self._largest

    def change(self, tensor: int) -> Weights:
        return self._changes[tensor] if tensor in self._changes else self._subtract(tensor)

    def _subtract(self, tensor: int) -> Weights:
        if self._is_held:
            return self._held.change(tensor)
        return _subtract(self._parts[tensor], self._unwritten)


class _HeldWeights:
    """A record of weights that hold steps which are not merged yet.

    It has a copy of the buffers and of the small parameters. Of the others it has a sample and a
    checksum of each block, so their change is known only with the held steps of the same blocks.
    """

    def __init__(self, baseline: Weights, first_buffer: int) -> None:
        self._baseline, self._first_buffer = baseline, first_buffer
        self._copy = np.empty(0, np.float32)

    def bind(self, parts: Sequence[Part]) -> None:
        self._count = len(parts)
        self._copied: dict[int, Part] = {}  # With their places in the copy.
        self._summed: dict[int, Part] = {}
        end = 0
        for tensor, part in enumerate(parts):
            if len(part.values) <= _MOST_COPIED_VALUES or part.start >= self._first_buffer:
                self._copied[tensor], end = Part(end, part.values), end + len(part.values)
            else:
                self._summed[tensor] = part
        if len(self._copy) != end:
            self._copy = np.empty(end, np.float32)
        self._copied_scan = _native.WeightScan(_rows(self._copied.values()))
        self._summed_scan = _native.WeightScan(rows := _rows(self._summed.values()))
        self._segments = _native.Segments(rows)
        self._blocks, self._sampled, blocks, sampled = {}, {}, 0, 0
        for tensor, (_, values) in self._summed.items():
            count, stride = len(values), sample_stride(len(values), _SAMPLED_VALUES)
            self._blocks[tensor] = slice(blocks, blocks := blocks - (-count // _BLOCK))
            self._sampled[tensor] = slice(sampled, sampled := sampled - (-count // stride))

    def record(self) -> None:
        self._copied_scan.copy_to(self._copy)
        self._sample = self._segments.sample(_SAMPLED_VALUES)
        self._checksums = self._summed_scan.block_checksums(torch.get_num_threads())

    def largest_changes(self) -> Weights:
        largest, threads = np.zeros(self._count, np.float32), torch.get_num_threads()
        largest[list(self._copied)] = self._copied_scan.largest_changes(self._copy, threads)
        self._is_written = self._summed_scan.block_checksums(threads) != self._checksums
        if not self._is_written.any():
            return largest
        with np.errstate(all="ignore"):
            sampled = self._segments.sample(_SAMPLED_VALUES) - self._sample
        for tensor, blocks in self._blocks.items():
            if self._is_written[blocks].any():
                change = sampled[self._sampled[tensor]]
                is_dense = 4 * np.count_nonzero(change) > len(change)
                largest[tensor] = np.abs(change if is_dense else self.change(tensor)).max()
        return largest

    def change(self, tensor: int) -> Weights:
        if tensor in self._copied:
            return _subtract(self._copied[tensor], self._copy)
        change = _subtract(self._summed[tensor], self._baseline)
        change[~self._is_written[self._blocks[tensor]].repeat(_BLOCK)[: len(change)]] = 0
        return change


def _rows(parts: Iterable[Part]) -> list[tuple[int, int, int, _native.Format]]:
    return [(start, len(each), each.data_ptr(), _FORMATS[each.dtype]) for start, each in parts]


def _subtract(part: Part, earlier: Weights) -> Weights:
    start, values = part
    before = torch.from_numpy(earlier[start : start + len(values)])
    return (values - before.to(values.dtype)).float().numpy()


class CopyFinder(WriteFinder):
    """For weights on a GPU, which hold steps that are not merged yet.

    It keeps a copy of what they would be with no writes, in their own dtype. From `look` until the
    step's end the copy holds the writes instead. Only `largest` and `change` wait for a GPU.
    """

    def __init__(self) -> None:
        self._runs: list[_KeptRun] = []
        self._holds_writes = False

    def bind(self, parts: Sequence[Part]) -> None:
        self._device = parts[0].values.device
        groups = cut_into_runs(values for _, values in parts)
        self._runs = self._runs or list(map(_KeptRun, groups))
        for run, group in zip(self._runs, groups, strict=True):
            run.pieces = [piece for _, piece in group]
        tensors = [tensor for run in self._runs for tensor in run.segment_tensors]
        self._first_segments = np.searchsorted(tensors, range(len(parts)))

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
        largest: Weights = np.maximum.reduceat(self._found.numpy(), self._first_segments)
        return largest

    def change(self, tensor: int) -> Weights:
        pieces = [piece for run in self._runs for piece in run.kept_of(tensor)]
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
