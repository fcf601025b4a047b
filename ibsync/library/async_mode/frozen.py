"""The large frozen parameters of a model, which stay out of the flat buffer until they change.

Their places in the buffer stay blank. Rank 0 chooses them, and says so in a table at the buffer's
end. That has a digest for each piece of every large parameter, two bytes to a float, and zeros for
the parameters that are not frozen. `thawing` brings one into the buffer.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ibsync.engine import _native
from ibsync.errors import DivergedError
from ibsync.library.async_mode.frozen_sweep import DeviceSweep, HostSweep
from ibsync.library.async_mode.frozen_tensor import (
    PIECE_BLOCKS,
    Blocks,
    FrozenTensor,
    count_pieces,
)
from ibsync.library.model import inventory
from ibsync.library.model.blocks import DIGEST_BYTES
from ibsync.library.model.inventory import Item
from ibsync.library.model.serialization import bytes_of
from ibsync.sync.engines.frozen import Piece
from ibsync.sync.merge.context import Weights
from ibsync.sync.tensors import contexts
from ibsync.sync.tensors.device_copy import Part

LEAST_VALUES = 1 << 14  # A smaller tensor costs less in the buffer than its checks would.
_DIGEST_FLOATS = DIGEST_BYTES // 2


class FrozenTensors:
    """The frozen ones among the merged `items`, by number. It is a `FrozenStore`.

    Its table lies in the flat buffer from `start` up to `end`.
    """

    def __init__(self, items: Sequence[Item], parts: Sequence[Part], start: int) -> None:
        self.tensors: dict[int, FrozenTensor] = {}  # This rank's choice, and then the job's.
        self.unwanted: set[int] = set()  # Frozen in the job, but this rank is to merge them.
        self._items, self._parts, self._start, self.end = items, parts, start, start
        self._rows: dict[int, slice] = {}  # In the table.
        for number, (item, (_, values)) in enumerate(zip(items, parts, strict=True)):
            if len(values) >= LEAST_VALUES and not item.is_buffer:
                first, self.end = self.end, self.end + _DIGEST_FLOATS * count_pieces(len(values))
                self._rows[number] = slice(first - start, self.end - start)
        self._thawed: set[int] = set()  # In any job. They are not frozen again.
        self._lacking: dict[int, set[int]] = {}  # Pieces, by tensor.
        self._staged: dict[Piece, Tensor] | None = None  # None if pieces are written as they come.
        self._knows_job = False
        self.sweep = HostSweep({})

    @property
    def has_any(self) -> bool:
        return bool(self.tensors)

    def choose(self, *, may_freeze: bool, stages: bool) -> None:
        """Before each job. With `stages`, the model stays as it is until `open`.

        Where no parameter is trained, the loop changes them by some other means.
        """
        for each in self.tensors.values():
            if each.find_changes().any():
                check_finite(each.item.name, each.values)
        may_freeze &= any(item.may_be_stepped for item in self._items)
        self._knows_job, self._lacking, self._staged = False, {}, {} if stages else None
        self.tensors = {
            number: FrozenTensor(self._items[number], self._parts[number].values)
            for number in self._rows
            if may_freeze and number not in self._thawed and not self._items[number].may_be_stepped
        }

    def write_first(self, flat: Weights) -> None:
        for number, tensor in self.tensors.items():
            digests = b"".join(map(tensor.digest, range(tensor.pieces)))
            flat[self._start : self.end][self._rows[number]] = np.frombuffer(digests, "<u2")

    def read_digests(self, buffer: _native.Buffer) -> None:
        buffer.read_part(table := np.empty(self.end - self._start, np.float32), self._start)
        own, tensors = self.tensors, {}
        for number, rows in self._rows.items():
            if (digests := table[rows].astype("<u2").reshape(-1, _DIGEST_FLOATS)).any():
                values = self._parts[number].values
                tensors[number] = each = own.get(number) or FrozenTensor(
                    self._items[number], values
                )
                self._lacking[number] = {
                    piece
                    for piece, row in enumerate(digests)
                    if row.tobytes() != each.digest(piece)
                }
        self.tensors, self.unwanted, self._knows_job = tensors, tensors.keys() - own, True

    def find_lacking(self, thawed: int) -> Iterator[Piece]:
        for number, pieces in list(self._lacking.items()):
            if thawed >> number & 1 or not pieces:
                self._lacking.pop(number, None)
            else:
                yield from zip(itertools.repeat(number), pieces)

    def export(self, piece: Piece) -> bytes:
        number, index = piece
        tensor = self.tensors.get(number) if self._knows_job else None
        if tensor is None or index in self._lacking.get(number, ()):
            return b""
        values = (self._staged or {}).get(piece)
        values = tensor.copy_piece(index) if values is None else values
        return b"" if values is None else bytes_of(values).numpy().tobytes()

    def accept(self, piece: Piece, content: bytes) -> None:
        number, index = piece
        if index not in self._lacking.get(number, ()):
            return
        tensor = self.tensors[number]
        values = torch.frombuffer(bytearray(content), dtype=tensor.values.dtype)
        tensor.note_piece(index, values)
        if self._staged is None:
            tensor.write_piece(index, values)
        else:
            self._staged[piece] = values
        self._lacking[number].remove(index)

    def open(self) -> None:
        """Once the job has started: give the model all that has come."""
        for (number, index), values in (self._staged or {}).items():
            self.tensors[number].write_piece(index, values)
        self._staged = None
        is_on_host = contexts.is_in_host_memory(self._parts[0].values)
        self.sweep = (HostSweep if is_on_host else DeviceSweep)(self.tensors)

    def rebind(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        for number, tensor in self.tensors.items():
            tensor.rebind(parts[number].values)

    def drop(self, numbers: Sequence[int]) -> None:
        """These are merged from now on."""
        self._thawed.update(numbers)
        self.tensors = {n: each for n, each in self.tensors.items() if n not in self._thawed}
        self.sweep.keep(self.tensors)

    def copy_trainable(self) -> None:
        """Before an optimizer's step: keep the values of those that it may change."""
        for each in self.tensors.values():
            if each.item.may_be_stepped and each.before_step is None:
                with torch.inference_mode(False):
                    each.before_step, each.is_suspect = each.values.clone(), True

    def find_changes(self, read_in_full: int) -> dict[int, Blocks]:
        """The written blocks of each written tensor. Those with a bit in the mask are all read."""
        found = {
            number: each.find_changes()
            for number, each in self.tensors.items()
            if read_in_full >> number & 1 or each.seems_changed()
        }
        return {number: blocks for number, blocks in found.items() if blocks.any()}

    def want_again(self, changes: dict[int, Blocks]) -> None:
        """Have the pieces with these blocks fetched. With no changes, stop fetching."""
        self._lacking = {
            number: set((np.flatnonzero(blocks) // PIECE_BLOCKS).tolist())
            for number, blocks in changes.items()
        }


def check_finite(name: str, values: Tensor) -> None:
    if not inventory.can_merge(values):
        raise DivergedError(
            f"A value of {name} is not finite; it was kept from the other solvers. "
            "Check what was written to it, or lower the learning rate."
        )
