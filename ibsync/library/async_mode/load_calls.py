"""Lets solvers see the calls by which torch replaces a module's values.

These are `load_state_dict`, and BatchNorm's `reset_running_stats`. They are wrapped while any
solver is watching. A hook on the model would do as well, but it would be saved and copied with it.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import nn

# It is given the module, and whether the call is a reset, which forward passes will follow.
Watcher = Callable[[nn.Module, bool], contextlib.AbstractContextManager[None]]

_lock = threading.Lock()
_watchers: list[Watcher] = []


class _WrappedMethod:
    """A method of torch's, which runs inside the watchers' contexts while it is wrapped."""

    def __init__(self, kind: type, name: str, *, is_reset: bool) -> None:
        self._owner = next(each for each in kind.__mro__ if name in vars(each))
        self._name, self._is_reset = name, is_reset
        self._wrapper: Any = None  # It stays if other code has put its own wrapper around it.

    def wrap(self) -> None:
        if self._wrapper:
            return
        original = getattr(self._owner, self._name)

        @functools.wraps(original)
        def wrapper(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
            with contextlib.ExitStack() as stack:
                for watcher in list(_watchers):
                    stack.enter_context(watcher(module, self._is_reset))
                return original(module, *arguments, **keywords)

        self._wrapper = wrapper
        setattr(self._owner, self._name, wrapper)

    def unwrap(self) -> None:
        if getattr(self._owner, self._name) is self._wrapper:
            setattr(self._owner, self._name, self._wrapper.__wrapped__)
            self._wrapper = None


_METHODS = [
    _WrappedMethod(nn.Module, "load_state_dict", is_reset=False),
    _WrappedMethod(nn.BatchNorm1d, "reset_running_stats", is_reset=True),
]


def watch(watcher: Watcher) -> None:
    """Run each call, on any module, inside the context that `watcher` returns."""
    with _lock:
        for method in _METHODS:
            method.wrap()
        _watchers.append(watcher)


def unwatch(watcher: Watcher) -> None:
    with _lock:
        _watchers.remove(watcher)
        if not _watchers:
            for method in _METHODS:
                method.unwrap()
