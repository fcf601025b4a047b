"""The OpenMP runtime on which torch computes. Needs no torch."""

import ctypes
import functools
import os
from collections.abc import Callable

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Some tens of microseconds. GNU's default is 300,000.
_SPIN_COUNT = 1500


def limit_spinning() -> None:
    """Make idle threads sleep soon, unless the user has chosen. Call it before torch is loaded.

    On a busy machine, a thread that spins takes the core from the one that it is waiting for.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPIN_COUNT))


def run_on_team(task: Callable[[], None], count: int) -> None:
    """Call `task`, which must not raise, on up to so many of torch's threads and wait for all."""
    if start := _find_start():
        start(_Task(lambda _: task()), None, count, 0)
    else:
        task()


@functools.cache
def _find_start() -> Callable[..., None] | None:
    """GNU's, LLVM's and Intel's runtimes all have this entry, and torch loads its own globally."""
    start: Callable[..., None] | None = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
    return start
