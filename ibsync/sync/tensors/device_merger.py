"""The merger of a GPU's flat copy. The host only reads the position and adds the delta.

The copy is cut into pieces, which a few threads share. Each has a stream and a slot of pinned
memory, so that one's copies overlap another's work on the host.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager

import torch
from torch import Tensor

from ibsync.engine import _native
from ibsync.sync.merge.policy import MergeOptions, Recipe
from ibsync.sync.merge.rate import MergeSample
from ibsync.sync.tensors import streams
from ibsync.sync.tensors.device_copy import DeviceCopy
from ibsync.sync.tensors.device_rule import Operands, compute_delta

PIECE_FLOATS = 4096 * _native.BLOCK_FLOATS
THREADS = 4  # Whatever OMP_NUM_THREADS says: they mostly wait for memory.


class _Slot:
    """One thread's stream, and room for a piece on the host and on the device."""

    def __init__(self, device: torch.device, floats: int) -> None:
        self._device, self._stream = device, streams.new_side_stream(device)
        self.on_host = streams.new_host_slot(device, floats)
        self.on_device = torch.empty(floats, dtype=torch.float32, device=device)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Queue the block's work on the stream, and then wait for it."""
        with streams.on_stream(self._device, self._stream):
            try:
                yield
            finally:
                streams.mark(self._device).synchronize()


class DeviceMerger:
    """Merges `copy.sent`, and leaves the result in `copy.arrived`. It is a `Merger`.

    The work that filled the copy must have run. Each call returns once its own work has.
    """

    def __init__(
        self, buffer: _native.Buffer, copy: DeviceCopy, merge_options: MergeOptions
    ) -> None:
        self.ticket = 0
        self._buffer, self._copy, self._averaged_spans = buffer, copy, merge_options.averaged
        looks_ahead = merge_options.look_ahead > 0
        self._lead = copy.sent.new_zeros(len(copy.sent) * looks_ahead, dtype=torch.bfloat16)
        self._has_lead = False  # If not, it is all zeros and is not read.
        self._cut_pieces()
        self._tickets: list[int] = []  # Of the pieces of the merge that is under way.
        self._not_finite: list[int] = []

    def follow_thaw(self) -> None:
        """The copy has made room for more weights."""
        if len(self._lead):
            self._lead = self._copy.packing.widen(self._lead, self._packing)
        self._threads.shutdown()
        self._cut_pieces()

    def merge(self, recipe: Recipe) -> int | None:
        self._has_lead |= recipe.look_ahead > 0
        self._tickets, self._not_finite = [], []
        self._for_each_piece(functools.partial(self._merge_piece, recipe))
        self.ticket = max(self._tickets)
        if self._not_finite:
            self.discard_lead((0, self._packing.end))  # Some of it was never handed over.
        elif not recipe.look_ahead and recipe.rule != _native.Rule.ALONE:
            self._has_lead = False
        return min(self._not_finite, default=None)

    def sample(self) -> MergeSample:
        with self._slots[0].finishing():
            record = self._record.to("cpu", non_blocking=True)
        return MergeSample(*record.numpy())

    def take(self) -> None:
        self._for_each_piece(self._take_piece)

    def discard_lead(self, span: tuple[int, int]) -> None:
        with self._slots[0].finishing():
            self._lead[self._packing.pack(*span)].zero_()

    def discard_change(self, span: tuple[int, int]) -> None:
        with self._slots[0].finishing():
            packed = self._packing.pack(*span)
            self._base[packed].copy_(self._sent[packed])

    def close(self) -> None:
        self._threads.shutdown()

    def _cut_pieces(self) -> None:
        copy = self._copy
        self._sent, self._base, self._packing = copy.sent, copy.arrived, copy.packing
        floats, device = len(copy.sent), copy.sent.device
        self._pieces = [
            slice(start, min(start + PIECE_FLOATS, floats))
            for start in range(0, floats, PIECE_FLOATS)
        ]
        averaged = [self._packing.pack(*span) for span in self._averaged_spans]
        self._averaged = {piece.start: _mask(piece, averaged, device) for piece in self._pieces}
        self._slots = [_Slot(device, each.stop - each.start) for each in self._pieces[:THREADS]]
        self._threads = streams.start_threads(device, len(self._slots))
        self._stride = _native.record_stride(self._buffer.floats - self._packing.end + floats)
        self._record = copy.sent.new_zeros(4, -(-floats // self._stride))

    def _read(self, on_host: Tensor, piece: slice) -> None:
        for part, start in self._packing.unpack(piece):
            self._buffer.read_part(on_host.numpy()[part], start)

    def _for_each_piece(self, work: Callable[[_Slot, slice], None]) -> None:
        def run(first: int) -> None:
            for piece in self._pieces[first :: len(self._slots)]:
                work(self._slots[first], piece)

        runs = [self._threads.submit(run, first) for first in range(1, len(self._slots))]
        try:
            run(0)
        finally:
            futures.wait(runs)
        for each in runs:
            each.result()

    def _take_piece(self, slot: _Slot, piece: slice) -> None:
        on_host = slot.on_host[: piece.stop - piece.start]
        self._read(on_host, piece)
        with slot.finishing():
            self._base[piece].copy_(on_host, non_blocking=True)

    def _merge_piece(self, recipe: Recipe, slot: _Slot, piece: slice) -> None:
        if self._not_finite:
            return
        count = piece.stop - piece.start
        on_host, values = slot.on_host[:count], slot.on_device[:count]
        lead, averaged = self._lead[piece] if self._has_lead else None, self._averaged[piece.start]
        if takes := recipe.rule != _native.Rule.ALONE:
            self._read(on_host, piece)
        with slot.finishing():
            if takes:
                values.copy_(on_host, non_blocking=True)
            operands = Operands(self._sent[piece], self._base[piece], values, lead, averaged)
            with self._recording(recipe, operands, piece):
                compute_delta(recipe, operands)
            on_host.copy_(values, non_blocking=True)
        for part, start in self._packing.unpack(piece):
            ticket, not_finite = _native.add_delta(self._buffer, on_host.numpy()[part], start)
            self._tickets.append(ticket)
            if not_finite is not None:
                self._not_finite.append(not_finite)
                return

    @contextmanager
    def _recording(self, recipe: Recipe, operands: Operands, piece: slice) -> Iterator[None]:
        """Keep the piece's part of the sample, as the engine's merger does."""
        if recipe.rule != _native.Rule.ADAPTIVE:
            yield
            return
        stride = self._stride
        chosen = slice(-piece.start % stride, None, stride)
        sent, base, values = (each[chosen] for each in operands[:3])
        record = self._record[:, -(-piece.start // stride) :][:, : len(base)]
        record[:3] = torch.stack([base, sent - base, values - base])
        yield
        record[3] = values
        if operands.averaged is not None:
            record.masked_fill_(operands.averaged[chosen], 0)


def _mask(piece: slice, averaged: Sequence[slice], device: torch.device) -> Tensor | None:
    """Which of the piece's values are running statistics. None if none is."""
    mask = torch.zeros(piece.stop - piece.start, dtype=torch.bool, device="cpu")
    for span in averaged:
        mask[max(span.start - piece.start, 0) : max(span.stop - piece.start, 0)] = True
    return mask.to(device) if mask.any() else None
