"""Copies of a device's tensors in pinned memory, which come and go while the host works."""

from typing import Any

import torch
from torch import Tensor

from ibsync.sync.tensors import streams


class CopyStreams:
    """A device's two streams for copies, so that those of one direction wait for no others."""

    def __init__(self, device: torch.device) -> None:
        self.to_host, self.to_device = (streams.new_side_stream(device) for _ in range(2))


class StagedTensor:
    """Takes a flat tensor to the host, and what the host makes of it to `target`.

    The calls come in the order below, from any threads. Only `fetch` waits.
    """

    def __init__(self, source: Tensor, target: Tensor, copy_streams: CopyStreams) -> None:
        self.device = source.device
        self._source, self._target, self._streams = source, target, copy_streams
        self._slot = streams.new_host_slot(self.device, len(source), source.dtype)
        self._copied: Any = None  # The event that ends the last copy.

    def download(self) -> None:
        """Copy the source, as the work that is queued on this thread's stream leaves it."""
        stream = self._streams.to_host
        streams.mark(self.device).wait(stream)
        self._copy(self._slot, self._source, stream)

    def fetch(self) -> Tensor:
        self._copied.synchronize()
        return self._slot

    def upload(self) -> None:
        self._copy(self._target, self._slot, self._streams.to_device)

    def join(self) -> None:
        """Have later work on this thread's stream follow the last copy."""
        if self._copied:
            self._copied.wait(streams.streams_of(self.device).current_stream(self.device))

    def _copy(self, target: Tensor, source: Tensor, stream: Any) -> None:
        with streams.on_stream(self.device, stream):
            target.copy_(source, non_blocking=True)
            self._copied = streams.mark(self.device)
