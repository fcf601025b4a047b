"""Joins a solver's tensors, on the CPU or on a GPU, to its rank's buffer."""

from collections.abc import Callable, Sequence

import torch

from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.sync.merge.context import Context, HostContext
from ibsync.sync.merge.policy import LOOK_AHEAD_STEPS, MergeOptions
from ibsync.sync.tensors.affinity import cores_near_gpu
from ibsync.sync.tensors.device_context import DeviceContext
from ibsync.sync.tensors.device_copy import Part

__all__ = ["Context", "cores_near_gpu", "open_context", "open_parts"]

_FORMATS = {
    torch.float32: _native.Format.FLOAT32,
    torch.bfloat16: _native.Format.BFLOAT16,
    torch.float16: _native.Format.FLOAT16,
}


class HostTensorContext(HostContext):
    """The context of tensors in host memory."""

    def __init__(
        self,
        buffer: _native.Buffer,
        parts: Sequence[Part],
        settings: Settings,
        check: Callable[[], None],
        merge_options: MergeOptions,
    ) -> None:
        self._parts = parts  # Keeps their memory alive.
        super().__init__(buffer, _segments(parts), settings, check, merge_options)

    def rebind_parts(self, parts: Sequence[Part]) -> None:
        """The same weights now lie in other tensors."""
        self._parts = parts
        self.rebind(_segments(parts))


def _segments(parts: Sequence[Part]) -> _native.Segments:
    return _native.Segments(
        [(start, len(each), each.data_ptr(), _FORMATS[each.dtype]) for start, each in parts]
    )


def is_in_host_memory(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu


def open_parts(
    buffer: _native.Buffer,
    parts: Sequence[Part],
    settings: Settings,
    check: Callable[[], None],
    merge_options: MergeOptions,
) -> HostTensorContext | DeviceContext:
    """Open the context of these parts, which are in order and on one device."""
    kind = HostTensorContext if is_in_host_memory(parts[0].values) else DeviceContext
    return kind(buffer, parts, settings, check, merge_options)


def open_context(
    buffer: _native.Buffer,
    weights: torch.Tensor,
    settings: Settings,
    check: Callable[[], None],
    *,
    averaged: Sequence[tuple[int, int]] = (),
    joinable: bool = True,
    adaptive: bool = False,
) -> Context:
    """Open the context of a solver whose weights are one flat tensor."""
    merge_options = MergeOptions(
        averaged,
        joinable,
        threads=torch.get_num_threads(),
        ramp_steps=None,
        look_ahead=LOOK_AHEAD_STEPS * adaptive,
        may_pace=lambda: adaptive,
    )
    return open_parts(buffer, [Part(0, weights.data)], settings, check, merge_options)
