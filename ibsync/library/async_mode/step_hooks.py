"""Hooks a solver into the steps of the user's optimizers."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from ibsync.library.async_mode.probe import Closure
from ibsync.library.async_mode.targets import StepObserver

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__  # It runs the hooks.


class StepHooks:
    """Tells an observer of each optimizer's steps.

    Of several optimizers only the last merges: until then a graph may still need the weights.
    Each step's closure is replaced by what `wrap_closure` makes of it.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        observer: StepObserver,
        wrap_closure: Callable[[Closure], Closure],
    ) -> None:
        self._last, self._observer, self._wrap_closure = optimizers[-1], observer, wrap_closure
        self._stepping: set[Optimizer] = set()
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        self._handles = [each.register_step_pre_hook(before) for each in optimizers]
        self._handles += [each.register_step_post_hook(after) for each in optimizers]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _before_step(
        self, optimizer: Optimizer, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        if _is_inner_step(optimizer):
            return None
        self._stepping.add(optimizer)
        self._observer.before_step(optimizer)
        if not any(map(callable, [*arguments[1:], *keywords.values()])):
            return None

        def wrap(each: Any) -> Any:
            return self._wrap_closure(each) if callable(each) else each

        return (arguments[0], *map(wrap, arguments[1:])), {k: wrap(v) for k, v in keywords.items()}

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
