"""Compiles and launches the kernels through CuPy, on torch's memory and torch's current stream."""

import functools
import logging
from collections.abc import Callable, Sequence
from importlib import resources
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

log = logging.getLogger("ibsync")

KERNELS = {
    "exchange.cu": "ibsync_exchange",
    "merge.cu": "ibsync_merge",
    "update.cu": "ibsync_update",
}
# Without contraction the GPU rounds as the CPU does. CuPy adds -ftz=true, which flushes denormals.
OPTIONS = ("--std=c++17", "--fmad=false")
THREADS = 256

# Is given a kernel's name, the number of blocks, and the arguments.
Launch = Callable[[str, int, Sequence[np.generic]], None]


def read_source() -> str:
    folder = resources.files(__package__)
    return "".join((folder / name).read_text() for name in ("narrow.h", *KERNELS))


@functools.cache
def find(device: torch.device) -> Launch | None:
    """None where torch's operations must do the work."""
    if device.type != "cuda":
        return None
    try:
        import cupy

        # CuPy's own guard ends by selecting the thread's last device, which makes a context on it.
        with torch.cuda.device(device):
            module = cupy.RawModule(code=read_source(), options=OPTIONS)
            kernels = {name: module.get_function(name) for name in KERNELS.values()}
    except Exception as error:  # CuPy's errors have no common base.
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            log.info("GPU %d uses torch's operations. With CuPy they would be fused", device.index)
        else:
            log.warning("GPU %d uses torch's operations, as CuPy failed: %s", device.index, error)
        return None
    log.info("GPU %d uses fused kernels, by CuPy %s", device.index, cupy.__version__)
    # Kept for good: an early from_external() destroyed the stream along with its wrapper.
    borrow = functools.cache(functools.partial(_borrow_stream, cupy.cuda))

    def launch(name: str, blocks: int, arguments: Sequence[np.generic]) -> None:
        handle = torch.cuda.current_stream(device).cuda_stream
        with torch.cuda.device(device):
            # The end of a stream's `with` block would forget one that the user chose by use().
            current = cupy.cuda.get_current_stream()
            borrow(handle).use()
            try:
                kernels[name]((blocks,), (THREADS,), tuple(arguments))
            finally:
                current.use()

    return launch


def _borrow_stream(cuda: Any, handle: int) -> Any:
    if not handle:
        return cuda.Stream.null
    if hasattr(cuda.Stream, "from_external"):  # From CuPy 14.
        return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
    return cuda.ExternalStream(handle)
