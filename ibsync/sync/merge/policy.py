"""Which rule a solver's merge follows, and at what rate. A `Merger` does the sums."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ibsync.config.settings import Merge
from ibsync.engine import _native
from ibsync.errors import DivergedError
from ibsync.sync.job_pb2 import Load

Weights = NDArray[np.float32]

RAMP_STEPS = 400
LOOK_AHEAD_STEPS = 2
# SGD with momentum stays stable while its rate times the age of its gradients is bounded. A rate
# that suits one solver bears about this age, in steps of the whole job...
SAFE_LAG_STEPS = 8
# ...beyond what the look-ahead and the removal of overlap make up for.
FREE_LAG_STEPS = 6
# At this age the brake has taken nearly half of the rate.
_BEARABLE_LAG_STEPS = 20
USUAL_STALENESS = 4
# A correction that comes late dies down while its rate times its delay is under pi / 2.
_STABLE_GAIN = 1.5

_RULES = {"adaptive": _native.Rule.ADAPTIVE, "mean": _native.Rule.MEAN, "sum": _native.Rule.SUM}


def ramp(step: int, solvers: int, ramp_steps: int = RAMP_STEPS) -> float:
    """The share of the full rate at this step of the job: from 1/solvers up to 1."""
    return 1.0 if step >= ramp_steps else 1 / solvers + (1 - 1 / solvers) * step / ramp_steps


def brake(solvers: int, staleness: float) -> float:
    """The most of the full rate that is safe, if each solver has so many steps unsettled."""
    return SAFE_LAG_STEPS / max(SAFE_LAG_STEPS, solvers * (1 + staleness) - FREE_LAG_STEPS)


def bearable_staleness(solvers: int) -> int:
    """The default bound. Beyond it, the steps that a solver gains are lost to the brake."""
    return min(max(_BEARABLE_LAG_STEPS // solvers - 1, 1), USUAL_STALENESS)


class NonFiniteError(DivergedError):
    """A merge has met a value that is not finite."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}, or its change, is not finite; it was kept from the other solvers. "
            "Lower the learning rate, or clip the gradients."
        )

    def __reduce__(self) -> tuple[type[DivergedError], tuple[object, ...]]:
        return DivergedError, self.args


@dataclass(frozen=True)
class MergeOptions:
    """How one solver merges. A Caffe solver ramps and brakes in its own update instead."""

    averaged: Sequence[tuple[int, int]] = ()  # Spans of running statistics.
    joinable: bool = True  # Whether other ranks may yet come.
    ramp_steps: int = 0
    job_steps: Callable[[], int] = lambda: 0
    look_ahead: int = 0
    projected_share: Callable[[], float] = lambda: 0.0  # Of merges, that the loop takes back.
    threads: int = 1
    paced: bool = False  # Whether quick steps may share a merge.
    name_value: Callable[[int], str] = "Value {} of the weights".format


class Assignment(NamedTuple):
    """Values that a load puts in the buffer. Where they are NaN, the buffer's own stay."""

    start: int
    values: Weights
    whole: bool  # Whether there is no NaN.

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.values))


class Recipe(NamedTuple):
    """How one merge is made. The engine's merge.h has the rule."""

    rule: _native.Rule
    solvers: int
    rate: float = 1.0
    look_ahead: int = 0
    takes: bool = True  # If not, weights that have not changed need not be brought up to date.


class Merger(Protocol):
    """Computes the merges of one solver's weights, on the host or on their device."""

    @property
    def ticket(self) -> int:
        """That of the last merge."""

    def merge(self, recipe: Recipe) -> int | None:
        """Return the place of a value that is not finite, at which it has stopped."""

    def take(self) -> None:
        """Give the weights the buffer's values."""

    def discard_lead(self, span: tuple[int, int]) -> None:
        """Leave the look-ahead of these values in the buffer for good."""

    def discard_change(self, span: tuple[int, int]) -> None:
        """Hand over nothing of what these weights have gained since the last merge."""


class MergePolicy:
    """Chooses the rule and the rate of each merge, and has a merger make it."""

    def __init__(
        self, buffer: _native.Buffer, merger: Merger, rule: Merge, merge_options: MergeOptions
    ) -> None:
        self._buffer, self._rule, self._options = buffer, _RULES[rule], merge_options
        self.staleness = 0.0  # Smoothed. Its context keeps it up to date.
        self._merger = merger
        # The roster under which this solver, as the job's only one, last took from the buffer.
        self._solo_roster: int | None = None
        self._lock = threading.Lock()  # Held by a merge.
        self._fences: list[tuple[int, Sequence[Load.Span]]] = []  # After so many steps.

    @property
    def solo(self) -> bool:
        """True if this is the job's only solver, which has nothing to take."""
        return self._buffer.roster == self._solo_roster

    @property
    def needless(self) -> bool:
        """True if merging can be skipped: one solver, and no rank can join."""
        return self.solo and not self._options.joinable

    def merge(self, *, training: bool, takes: bool = True, steps: int = 0) -> int:
        """Merge weights that hold so many `steps` of this solver, and return the ticket.

        Unless `training` goes straight on, leave no look-ahead behind. Without `takes`, weights
        that have not changed need not be brought up to date.
        """
        if self.needless:
            return self._merger.ticket
        with self._lock:
            if self._fences:
                self._discard_replaced(steps)
                takes = True
            return self._merge(training, takes)

    def fence(self, spans: Sequence[Load.Span], steps: int) -> int:
        """Note that a load replaces the first `steps` steps there. Return the last ticket before.

        Any thread may call it.
        """
        with self._lock:
            self._fences.append((steps, spans))
            return self._buffer.tickets

    def _discard_replaced(self, steps: int) -> None:
        """Drop the look-ahead that loads have replaced, and a change that is wholly older."""
        for fenced_steps, spans in self._fences:
            for span in spans:
                self._merger.discard_lead((span.start, span.end))
                if span.whole and steps <= fenced_steps:
                    self._merger.discard_change((span.start, span.end))
        self._fences = [fence for fence in self._fences if steps < fence[0]]

    def _merge(self, training: bool, takes: bool) -> int:
        merge_options = self._options
        roster, solvers = self._buffer.roster, max(1, self._buffer.solvers)
        rule = _native.Rule.ALONE if roster == self._solo_roster else self._rule
        takes |= solvers == 1  # The last chance to take what those who have left handed over.
        rate, ahead = 1.0, 0
        if rule == _native.Rule.ADAPTIVE and solvers > 1:
            rate = ramp(merge_options.job_steps(), solvers, merge_options.ramp_steps)
            if merge_options.ramp_steps:
                rate = min(rate, brake(solvers, self.staleness))
            ahead = merge_options.look_ahead if training else 0
            # So many solvers correct one error before they hear of each other.
            gain = merge_options.projected_share() * solvers * (1 + self.staleness)
            if gain * rate * (1 + ahead) > _STABLE_GAIN:
                rate, ahead = min(rate, _STABLE_GAIN / gain), 0
        bad = self._merger.merge(Recipe(rule, solvers, rate, ahead, takes))
        if bad is not None:
            raise NonFiniteError(merge_options.name_value(bad))
        self._solo_roster = roster if solvers == 1 else None
        return self._merger.ticket

    def take(self) -> None:
        roster, solvers = self._buffer.roster, self._buffer.solvers
        self._merger.take()
        self._solo_roster = roster if solvers == 1 else None
