"""Refuses a net that cannot fit, before the kernel ends the process without a word."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

from ibsync.errors import IBSyncError, InputError
from ibsync.machine import memory_limits_bytes


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


def capacity_bytes(device: torch.device) -> int:
    """Return the most that this process could ever be given."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *memory_limits_bytes()]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(limits if address_space < 0 else [*limits, address_space])


@contextlib.contextmanager
def explaining_exhaustion(path: Path | str) -> Iterator[None]:
    """Reword a failed allocation, which the estimate made beforehand cannot always foresee."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        text = str(error)
        if isinstance(error, MemoryError) or "out of memory" in text or "t allocate memory" in text:
            raise IBSyncError(
                f"{path}: the net ran out of memory. Lower batch_size, and raise iter_size to "
                "keep the effective batch."
            ) from None
        raise


def require(needed_bytes: int, device: torch.device, path: Path, largest: str) -> None:
    """Raise `InputError` if the device cannot hold so many bytes."""
    capacity = capacity_bytes(device)
    if needed_bytes > capacity:
        place = "this machine" if device.type == "cpu" else device
        raise InputError(
            f"{path}: the net needs about {format_bytes(needed_bytes)} of memory, but "
            f"{place} allows {format_bytes(capacity)}. Its largest part is {largest}. Lower "
            "batch_size or the layer's size."
        )
