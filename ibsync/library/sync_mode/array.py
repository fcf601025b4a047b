"""Sync mode for a bare array or tensor, whose every change is an update unless it is a load."""

import logging
import math
import sys
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibsync.collectives.group import Group, Operation
from ibsync.collectives.operands import check_storage, view_as_numpy
from ibsync.errors import CutOffError, DivergedError, InputError
from ibsync.library.model.array import describe_array
from ibsync.library.sync_mode.meetings import Meetings, Point

log = logging.getLogger("ibsync")

_Weights = NDArray[np.float32]

# As in async mode, a load is so many times as large as the last steps, at a step and at a flush.
_RECENT_STEPS, _STEP_RATIO, _FLUSH_RATIO = 3, 16, 4
_LEAST_SHARE, _LEAST_FIRST_SHARE = 0.01, 0.5  # Of the weights' norm, with and without such steps.


class SyncArray:
    """Combines the ranks' changes to an array or a tensor in each step."""

    def __init__(self, array: Any, operation: Operation) -> None:
        self._array, self._operation = array, operation
        description = describe_array(self._as_numpy())
        self._form = self._describe()
        self.description = {**description, "--merge": operation}
        self.waited_s = 0.0
        self._base = self._find_weights().copy()  # The job's values.
        self._next = np.empty_like(self._base)
        self._sizes = deque([0.0] * _RECENT_STEPS, _RECENT_STEPS)  # Of any rank's last changes.

    def attach(self, meetings: Meetings) -> None:
        self._meetings = meetings

    def send_state(self, group: Group, source: int) -> tuple[_Weights, list[float]]:
        sizes = group.broadcast(np.array(self._sizes), source).tolist()
        return group.broadcast(self._base.copy(), source), sizes

    def take_state(self, state: tuple[_Weights, list[float]] | None) -> None:
        if state:
            self._base = state[0]
            self._sizes.extend(state[1])
        self._find_weights()[...] = self._base

    def discard_load(self) -> bool:
        """Only the other ranks' changes tell a load from an update, so the step does this."""
        return False

    def step(self) -> None:
        self._meetings.observer.before_step()
        try:
            self.flush(Point.STEP)
        except CutOffError:
            self._find_weights()[...] = self._base
            self._meetings.rejoin()
        else:
            self._meetings.count_step()

    def flush(self, point: Point) -> None:
        meetings, weights = self._meetings, self._find_weights()
        if (rows := meetings.meet(point, lambda: [self._measure_change(weights)])) is None:
            return
        sizes = {rank: row[0] for rank, row in rows.items()}
        loaders = self._find_loaders(sizes, _STEP_RATIO if point == Point.STEP else _FLUSH_RATIO)
        discarded = {rank for rank in loaders if meetings.places[rank].is_new}
        is_measured = not loaders

        def combine(group: Group) -> None:
            nonlocal is_measured
            ranks = meetings.ranks
            if sources := [rank for rank in ranks if rank in loaders - discarded]:
                self._next[...] = weights
                group.broadcast(self._next, ranks.index(sources[0]))
                return
            if not is_measured:
                self._measure_change(weights)
            is_measured = False
            if meetings.rank in discarded:
                self._next[...] = 0
            elif (counted := len({*ranks} - discarded)) < len(ranks):
                self._next *= len(ranks) / counted
            group.all_reduce(self._next, self._operation)
            self._next += self._base

        began = time.monotonic()
        with np.errstate(all="ignore"):
            meetings.group.run(combine)
        self.waited_s += time.monotonic() - began
        meetings.is_new = False
        if meetings.rank in discarded:
            log.info("This rank has joined a running job, so it keeps that job's weights")
        if not np.isfinite(self._next).all():
            weights[...] = self._base
            raise DivergedError(
                f"Step {meetings.steps} gave values that are not finite, on some rank. The array "
                "is back at the last step's values on all. Lower the learning rate, or check the "
                "data."
            )
        if not loaders and 0 < (largest := max(sizes.values())) < math.inf:
            self._sizes.append(largest)
        self._base, self._next = self._next, self._base
        weights[...] = self._base

    def close(self) -> None:
        pass

    def _measure_change(self, weights: _Weights) -> float:
        with np.errstate(all="ignore"):
            return float(np.linalg.norm(np.subtract(weights, self._base, out=self._next)))

    def _find_loaders(self, sizes: Mapping[int, float], ratio: float) -> set[int]:
        """Return the ranks whose change dwarfs both the last steps and another rank's change."""
        recent = max(self._sizes)
        least = ratio * max(recent, min(sizes.values()))
        if self._operation == "sum" or not any(least < each for each in sizes.values()):
            return set()
        # Machines may round a norm differently, and all must decide alike.
        norms = self._meetings.group.exchange([float(np.linalg.norm(self._base))])
        norm = min(row[0] for row in norms.values())
        if not (recent or norm):  # Nothing gives a scale.
            return set()
        least = max(least, norm * (_LEAST_SHARE if recent else _LEAST_FIRST_SHARE))
        return {rank for rank, size in sizes.items() if least < size < math.inf}

    def _find_weights(self) -> _Weights:
        """Return a flat view of the memory that the array has now."""
        if (form := self._describe()) != self._form:
            raise InputError(
                f"The array was {self._form} when IBSync started, and is now {form}. Change it "
                "before making IBSync."
            )
        return np.asarray(self._as_numpy()).ravel(order="K")

    def _as_numpy(self) -> Any:
        if not ((torch := sys.modules.get("torch")) and isinstance(self._array, torch.Tensor)):
            return self._array
        check_storage(self._array, "The tensor")
        return view_as_numpy(self._array.detach())

    def _describe(self) -> str:
        array = self._array
        if isinstance(array, np.ndarray):
            return f"{array.shape} of {array.dtype}, strides {array.strides}"
        return f"{tuple(array.shape)} of {array.dtype} on {array.device}, strides {array.stride()}"
