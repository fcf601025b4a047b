"""Hooks a solver into the steps of the user's optimizers."""

import math
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ibsync.library.async_mode.targets import StepObserver

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__  # It runs the hooks.
_PROBED_VALUES = 16
_PROBE_STEPS = 16  # The offset, in steps of the probed tensor.


class StepHooks:
    """Tells an observer of each optimizer's steps.

    Of several optimizers only the last merges: until then a graph may still need the weights.
    """

    def __init__(self, optimizers: Sequence[Optimizer], observer: StepObserver) -> None:
        self._last, self._observer = optimizers[-1], observer
        self._stepping: set[Optimizer] = set()
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        self._handles = [each.register_step_pre_hook(before) for each in optimizers]
        self._handles += [each.register_step_post_hook(after) for each in optimizers]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _before_step(
        self, optimizer: Optimizer, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        if _is_inner_step(optimizer):
            return
        self._stepping.add(optimizer)
        has_closure = any(map(callable, [*arguments[1:], *keywords.values()]))
        self._observer.before_step(optimizer, has_closure=has_closure)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer in self._stepping and not _is_inner_step(optimizer):
            self._stepping.remove(optimizer)
            self._observer.after_step(is_last=optimizer is self._last)


def _is_inner_step(optimizer: Optimizer) -> bool:
    """Whether a subclass has called its parent's step, which may run the hooks as well."""
    if sum("step" in vars(kind) for kind in type(optimizer).__mro__) <= 2:  # Optimizer has one.
        return False
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _STEP_WRAPPER)
    return sum(frame.f_locals["self"] is optimizer for frame in frames) > 1


class Probe:
    """Offsets a few weights for one step, to see whether the step builds on them."""

    def __init__(self, values: Tensor, step: float) -> None:
        probed, controls = _split(values)
        self._before, self._controls = probed.clone(), controls.clone()
        least = 8 * torch.finfo(values.dtype).eps * float(probed.abs().max())
        self._offset = 2.0 ** math.ceil(math.log2(max(_PROBE_STEPS * step, least)))
        self._signs = torch.ones_like(probed)
        self._signs[::2] = -1
        self._offset_values = probed.add_(self._signs, alpha=self._offset).clone()

    def remove(self, values: Tensor) -> bool:
        """Take the offset away. Return whether the step has overwritten the weights."""
        probed, controls = _split(values)
        moved = (probed - self._before) * self._signs
        usual = _mean_size(controls - self._controls)
        is_lost = _mean_size(moved) < 3 * usual < self._offset / 2
        # A step that clips the weights loses the offset too, but leaves them at a bound.
        is_clipped = 2 * len(probed.abs().unique()) <= len(probed)
        is_kept = moved > self._offset / 2
        probed.copy_(self._before + (probed - self._offset_values) * is_kept)
        return is_lost and not is_clipped and not is_kept.any()


def _split(values: Tensor) -> tuple[Tensor, Tensor]:
    """Evenly spaced values: those to offset, and those between them to compare with."""
    spaced = values[:: -(-len(values) // (2 * _PROBED_VALUES)) | 1]
    return spaced[::2], spaced[1::2]


def _mean_size(values: Tensor) -> float:
    return float(values.float().abs().mean())
