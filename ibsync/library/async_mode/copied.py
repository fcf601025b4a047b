"""Tensors that cannot be added up, such as counters and masks, and so are each rank's own.

The job holds their first values, or those of the last load, at the end of the flat buffer. There
they lie two bytes to a float, which is exact and finite. A table before them has a stamp for each:
a number that changes at each load, and a checksum that tells when all of that load has arrived.
"""

import itertools
import secrets
import zlib
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ibsync.engine import _native
from ibsync.library.async_mode.model_tensors import ModelTensors
from ibsync.library.model.inventory import Item, Role
from ibsync.library.model.serialization import bytes_of
from ibsync.sync.merge.context import Weights
from ibsync.sync.merge.policy import Assignment

_STAMP_FLOATS = 3
_ABSENT = -1  # In a stamp: the first rank had changed the tensor's form, and gave no values.


class CopiedTensors:
    """The copied tensors' part of the flat buffer, from `start` on."""

    def __init__(self, tensors: ModelTensors, start: int) -> None:
        self.items = [item for item in tensors.items if item.role == Role.COPIED]
        self._tensors, self._start = tensors, start
        self._stamps = np.zeros((len(self.items), _STAMP_FLOATS), np.float32)  # As last taken.
        self.end = start + self._stamps.size
        for item in self.items:
            item.start = self.end
            self.end += _count_floats(item)

    def write_first(self, flat: Weights) -> None:
        for index, item in enumerate(self.items):
            if item.name in self._tensors.changed_buffers:  # In an earlier job.
                flat[self._start + index * _STAMP_FLOATS] = _ABSENT
            else:
                flat[item.start : item.start + _count_floats(item)] = _words(item.tensor)

    def open(self, buffer: _native.Buffer) -> None:
        """Take a job's values, in the tensors that have their first form there and here."""
        buffer.read_part(self._stamps, self._start)
        changed, is_absent = self._tensors.changed_buffers, self._stamps[:, 0] == _ABSENT
        present = itertools.compress(self.items, ~is_absent)
        self.restore(buffer, [item for item in present if item.name not in changed])
        self._stamps[~is_absent] = 0  # A load may be still arriving.

    def differs(self, buffer: _native.Buffer, item: Item) -> bool:
        """Whether this rank's tensor is not the job's."""
        changed = item.name in self._tensors.changed_buffers
        return changed or not np.array_equal(_words(item.tensor), _read(buffer, item))

    def restore(self, buffer: _native.Buffer, items: Iterable[Item]) -> None:
        for item in items:
            if self.differs(buffer, item):
                self._write(item, _read(buffer, item))

    def assignments(self, item: Item) -> list[Assignment]:
        """What makes this rank's tensor the job's."""
        index, words = self.items.index(item), _words(item.tensor)
        self._stamps[index] = 1 + secrets.randbits(23), *_checksum(words)
        stamp = Assignment(self._start + index * _STAMP_FLOATS, self._stamps[index].copy(), True)
        return [Assignment(item.start, words.astype(np.float32), True), stamp]

    def take_loads(self, buffer: _native.Buffer) -> None:
        stamps = np.empty_like(self._stamps)
        buffer.read_part(stamps, self._start)
        if stamps.tobytes() != self._stamps.tobytes():
            for index in np.flatnonzero((stamps != self._stamps).any(1)):
                words = _read(buffer, self.items[index])
                if _checksum(words) == tuple(stamps[index, 1:]):
                    self._write(self.items[index], words)
                    self._stamps[index] = stamps[index]

    def _write(self, item: Item, words: NDArray[np.uint16]) -> None:
        values = torch.empty(item.template.shape, dtype=item.template.dtype, device="cpu")
        bytes_of(values).numpy()[:] = words.view(np.uint8)[: values.nbytes]
        self._tensors.overwrite(item.name, values)


def fingerprint(tensor: Tensor) -> int:
    return zlib.crc32(_words(tensor).data)


def _count_floats(item: Item) -> int:
    return (item.template.nbytes + 1) // 2


def _words(tensor: Tensor) -> NDArray[np.uint16]:
    values = bytes_of(tensor).to("cpu", copy=True).numpy()
    return np.pad(values, (0, len(values) % 2)).view("<u2")


def _read(buffer: _native.Buffer, item: Item) -> NDArray[np.uint16]:
    buffer.read_part(floats := np.empty(_count_floats(item), np.float32), item.start)
    return floats.astype("<u2")


def _checksum(words: NDArray[np.uint16]) -> tuple[int, int]:
    return divmod(zlib.crc32(words.data), 1 << 16)
