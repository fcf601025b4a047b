"""Spreads a native kernel over as many threads as torch uses."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

_Result = TypeVar("_Result")
# Waking a thread takes about as long as this many values take to pass through a kernel.
_VALUES_PER_THREAD = 1 << 18


def split(work: Callable[[int, int], _Result], count: int, values: int) -> list[_Result]:
    """Call `work(start, stop)` on parts of `range(count)`, which together touch so many values."""
    parts = max(1, min(torch.get_num_threads(), count, values // _VALUES_PER_THREAD))
    edges = [count * part // parts for part in range(parts + 1)]
    others = [_pool(os.getpid()).submit(work, *edges[part : part + 2]) for part in range(1, parts)]
    return [work(*edges[:2]), *(other.result() for other in others)]


@functools.cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One for each process, as threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "ibsync-kernel")


def over_samples(kernel: Callable[..., None], *tensors: torch.Tensor) -> None:
    """Call a kernel on the arrays of some tensors, cut alike along their first axis."""
    arrays = [tensor.detach().numpy() for tensor in tensors]
    split(
        lambda start, stop: kernel(*(array[start:stop] for array in arrays)),
        len(arrays[0]),
        arrays[0].size,
    )
