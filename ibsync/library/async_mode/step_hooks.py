"""Hooks a solver into the steps of the user's optimizers."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ibsync.errors import InputError
from ibsync.library.async_mode.probe import Closure
from ibsync.library.async_mode.targets import StepObserver
from ibsync.library.model.other_optimizers import OtherOptimizers, StateKeeper, list_running_steps
from ibsync.library.model.takeover import TAKEOVER_STEPS

_WATCHED_STEPS = 4  # The last before a takeover would come.


class StepHooks:
    """Tells an observer of each optimizer's steps.

    Of several optimizers only the last merges: until then a graph may still need the weights.
    While the last stands still the others take over, also those that were not given.
    Each step's closure is replaced by what `wrap_closure` makes of it.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        list_parameters: Callable[[], Iterable[Tensor]],
        observer: StepObserver,
        keeper: StateKeeper,
        wrap_closure: Callable[[Closure], Closure],
    ) -> None:
        self._last, self._observer, self._wrap_closure = optimizers[-1], observer, wrap_closure
        self._stepping: set[Optimizer] = set()
        self._has_written = False  # Steps have been taken for writes since the last optimizer's.
        self._thread = threading.get_ident()  # That of the last step.
        self._outside_steps = 0  # On that thread, since any step on the model's parameters.
        self._samples = [b""] * _WATCHED_STEPS
        self._others = OtherOptimizers(
            optimizers,
            list_parameters,
            keeper,
            before=self._before_other,
            after=self._after_step,
            after_outside=self._after_outside,
        )
        before, after = map(torch.compiler.disable, (self._before_step, self._after_step))
        self._handles = [each.register_step_pre_hook(before) for each in optimizers]
        self._handles += [each.register_step_post_hook(after) for each in optimizers]

    def remove(self) -> None:
        self._others.remove()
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

    def _before_other(self, optimizer: Optimizer) -> None:
        """Until it takes over, its steps are writes, which the loop may yet undo."""
        self._observer.before_other_step(optimizer)
        if not self._others.ends_step(optimizer):
            self._others.count_step(optimizer)
            self._has_written = True
            return
        if self._has_written:
            self._has_written = False
            self._observer.take_writes_for_steps()
        self._stepping.add(optimizer)
        self._observer.before_step(optimizer)

    def _after_outside(self, optimizer: Optimizer) -> None:
        """Refuse one that trains copies of the weights, as no step would ever end."""
        if threading.get_ident() != self._thread:
            return
        self._outside_steps += 1
        if not 0 <= TAKEOVER_STEPS - self._outside_steps < _WATCHED_STEPS:
            return
        self._samples[self._outside_steps % _WATCHED_STEPS] = self._observer.sample_weights()
        if self._outside_steps == TAKEOVER_STEPS and len(set(self._samples)) == _WATCHED_STEPS:
            raise InputError(
                f"The weights change with each step of a {type(optimizer).__name__} that holds "
                "none of the model's parameters, so async mode cannot merge them. Keep masters in "
                'the state of an optimizer of those parameters, or use mode="sync".'
            )

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        self._thread, self._outside_steps = threading.get_ident(), 0
        if optimizer in self._stepping and not _is_inner_step(optimizer):
            self._stepping.remove(optimizer)
            self._has_written &= optimizer is not self._last
            self._observer.after_step(is_last=self._others.count_step(optimizer))


def _is_inner_step(optimizer: Optimizer) -> bool:
    """Whether a subclass has called its parent's step, which may run the hooks as well."""
    if sum("step" in vars(kind) for kind in type(optimizer).__mro__) <= 2:  # Optimizer has one.
        return False
    return sum(frame.f_locals["self"] is optimizer for frame in list_running_steps()) > 1
