"""Finds the steps of optimizers that train the model, but that `IBSync` was not given.

A script may make one for a second phase, or call the one inside a wrapper, as SAM's does. A step
of the job ends with the last given optimizer's. After a `Takeover`, each step of any
other ends one.
"""

import threading
import traceback
import zlib
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from ibsync.library.model.takeover import Takeover

_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__  # It runs the hooks.

# One pair of global hooks serves all watchers, as torch's table must not change during a step.
_lock = threading.Lock()
_watchers: list["OtherOptimizers"] = []
_handles: list[RemovableHandle] = []


class StateKeeper(Protocol):
    """Keeps such optimizers' state for joiners and checkpoints."""

    takeover: Takeover

    def before_step(
        self, optimizer: Optimizer, locate: Callable[[], object], *, shares_parameters: bool
    ) -> None: ...


class OtherOptimizers:
    """Calls `before` and `after` at each such step that is inside no other optimizer's.

    `after_outside` is for the steps of optimizers that hold none of the model's parameters.

    It also tells which steps, of any optimizer, end a step of the job.
    """

    def __init__(
        self,
        given: Sequence[Optimizer],
        list_parameters: Callable[[], Iterable[Tensor]],
        keeper: StateKeeper,
        *,
        before: Callable[[Optimizer], None] = lambda _: None,
        after: Callable[[Optimizer], None],
        after_outside: Callable[[Optimizer], None] = lambda _: None,
    ) -> None:
        self.takeover = keeper.takeover
        self._given, self._list_parameters, self._keeper = given, list_parameters, keeper
        self._before, self._after, self._after_outside = before, after, after_outside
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

    def before_step(self, optimizer: Optimizer) -> None:
        if not self._is_other(optimizer) or not self._trains_model(optimizer):
            return
        shares = not _identify(optimizer).isdisjoint(_identify(self._given[-1]))
        self._keeper.before_step(
            optimizer, lambda: self._locate(optimizer), shares_parameters=shares
        )
        self._before(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        if self._is_other(optimizer):
            (self._after if self._trains_model(optimizer) else self._after_outside)(optimizer)

    def ends_step(self, optimizer: Optimizer) -> bool:
        """Whether its next step ends one of the job's."""
        if optimizer is self._given[-1] or self.takeover.is_done:
            return True
        return optimizer not in self._given and self._is_wrapped(optimizer)

    def count_step(self, optimizer: Optimizer) -> bool:
        """Return whether this step has ended one of the job's."""
        ends_step = self.ends_step(optimizer)
        if optimizer is self._given[-1]:
            self.takeover.count_given()
        else:
            self.takeover.count_other(ends_step=ends_step)
        return ends_step

    def _is_other(self, optimizer: Optimizer) -> bool:
        return all(each is not optimizer for each in self._given) and len(list_running_steps()) <= 1

    def _trains_model(self, optimizer: Optimizer) -> bool:
        return not _identify(optimizer).isdisjoint(map(id, self._list_parameters()))

    def _locate(self, optimizer: Optimizer) -> int:
        """A checksum of where its parameters are in the model."""
        places = {id(each): n for n, each in enumerate(dict.fromkeys(self._list_parameters()))}
        groups = [[places.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]
        return zlib.crc32(repr(groups).encode())

    def _is_wrapped(self, optimizer: Optimizer) -> bool:
        """Whether the last given optimizer holds it, and so its steps stand for that one's."""
        return any(each is optimizer for each in vars(self._given[-1]).values())


def list_running_steps() -> list[FrameType]:
    """This thread's calls of any optimizer's `step`."""
    return [frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _STEP_WRAPPER]


def _identify(optimizer: Optimizer) -> set[int]:
    return {id(each) for group in optimizer.param_groups for each in group["params"]}


def _before_step(optimizer: Optimizer, *_: object) -> None:
    for each in list(_watchers):
        each.before_step(optimizer)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    for each in list(_watchers):
        each.after_step(optimizer)
