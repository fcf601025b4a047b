"""Joins a solver's tensors, on the CPU or on a GPU, to its rank's buffer."""

from collections.abc import Callable, Collection, Sequence

import torch

from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.sync.merge.context import Context, HostContext, WeightSample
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
    """The context of tensors in host memory. It leaves the `frozen` parts alone, by number."""

    def __init__(
        self,
        buffer: _native.Buffer,
        parts: Sequence[Part],
        settings: Settings,
        check: Callable[[], None],
        merge_options: MergeOptions,
        frozen: Collection[int] = (),
    ) -> None:
        self._frozen = frozenset(frozen)
        super().__init__(buffer, self._bind(parts), settings, check, merge_options)
        if frozen:
            self._limit_sample()

    def rebind_parts(self, parts: Sequence[Part]) -> None:
        """The same weights now lie in other tensors."""
        self.rebind(self._bind(parts))

    def thaw(self, parts: Collection[int]) -> None:
        """Give these frozen parts the buffer's values, and merge them from now on."""
        self.rebind(_segments([self._parts[number] for number in sorted(parts)]))
        self._merger.take()
        self._frozen = self._frozen.difference(parts)
        self.rebind_parts(self._parts)
        self._limit_sample()

    def sample(self, most: int) -> WeightSample:
        values = self._sampled.sample(most)
        return lambda: values

    def _bind(self, parts: Sequence[Part]) -> _native.Segments:
        self._parts, self._sampled = parts, _segments(parts)  # It keeps their memory alive.
        return _segments(self._merged_parts())

    def _merged_parts(self) -> list[Part]:
        return [each for number, each in enumerate(self._parts) if number not in self._frozen]

    def _limit_sample(self) -> None:
        self._merger.limit_sample((at, at + len(each)) for at, each in self._merged_parts())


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
    frozen: Collection[int] = (),
) -> HostTensorContext | DeviceContext:
    """Open the context of these parts, which are in order and on one device."""
    kind = HostTensorContext if is_in_host_memory(parts[0].values) else DeviceContext
    return kind(buffer, parts, settings, check, merge_options, frozen)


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
