"""A frozen tensor, of which a rank holds only the model's own copy and some checksums."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ibsync.library.model.blocks import BLOCK_VALUES, digest_sums, sum_blocks
from ibsync.library.model.inventory import Item

PIECE_BLOCKS = 64  # Each piece has a digest, and travels as one message.
PIECE_VALUES = PIECE_BLOCKS * BLOCK_VALUES
_RUN_VALUES = 1024 * BLOCK_VALUES  # Bounds the temporaries.
_ROUNDINGS = 32  # Of the largest value. A block's roundings add up to its size's root at most.

Blocks = NDArray[np.bool_]


class FrozenTensor:
    """Tells whether, and in which blocks, a tensor differs from the job's frozen values."""

    def __init__(self, item: Item, values: Tensor) -> None:
        self.item, self.pieces = item, count_pieces(len(values))
        self.before_step: Tensor | None = None  # A copy, once an optimizer may change it.
        self._checksums = sum_blocks(values)  # Of the job's values, once those have come.
        self._totals = _total_blocks(values)  # Likewise.
        self.values, self._address, self._version = values, values.data_ptr(), item.version
        self.is_suspect = False
        self.is_mostly_written = False  # By a sample, since it last held the job's values.

    def rebind(self, values: Tensor) -> None:
        if values.data_ptr() != self._address:
            self.is_suspect = True
        self.values, self._address = values, values.data_ptr()

    @property
    def unstepped(self) -> Tensor:
        """Its values, without what optimizers have added since the last merge."""
        return self.values if self.before_step is None else self.before_step

    def seems_changed(self) -> bool:
        return self.is_suspect or self._version != self.item.version

    def find_changes(self) -> Blocks:
        """Read all of it."""
        self.is_suspect = False  # First, as the job's thread may set it at any time.
        changed: Blocks = sum_blocks(self.unstepped) != self._checksums
        if changed.any() or self.before_step is not None:
            self.is_suspect = True
        else:
            self._version, self.is_mostly_written = self.item.version, False
        return changed

    def is_only_rounded(self) -> bool:
        """Whether no block's total has moved further than the rounding of its values explains."""
        values = self.unstepped
        largest = max(abs(float(each)) for each in values.aminmax())
        slack = _ROUNDINGS * torch.finfo(values.dtype).eps * largest
        return bool((np.abs(_total_blocks(values) - self._totals) <= slack).all())

    def check_run(self, start: int, stop: int) -> None:
        """Make it suspect if it has been written between these edges of blocks."""
        known = self._checksums[start // BLOCK_VALUES : stop // BLOCK_VALUES]
        if sum_blocks(self.values[start:stop]).tobytes() != known.tobytes():
            self.is_suspect = True

    def digest(self, piece: int) -> bytes:
        return digest_sums(self._checksums[_blocks_of(piece)])

    def copy_piece(self, piece: int) -> Tensor | None:
        """On any thread. None if it has been freed, or does not hold the job's values."""
        values = self.values
        end = (int(values.storage_offset()) + len(values)) * values.element_size()
        if values.untyped_storage().nbytes() < end:
            return None
        copy = values[_values_of(piece)].to("cpu", copy=True)
        if digest_sums(sum_blocks(copy)) == self.digest(piece):
            return copy
        self.is_suspect = True
        return None

    def note_piece(self, piece: int, values: Tensor) -> None:
        """These are the job's values."""
        self._checksums[_blocks_of(piece)] = sum_blocks(values)
        self._totals[_blocks_of(piece)] = _total_blocks(values)

    def write_piece(self, piece: int, values: Tensor) -> None:
        with torch.inference_mode():  # The tensor may have been made in it.
            self.values[_values_of(piece)] = values


def count_pieces(values: int) -> int:
    return -(-values // PIECE_VALUES)


def _total_blocks(values: Tensor) -> NDArray[np.float32]:
    whole = len(values) // BLOCK_VALUES * BLOCK_VALUES
    runs = [run.view(-1, BLOCK_VALUES) for run in values[:whole].split(_RUN_VALUES)]
    runs += [values[None, whole:]] * (whole < len(values))
    return torch.cat([run.sum(1, dtype=torch.float32) for run in runs]).cpu().numpy()


def _values_of(piece: int) -> slice:
    return slice(piece * PIECE_VALUES, (piece + 1) * PIECE_VALUES)


def _blocks_of(piece: int) -> slice:
    return slice(piece * PIECE_BLOCKS, (piece + 1) * PIECE_BLOCKS)
