"""Lets solvers see calls of `nn.Module.load_state_dict`.

The method is wrapped while any solver is watching. A hook on the model would do as well, but it
would be saved and copied with the model.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

from torch import nn

Watcher = Callable[[nn.Module], contextlib.AbstractContextManager[None]]

_lock = threading.Lock()
_watchers: list[Watcher] = []
_original = nn.Module.load_state_dict
_is_wrapped = False  # It stays so if other code has put a wrapper of its own around ours.


@functools.wraps(_original)
def _load_state_dict(module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    with contextlib.ExitStack() as stack:
        for watcher in list(_watchers):
            stack.enter_context(watcher(module))
        return _original(module, *arguments, **keywords)


def watch(watcher: Watcher) -> None:
    """Run each call, on any module, inside the context that `watcher` returns."""
    global _original, _is_wrapped
    with _lock:
        if not _is_wrapped:
            _original, _is_wrapped = nn.Module.load_state_dict, True
            nn.Module.load_state_dict = _load_state_dict  # type: ignore[method-assign,assignment]
        _watchers.append(watcher)


def unwatch(watcher: Watcher) -> None:
    global _is_wrapped
    with _lock:
        _watchers.remove(watcher)
        if not _watchers and nn.Module.load_state_dict is _load_state_dict:
            nn.Module.load_state_dict = _original  # type: ignore[method-assign]
            _is_wrapped = False
