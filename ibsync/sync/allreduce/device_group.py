"""A torch backend among one machine's solvers: NCCL for GPUs, and Gloo for CPU tensors.

NCCL waits for ever for a process that has died. So calls are only queued, and then polled.
"""

import math
import os
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ibsync.errors import ClusterError
from ibsync.sync.tensors import streams

_POLL_S = 1e-4
_BACKEND_TIMEOUT = timedelta(days=7)  # A solver may be testing. `deadline` is the real limit.


class DeviceGroup:
    """Connects in the background, by a file that all `size` solvers name."""

    def __init__(self, device: torch.device, store_path: str, index: int, size: int) -> None:
        self.name = "NCCL" if device.type == "cuda" else "Gloo"
        self.deadline = math.inf  # For `wait`.
        self.error: Exception | None = None
        self.is_connected = False
        self._device = device
        self._backend: Any = None
        self._closed = threading.Event()
        for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # Or it ends the process.
        arguments = store_path, index, size
        threading.Thread(None, self._live, "ibsync-nccl", arguments, daemon=True).start()

    def start_sum(self, tensor: Tensor) -> Any:
        """Queue an all-reduce in place. If that fails, `wait` raises."""
        try:
            return self._backend.allreduce([tensor])
        except RuntimeError as error:
            self.error = error
            return None

    def wait(self, work: Any) -> None:
        """Return when the call has ended on the device."""
        while not self.error and not work.is_completed():
            if self._closed.wait(_POLL_S) or time.monotonic() > self.deadline:
                raise ClusterError(f"A solver of this rank did not finish a {self.name} call.")
        try:
            if not self.error:
                work.wait()
        except RuntimeError as error:
            self.error = error
        if self.error:
            raise ClusterError(f"{self.name} has failed among this rank's solvers: {self.error}")

    def close(self) -> None:
        self._closed.set()

    def _live(self, store_path: str, index: int, size: int) -> None:
        """Make the backend and end it. Either may block, if another solver has died."""
        try:
            streams.select(self._device)
            store = dist.FileStore(store_path, size)  # type: ignore[attr-defined]
            if self._device.type == "cuda":
                options = dist.ProcessGroupNCCL.Options()
                options._timeout = _BACKEND_TIMEOUT
                self._backend = dist.ProcessGroupNCCL(store, index, size, options)
            else:
                self._backend = dist.ProcessGroupGloo(store, index, size, _BACKEND_TIMEOUT)
            # NCCL connects in its first call.
            with streams.on_stream(self._device, streams.new_side_stream(self._device)):
                self.wait(self.start_sum(torch.zeros(size, device=self._device)))
            self.is_connected = True
        except Exception as error:  # As when torch was built without NCCL.
            # A traceback would keep the backend until some other thread's garbage collection.
            self.error = self.error or error.with_traceback(None)
        self._closed.wait()
        if hasattr(self._backend, "abort"):
            self._backend.abort()
        self._backend = None  # Its destructor waits for its calls, and so must run on this thread.
