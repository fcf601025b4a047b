"""Checksums of a large tensor's blocks, by which ranks compare it without sending it."""

import hashlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ibsync.engine import _native

BLOCK_VALUES = 1024
DIGEST_BYTES = 8
_COPIED_VALUES = 1024 * BLOCK_VALUES  # From a GPU, at a time.

Checksums = NDArray[np.uint64]


def sum_blocks(values: Tensor) -> Checksums:
    """For a flat, contiguous tensor. They are the same on any device."""
    if not values.is_cpu:
        return np.concatenate([sum_blocks(each.cpu()) for each in values.split(_COPIED_VALUES)])
    block_bytes, threads = BLOCK_VALUES * values.element_size(), torch.get_num_threads()
    return _native.block_checksums(values.data_ptr(), values.nbytes, block_bytes, threads)


def digest_sums(checksums: Checksums) -> bytes:
    return hashlib.blake2b(checksums.tobytes(), digest_size=DIGEST_BYTES).digest()
