"""Streams, events and background threads for a device. On the CPU all work ends at once."""

import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ibsync.sync.tensors.affinity import cores_near_gpu

_CAPTURE_MODE_RELAXED = 2


def streams_of(device: torch.device) -> Any:
    return getattr(torch, device.type)


def mark(device: torch.device, *, blocking: bool = True) -> Any:
    """An event that follows all that has been queued on this thread's stream."""
    streams = streams_of(device)
    event = streams.Event(**({"blocking": blocking} if device.type == "cuda" else {}))
    event.record(streams.current_stream(device))
    return event


def new_side_stream(device: torch.device) -> Any:
    """A stream whose short kernels go before training's. Torch deals streams out of a pool for
    each priority, so this is never the stream on which `torch.cuda.graph` captures."""
    if device.type == "cuda":
        return torch.cuda.Stream(device, priority=-1)
    return streams_of(device).Stream()


@contextmanager
def on_stream(device: torch.device, stream: Any) -> Iterator[None]:
    # The stream's guard alone would end by making a context on the thread's last device.
    guard = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with guard, streams_of(device).stream(stream):
        yield


def new_host_slot(device: torch.device, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Host memory that the device copies to and from while the host goes on."""
    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def select(device: torch.device) -> None:
    """Make this a new thread's device. Else its calls would make a context on GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def start_threads(device: torch.device, count: int) -> ThreadPoolExecutor:
    """Threads that run near the device, and whose calls leave a CUDA graph's capture valid."""
    return ThreadPoolExecutor(count, "ibsync-gpu", _prepare_thread, (device,))


def _prepare_thread(device: torch.device) -> None:
    if device.type != "cuda":
        return
    if torch.version.cuda:
        # By default a wait for an event, in any thread, ends another thread's capture in an error.
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED)))
    select(device)
    if near := (cores_near_gpu(device.index) or set()) & os.sched_getaffinity(0):
        os.sched_setaffinity(0, near)
