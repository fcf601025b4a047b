"""Finds writes through a parameter's `.data`, which do not raise the parameter's version.

Each use of `.data` makes a new tensor with a version of its own. So while any solver is watching,
`nn.Parameter.data` is a property that notes those tensors. Their versions tell writes from reads.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

_MOST_NOTED = 1024  # Then they are looked at, and let go.
_DATA: Any = Tensor.data

_lock = threading.Lock()
_watchers: "tuple[DataWrites, ...]" = ()


def _get_data(parameter: Tensor) -> Tensor:
    alias: Tensor = _DATA.__get__(parameter)
    for watcher in _watchers:
        watcher.note(parameter, alias)
    return alias


class DataWrites:
    """The writes through `.data` to one model's parameters, from `start` until `stop`."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}  # By the parameters' ids.
        self._noted: list[tuple[int, Tensor]] = []
        self._held: list[tuple[int, weakref.ref[Tensor], int]] = []  # By the loop, with versions.
        self._written: set[int] = set()

    def start(self) -> None:
        global _watchers
        with _lock:
            _watchers += (self,)
            nn.Parameter.data = property(_get_data, _DATA.__set__)  # type: ignore[assignment]

    def stop(self) -> None:
        global _watchers
        with _lock:
            _watchers = tuple(each for each in _watchers if each is not self)
            if not _watchers:
                del nn.Parameter.data

    def bind(self, tensors: Iterable[Tensor]) -> None:
        """Watch these, which the caller keeps alive."""
        self._numbers = {id(each): number for number, each in enumerate(tensors)}

    def note(self, parameter: Tensor, alias: Tensor) -> None:
        if (number := self._numbers.get(id(parameter))) is not None and not alias.is_inference():
            if len(self._noted) >= _MOST_NOTED:
                self._look()
            self._noted.append((number, alias))

    def collect(self) -> set[int]:
        """The numbers of the tensors that have been written since the last call."""
        if self._noted or self._held:
            self._look()
        written, self._written = self._written, set()
        return written

    def _look(self) -> None:
        aliases = [(number, alias, 0) for number, alias in self._noted]
        aliases += [(n, each, was) for n, ref, was in self._held if (each := ref()) is not None]
        self._written.update(number for number, each, was in aliases if each._version != was)
        self._held = [(n, weakref.ref(each), each._version) for n, each, _ in aliases[:_MOST_NOTED]]
        self._noted = []
