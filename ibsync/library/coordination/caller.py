"""A rank's calls of `mean`, `broadcast` and `barrier`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibsync.errors import InputError
from ibsync.library.coordination import values
from ibsync.library.library_pb2 import Call, CallResult
from ibsync.library.model import serialization

_MAX_VALUE_BYTES = 4 << 20
_KEPT_BYTES, _KEPT_VALUES = 16 << 20, 256


class Caller:
    """Encodes the calls, and keeps what was broadcast for the ranks that join later.

    `send` returns a call's result, or None on a rank that has joined and is yet to train. On a
    host of several processes it first gives the call the value of all of them.
    """

    def __init__(self, send: Callable[[Call], CallResult | None]) -> None:
        self.has_stepped = False
        self._send = send
        self._opening: list[tuple[str, bytes]] = []  # Broadcast before the job's first step.
        self._latest: dict[str, bytes] = {}
        self._replayed: set[int] = set()

    def mean(self, value: Any, weight: float, key: str) -> Any:
        rows: list[NDArray[np.float64]] = []
        form = values.flatten(value, rows)
        try:
            weight = float(weight)
        except (TypeError, ValueError):
            weight = math.nan
        if not 0 <= weight < math.inf:
            raise InputError("The weight of a mean() must be a finite number, 0 or more.")
        own = _checked("mean", b"".join(each.tobytes() for each in rows))
        call = Call(operation=Call.MEAN, key=key, value=own, form=form, weight=weight)
        result = self._send(call)
        if result and result.error:
            raise InputError(result.error)
        return values.unflatten(value, np.frombuffer((result or call).value, "<f8"))[0]

    def broadcast(self, value: Any, key: str) -> Any:
        try:
            own = b"" if value is None else _checked("broadcast", serialization.pack(value))
        except TypeError as error:
            raise InputError(
                f"broadcast() was given a {error}, which only pickle could send. It takes tensors, "
                "arrays, numbers, text, and lists, tuples, sets and dicts of them."
            ) from None
        result = self._send(call := Call(operation=Call.BROADCAST, key=key, value=own))
        chosen = self._replay(key) or call.value if result is None else result.value
        if result and chosen:
            self._keep(key, chosen)
        if chosen == own:
            return value
        received = serialization.unpack(chosen)
        is_placed = hasattr(value, "is_cuda") and hasattr(received, "is_cuda")
        return received.to(value.device) if is_placed else received

    def barrier(self, key: str, *, is_last: bool) -> None:
        self._send(Call(operation=Call.BROADCAST, key=key, is_last=is_last))

    def export(self) -> list[Any]:
        opening = [[key, np.frombuffer(each, np.uint8)] for key, each in self._opening]
        return [opening, {key: np.frombuffer(v, np.uint8) for key, v in self._latest.items()}]

    def restore(self, exported: list[Any]) -> None:
        opening, latest = exported
        self._opening = [(key, each.tobytes()) for key, each in opening]
        self._latest = {key: each.tobytes() for key, each in latest.items()}

    def _replay(self, key: str) -> bytes | None:
        for index, (each, value) in enumerate(self._opening):
            if each == key and index not in self._replayed and not self.has_stepped:
                self._replayed.add(index)
                return value
        return self._latest.get(key)

    def _keep(self, key: str, value: bytes) -> None:
        opening = [value, *(each for _, each in self._opening)]
        if not self.has_stepped and _fits(opening):
            self._opening.append((key, value))
        self._latest.pop(key, None)
        self._latest[key] = value
        while not _fits(list(self._latest.values())):
            del self._latest[next(iter(self._latest))]


def _fits(kept: list[bytes]) -> bool:
    return len(kept) <= _KEPT_VALUES and sum(map(len, kept)) <= _KEPT_BYTES


def _checked(name: str, value: bytes) -> bytes:
    if len(value) > _MAX_VALUE_BYTES:
        raise InputError(
            f"{name}() was given {len(value) >> 20} MiB, and takes at most "
            f"{_MAX_VALUE_BYTES >> 20}. Send it in parts, or keep it in a buffer of the model."
        )
    return value
