"""Spreads a native kernel over torch's threads."""

from collections.abc import Callable
from typing import TypeVar

import torch

from ibsync.caffe.ops import openmp

_Result = TypeVar("_Result")
# Waking a thread takes about as long as this many values take to pass through a kernel.
_VALUES_PER_THREAD = 1 << 18


def split(work: Callable[[int, int], _Result], count: int, values: int) -> list[_Result]:
    """Call `work(start, stop)` on parts of `range(count)`, which together touch so many values."""
    parts = max(1, min(torch.get_num_threads(), count, values // _VALUES_PER_THREAD))
    edges = [count * part // parts for part in range(parts + 1)]
    if parts == 1:
        return [work(0, count)]
    waiting = iter(range(parts))
    results: dict[int, _Result] = {}
    errors: list[BaseException] = []

    def take_parts() -> None:
        try:
            for part in waiting:
                results[part] = work(*edges[part : part + 2])
        except BaseException as error:
            errors.append(error)

    # Threads of our own would compete with torch's, which spin for a while after each operation.
    openmp.run_on_team(take_parts, torch.get_num_threads())
    if errors:
        raise errors[0]
    return [results[part] for part in range(parts)]


def over_samples(kernel: Callable[..., None], *tensors: torch.Tensor) -> None:
    """Call a kernel on the arrays of some tensors, cut alike along their first axis."""
    arrays = [tensor.detach().numpy() for tensor in tensors]
    split(
        lambda start, stop: kernel(*(array[start:stop] for array in arrays)),
        len(arrays[0]),
        arrays[0].size,
    )
