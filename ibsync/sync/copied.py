"""Tensors that cannot be merged. All ranks start with rank 0's, and end with the leader's."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ibsync.sync.inventory import Item, describe
from ibsync.sync.merging import Weights

# Counters are small. What is large is a mask or a frozen layer, and has not changed.
_MAX_FINAL_BYTES = 1 << 20


class CopiedTensors:
    """They lie at the end of the flat buffer, two bytes to a float, which is exact and finite."""

    def __init__(self, items: Sequence[Item], start: int) -> None:
        self._sized = [(item, item.find().nbytes) for item in items]
        self._small = []
        self.end, total_bytes = start, 0
        for item, size in sorted(self._sized, key=lambda pair: pair[1]):
            item.start = self.end
            self.end += (size + 1) // 2
            total_bytes += size
            if total_bytes <= _MAX_FINAL_BYTES:
                self._small.append((item, size))

    def write_to(self, flat: Weights) -> None:
        for item, size in self._sized:
            words = np.pad(_read(item.find()), (0, size % 2)).view("<u2")
            flat[item.start : item.start + len(words)] = words

    def read_from(self, flat: Weights) -> None:
        for item, size in self._sized:
            words = flat[item.start : item.start + (size + 1) // 2].astype("<u2")
            _write(item.find(), words.view(np.uint8)[:size])

    def export_small(self) -> bytes:
        """Each follows a byte that tells whether it still has the form that it started with."""
        return b"".join(
            b"\1" + _read(item.find()).tobytes() if _is_intact(item) else bytes(1 + size)
            for item, size in self._small
        )

    def import_small(self, exported: bytes) -> None:
        rest = np.frombuffer(exported, np.uint8)
        for item, size in self._small:
            if rest[0] and _is_intact(item):
                _write(item.find(), rest[1 : 1 + size].copy())
            rest = rest[1 + size :]


def _is_intact(item: Item) -> bool:
    return (tensor := item.find()) is not None and describe(tensor) == item.form


def _read(tensor: Tensor) -> NDArray[np.uint8]:
    plain = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    plain.view(tensor.shape).copy_(tensor.data)
    return plain.view(torch.uint8).numpy()


def _write(tensor: Tensor, values: NDArray[np.uint8]) -> None:
    if not np.array_equal(_read(tensor), values):
        source = torch.from_numpy(values).view(tensor.dtype).view(tensor.shape)
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())  # If expanded.
        tensor.data[once].copy_(source[once])
