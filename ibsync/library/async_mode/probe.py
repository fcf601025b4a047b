"""Tests whether an update builds on the weights, or overwrites them from a copy of its own.

A few weights are offset for one step. An update that loses the offset would lose each merge too.
"""

import enum
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ibsync.library.async_mode.overwrite_check import overwrite_error
from ibsync.library.model.inventory import Item, flatten

_PROBED_VALUES = 16
_PROBE_STEPS = 16  # The offset, in steps of the probed tensor.

Closure = Callable[..., Any]


class StepProbe:
    """Probes one step of an optimizer. `moving` goes around changes to the weights."""

    def __init__(
        self, item: Item, step: float, moving: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._item, self._step, self._moving = item, step, moving
        self._offset: _Offset | None = None

    def begin(self, optimizer: torch.optim.Optimizer) -> None:
        """Call before each step. It waits for one of the optimizer that trains the tensor."""
        tensor, groups = self._item.whole, optimizer.param_groups
        if not self._offset and any(each is tensor for group in groups for each in group["params"]):
            with self._moving():
                self._offset = _Offset(self._item.tensor, self._step)

    def hide_from(self, closure: Closure) -> Closure:
        """Return a closure that does not see the offset, or its gradient might take that back."""
        if not (offset := self._offset):
            return closure

        def without_offset(*arguments: Any, **keywords: Any) -> Any:
            offset.shift(-1)
            try:
                return closure(*arguments, **keywords)
            finally:
                offset.shift(1)

        return without_offset

    def end(self) -> bool:
        """Call after each step. Return whether the probe is over. Raise at an overwrite."""
        if not self._offset:
            return False
        with self._moving():
            if self._offset.remove():
                raise overwrite_error(self._item.name)
        return True


class _Stage(enum.Enum):
    WATCH = enum.auto()  # No offset. An update that moves between backward passes is let be.
    AFTER_BACKWARD = enum.auto()  # Newton's method keeps this offset...
    BEFORE_FORWARD = enum.auto()  # ...and one that saves the weights before its loss keeps this.


class LoopProbe:
    """Probes a loop with no optimizer over three steps, by a hook on the tensor's gradient."""

    def __init__(self, item: Item, step: float) -> None:
        self._item, self._step = item, step
        self._stage = _Stage.WATCH
        self._offset: _Offset | None = None
        self._hook: RemovableHandle | None = None
        self._has_begun = self._may_go_on = False

    def begin(self) -> None:
        """Call after each merge."""
        tensor, self._has_begun, self._may_go_on = self._item.tensor, True, False
        if self._stage == _Stage.BEFORE_FORWARD:
            self._offset = _Offset(tensor, self._step)
        elif tensor.requires_grad and tensor.is_leaf:
            self._merged = _split(tensor)[0].clone()
            self._hook = tensor.register_post_accumulate_grad_hook(self._after_backward)

    def end(self) -> bool:
        """Call after each step. Return whether the probe is over. Raise at an overwrite."""
        if not self._has_begun:
            return False
        is_lost = self._remove()
        if is_lost and self._stage == _Stage.BEFORE_FORWARD:
            raise overwrite_error(self._item.name)
        if not (self._may_go_on if self._stage == _Stage.WATCH else is_lost):
            return True
        self._stage = _Stage(self._stage.value + 1)
        return False

    def pause(self, *, restores: bool = True) -> None:
        """Remove the hook until the next `begin`, and with `restores` the offset too."""
        self._offset = self._offset if restores else None
        self._remove()

    def _remove(self) -> bool:
        if self._hook:
            self._hook.remove()
        offset, self._offset, self._hook, self._has_begun = self._offset, None, None, False
        return offset is not None and offset.remove()

    def _after_backward(self, tensor: Tensor) -> None:
        if self._stage == _Stage.WATCH:
            self._may_go_on = torch.equal(_split(tensor)[0], self._merged)
        elif not self._offset:
            self._offset = _Offset(tensor, self._step)


class _Offset:
    """Offsets a few of a tensor's weights, until it is removed."""

    def __init__(self, tensor: Tensor, step: float) -> None:
        self._tensor = tensor
        probed, controls = _split(tensor)
        self._before, self._controls = probed.clone(), controls.clone()
        least = 8 * torch.finfo(probed.dtype).eps * float(probed.abs().max())
        self._offset = 2.0 ** math.ceil(math.log2(max(_PROBE_STEPS * step, least)))
        self._signs = torch.ones_like(probed)
        self._signs[::2] = -1
        self._offset_values = self.shift(1).clone()

    def shift(self, times: int) -> Tensor:
        return _split(self._tensor)[0].add_(self._signs, alpha=times * self._offset)

    def remove(self) -> bool:
        """Take the offset away. Return whether the step has overwritten the weights."""
        probed, controls = _split(self._tensor)
        moved = (probed - self._before) * self._signs
        usual = _mean_size(controls - self._controls)
        is_lost = _mean_size(moved) < 3 * usual < self._offset / 2
        # A step that clips the weights loses the offset too, but leaves them at a bound.
        is_clipped = 2 * len(probed.abs().unique()) <= len(probed)
        is_kept = moved > self._offset / 2
        is_overwritten = is_lost and not is_clipped and not is_kept.any()
        if not is_overwritten and usual < self._offset:  # Else all were replaced, as by a load.
            probed.copy_(self._before + (probed - self._offset_values) * is_kept)
        return is_overwritten


def _split(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Evenly spaced values: those to offset, and those between them to compare with."""
    values = flatten(tensor)
    spaced = values[:: -(-len(values) // (2 * _PROBED_VALUES)) | 1]
    return spaced[::2], spaced[1::2]


def _mean_size(values: Tensor) -> float:
    return float(values.float().abs().mean())
