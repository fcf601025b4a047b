"""Finds the steps of optimizers that train the model, but that `IBSync` was not given.

A script may make one for a second phase, or call the one inside a wrapper, as SAM's does. A step
of the job ends with the last given optimizer's. Once that has stood still for `TAKEOVER_STEPS`
steps of any others, each of theirs ends one.
"""

import threading
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

TAKEOVER_STEPS = 64  # More than a GAN's critic or an inner loop, as Reptile's, usually takes.

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__  # It runs the hooks.

# One pair of global hooks serves all watchers, as torch's table must not change during a step.
_lock = threading.Lock()
_watchers: list["OtherOptimizers"] = []
_handles: list[RemovableHandle] = []


class OtherOptimizers:
    """Calls `before` and `after` at each such step that is inside no other optimizer's.

    It also tells which steps, of any optimizer, end a step of the job.
    """

    def __init__(
        self,
        given: Sequence[Optimizer],
        list_parameters: Callable[[], Iterable[Tensor]],
        before: Callable[[Optimizer], None],
        after: Callable[[Optimizer], None],
    ) -> None:
        self._given, self._list_parameters = given, list_parameters
        self.before, self.after = before, after
        self.steps = 0  # Of any others, since the last given optimizer's.
        with _lock:
            if not _watchers:
                pre, post = map(torch.compiler.disable, (_before_step, _after_step))
                _handles.append(register_optimizer_step_pre_hook(pre))
                _handles.append(register_optimizer_step_post_hook(post))
            _watchers.append(self)

    def remove(self) -> None:
        with _lock:
            _watchers.remove(self)
            while _handles and not _watchers:
                _handles.pop().remove()

    def includes(self, optimizer: Optimizer) -> bool:
        if any(each is optimizer for each in self._given):
            return False
        stepped = (id(each) for group in optimizer.param_groups for each in group["params"])
        return not {*map(id, self._list_parameters())}.isdisjoint(stepped)

    def ends_step(self, optimizer: Optimizer) -> bool:
        """Whether its next step ends one of the job's."""
        if optimizer is self._given[-1] or self.steps >= TAKEOVER_STEPS:
            return True
        return optimizer not in self._given and self._is_wrapped(optimizer)

    def count_step(self, optimizer: Optimizer) -> bool:
        """Return whether this step has ended one of the job's."""
        ends_step = self.ends_step(optimizer)
        if optimizer is self._given[-1]:
            self.steps = 0
        else:
            self.steps = TAKEOVER_STEPS if ends_step else self.steps + 1
        return ends_step

    def _is_wrapped(self, optimizer: Optimizer) -> bool:
        """Whether the last given optimizer holds it, and so its steps stand for that one's."""
        return any(each is optimizer for each in vars(self._given[-1]).values())


def list_running_steps() -> list[FrameType]:
    """This thread's calls of any optimizer's `step`."""
    return [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _STEP_WRAPPER]


def _find_watchers(optimizer: Optimizer) -> list[OtherOptimizers]:
    found = [each for each in list(_watchers) if each.includes(optimizer)]
    return found if found and len(list_running_steps()) <= 1 else []


def _before_step(optimizer: Optimizer, *_: object) -> None:
    for each in _find_watchers(optimizer):
        each.before(optimizer)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for each in _find_watchers(optimizer):
        each.after(optimizer)
