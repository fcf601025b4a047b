"""One solver's dealings with its rank's flat buffer, from any process that maps it."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ibsync.engine import _native
from ibsync.errors import DivergedError
from ibsync.sync.settings import Settings

Weights = NDArray[np.float32]

RAMP_STEPS = 400

_RULES = {"adaptive": _native.Rule.ADAPTIVE, "mean": _native.Rule.MEAN, "sum": _native.Rule.SUM}
_CHECK_INTERVAL_NS = 100_000_000


def ramp(step: int, solvers: int) -> float:
    """The share of the full rate at this step of the job: from 1/solvers up to 1."""
    return 1 / solvers + (1 - 1 / solvers) * min(1.0, step / RAMP_STEPS)


class NonFiniteError(DivergedError):
    def __init__(self, index: int) -> None:
        super().__init__(
            f"Value {index} of the weights, or its change, is not finite; it was kept from the "
            "other solvers. Lower the learning rate, or clip the gradients."
        )
        self.index = index


class Context(Protocol):
    """A solver's weights, wherever they lie, joined to the buffer. One thread makes the calls."""

    @property
    def steps(self) -> int: ...

    @property
    def waited_s(self) -> float:
        """The time spent at the staleness bound."""

    @property
    def staleness_sum(self) -> int:
        """Over all steps, of this solver's earlier steps still unsettled at each."""

    def step(self) -> None:
        """Call after each update. A GPU's change may reach the buffer during later steps."""

    def merge(self) -> int:
        """Put all of the solver's change in the buffer, and return the merge's ticket."""

    def flush(self) -> None:
        """Merge, and wait until the change has reached its owners."""

    def take(self) -> None:
        """Give the weights the buffer's values, dropping any change that is not in it."""

    def close(self) -> None:
        """Let go of threads and memory. The counters can still be read."""


class Exchange:
    def __init__(
        self,
        buffer: _native.Buffer,
        weights: Weights,
        settings: Settings,
        check: Callable[[], None],
        *,
        averaged: Sequence[tuple[int, int]] = (),
        joinable: bool = True,
    ) -> None:
        """Overwrite `weights` with the job's. `check` is called while waiting, and may raise."""
        self.steps = 0
        self.waited_s = 0.0  # At the staleness bound.
        self.staleness_sum = 0  # Over all steps, of this solver's merges still unsettled at each.
        self._buffer = buffer
        self._weights = weights
        self._rule = _RULES[settings.merge]
        self._max_staleness = settings.max_staleness
        self._check = check
        self._joinable = joinable
        self._merger = _native.Merger(buffer, sorted(averaged))
        self._unsettled: deque[int] = deque()
        self._resumed_ns = time.monotonic_ns()
        # The roster under which this solver, as the job's only one, last took from the buffer.
        self._solo_roster: int | None = None
        self.take()

    def step(self) -> None:
        """Hand over the change since the last merge, and take the other solvers'."""
        self.steps += 1
        computed_ns = time.monotonic_ns() - self._resumed_ns
        self._buffer.step_ns = (3 * self._buffer.step_ns + computed_ns) // 4
        settled = self._buffer.settled
        while self._unsettled and self._unsettled[0] <= settled:
            self._unsettled.popleft()
        self.staleness_sum += len(self._unsettled)
        self._unsettled.append(self.merge())
        if len(self._unsettled) > self._max_staleness and self._wait(self._unsettled[0]):
            self.take()  # Much has come in meanwhile.
        self._resumed_ns = time.monotonic_ns()

    def flush(self) -> None:
        """Merge, and wait until the change has reached its owners."""
        self._wait(self.merge())
        self._resumed_ns = time.monotonic_ns()

    def merge(self) -> int:
        """Merge without counting a step or waiting, and return the merge's ticket."""
        roster, solvers = self._buffer.roster, self._buffer.solvers
        # A solver on its own computes exactly what it would without ibsync. It keeps the buffer
        # up to date only for ranks that may join.
        solo = roster == self._solo_roster
        if not solo or self._joinable:
            rule = _native.Rule.ALONE if solo else self._rule
            bad_block = self._merger.merge(self._weights, rule, max(1, solvers))
            if bad_block is not None:
                block = self._weights[bad_block : bad_block + _native.BLOCK_FLOATS]
                raise NonFiniteError(bad_block + int(np.argmin(np.isfinite(block))))
        self._solo_roster = roster if solvers == 1 else None
        return self._merger.ticket

    def take(self) -> None:
        """Bring the weights up to date, dropping any change since the last merge."""
        roster, solvers = self._buffer.roster, self._buffer.solvers
        if roster != self._solo_roster:
            self._merger.take(self._weights)
        self._solo_roster = roster if solvers == 1 else None

    def close(self) -> None:
        self.__dict__.pop("_merger", None)

    def _wait(self, ticket: int) -> bool:
        """Return whether there was anything to wait for."""
        if self._buffer.settled >= ticket:
            return False
        while True:
            began = time.monotonic()
            settled = self._buffer.wait_settled(ticket, _CHECK_INTERVAL_NS)
            self.waited_s += time.monotonic() - began
            if settled:
                return True
            self._check()
