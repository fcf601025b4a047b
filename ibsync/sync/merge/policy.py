"""Which rule a solver's merge follows, and at what rate. A `Merger` does the sums."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ibsync.config.settings import Merge
from ibsync.engine import _native
from ibsync.errors import DivergedError
from ibsync.monitor.sample import LOW_RATE
from ibsync.sync.job_pb2 import Load
from ibsync.sync.merge.rate import MergeSample, RateController, Weights

LOOK_AHEAD_STEPS = 2
# On a short link, more unsettled steps than these only hide that the engines cannot keep up.
_USUAL_STALENESS = 4
# A change settles within so many round trips. To cover them, the bound grows to so many times what
# the model bears at the full rate: a step at a lower rate teaches more than waiting does.
_SETTLING_TRIPS = 3
_LONG_LINK_STRETCH = 8
# Steps that share a merge are at most so many in one solver, so many in all solvers together, and
# this part of what the model bears at the full rate.
_MOST_SHARING, _MOST_SHARING_IN_ALL, _SHARING_PART = 8, 16, 0.5
# They also keep under this gain. While they wait, all solvers correct the same error, and the sum
# overshoots long before it is unstable.
_SHARING_GAIN = 0.2
_UNMEASURED_SHARING_IN_ALL = 6
# A correction that comes late dies down while its rate times its delay is under pi / 2.
_STABLE_GAIN = 1.5
# Over this gain, the weights turn back within the look-ahead, which then keeps them swinging.
_LOOK_AHEAD_GAIN_LIMIT = 0.75
# A load's values come back from their owners within so many merges of its end.
_LOAD_MERGES = 2 * _USUAL_STALENESS

_RULES = {"adaptive": _native.Rule.ADAPTIVE, "mean": _native.Rule.MEAN, "sum": _native.Rule.SUM}


def ramp(step: int, solvers: int, ramp_steps: int) -> float:
    """The share of the full rate at this step of the job: from 1/solvers up to 1."""
    return 1.0 if step >= ramp_steps else 1 / solvers + (1 - 1 / solvers) * step / ramp_steps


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
    """How one solver merges."""

    averaged: Sequence[tuple[int, int]] = ()  # Spans of running statistics.
    joinable: bool = True  # Whether other ranks may yet come.
    ramp_steps: int | None = 0  # With None there is no ramp. With 0 the rate is always 1.
    job_steps: Callable[[], int] = lambda: 0
    look_ahead: int = 0
    projected_share: Callable[[], float] = lambda: 0.0  # Of merges, that the loop takes back.
    is_loading: Callable[[], bool] = lambda: False  # Whether a load is replacing the job's values.
    threads: int = 1
    may_pace: Callable[[], bool] = lambda: False  # Whether quick steps may now share a merge.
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
    overlap: float = 1.0
    look_ahead: int = 0
    takes: bool = True  # If not, weights that have not changed need not be brought up to date.


class Merger(Protocol):
    """Computes the merges of one solver's weights, on the host or on their device."""

    @property
    def ticket(self) -> int:
        """That of the last merge."""

    def merge(self, recipe: Recipe) -> int | None:
        """Return the place of a value that is not finite, at which it has stopped."""

    def sample(self) -> MergeSample:
        """Some values of the last adaptive merge. The next one may overwrite them."""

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
        self.rate = 1.0  # That of the last merge.
        self._controller: RateController | None = None  # While the rule measures.
        self._merger = merger
        self.merged_steps = 0
        self._steps_per_merge = 1.0  # Smoothed.
        # The roster under which this solver, as the job's only one, last took from the buffer.
        self._solo_roster: int | None = None
        self._lock = threading.Lock()  # Held by a merge.
        self._fences: list[tuple[int, Sequence[Load.Span]]] = []  # After so many steps.
        self._load_merges = 0  # How many more merges may bring a load's values.

    @property
    def solo(self) -> bool:
        """True if this is the job's only solver, which has nothing to take."""
        return self._buffer.roster == self._solo_roster

    @property
    def needless(self) -> bool:
        """True if merging can be skipped: one solver, and no rank can join."""
        return self.solo and not self._options.joinable

    @property
    def most_sharing(self) -> int:
        """How many steps may share the next merge."""
        solvers = max(1, self._buffer.solvers)
        if (controller := self._controller) is None:
            return _UNMEASURED_SHARING_IN_ALL // solvers
        bearable = controller.bearable_age * self._steps_per_merge
        harmless = min(_SHARING_PART * bearable, _SHARING_GAIN / max(controller.step_gain, 1e-9))
        return min(_MOST_SHARING, _MOST_SHARING_IN_ALL // solvers, int(harmless))

    @property
    def is_fenced(self) -> bool:
        """Whether a load has replaced steps that have yet to be merged."""
        return bool(self._fences)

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
            return self._merge(training, takes, steps)

    def fence(self, spans: Sequence[Load.Span], steps: int) -> int:
        """Note that a load replaces the first `steps` steps there. Return the last ticket before.

        Any thread may call it.
        """
        with self._lock:
            self._fences.append((steps, spans))
            self._load_merges = _LOAD_MERGES if spans else self._load_merges
            return self._buffer.tickets

    def _discard_replaced(self, steps: int) -> None:
        """Drop the look-ahead that loads have replaced, and a change that is older.

        Held steps go in all of a span, even if only some of its values were loaded. They cannot be
        told from the next step, which goes with them.
        """
        for fenced_steps, spans in self._fences:
            was_held = self._controller is not None and self.merged_steps < fenced_steps
            for span in spans:
                self._merger.discard_lead((span.start, span.end))
                if (span.whole or was_held) and steps <= fenced_steps + was_held:
                    self._merger.discard_change((span.start, span.end))
        self._fences = [fence for fence in self._fences if steps < fence[0]]

    def staleness_bound(self, least: int) -> int:
        """The default bound, for a solver that needs `least` to hide a short link."""
        if (controller := self._controller) is None:
            return max(least, _USUAL_STALENESS)
        bearable = controller.bearable_age * self._steps_per_merge  # In steps.
        trips = _SETTLING_TRIPS * self._buffer.round_trip_ns / (self._buffer.step_ns or math.inf)
        usual = _USUAL_STALENESS + round(self._steps_per_merge) - 1
        near = min(bearable - self._steps_per_merge, usual)
        far = min(trips, _LONG_LINK_STRETCH * bearable)
        # Under a low rate, what a step gains by not waiting is taken from the rate again.
        return int(max(least - 1 if controller.rate < LOW_RATE else max(least, near), far))

    def _merge(self, training: bool, takes: bool, steps: int) -> int:
        roster, solvers = self._buffer.roster, max(1, self._buffer.solvers)
        rule = _native.Rule.ALONE if roster == self._solo_roster else self._rule
        takes |= solvers == 1  # The last chance to take what those who have left handed over.
        new_steps, self.merged_steps = steps - self.merged_steps, steps
        if new_steps > 0:
            self._steps_per_merge += (new_steps - self._steps_per_merge) / 8
        recipe = Recipe(rule, solvers, takes=takes)
        if rule == _native.Rule.ADAPTIVE and solvers > 1:
            recipe = self._adapt(recipe, training)
        else:
            self._controller = None
        bad = self._merger.merge(recipe)
        if bad is not None:
            raise NonFiniteError(self._options.name_value(bad))
        if self._controller and new_steps > 0:
            age = 1 + self.staleness / self._steps_per_merge  # In merges.
            self._controller.update(self._merger.sample(), recipe.rate, solvers, age, new_steps)
        self.rate = recipe.rate / (solvers if rule == _native.Rule.MEAN else 1)
        self._solo_roster = roster if solvers == 1 else None
        return self._merger.ticket

    def _adapt(self, recipe: Recipe, training: bool) -> Recipe:
        options, solvers = self._options, recipe.solvers
        rate = overlap = 1.0
        if options.ramp_steps != 0:
            if self._controller is None:
                self._controller = RateController(1.0 if options.ramp_steps else 1 / solvers)
            rate, overlap = self._controller.rate, self._controller.overlap
        if options.is_loading():
            self._load_merges = _LOAD_MERGES
        if self._load_merges:  # A load is no learning, and the overlap would take some of it back.
            overlap, self._load_merges = 0.0, self._load_merges - 1
        if options.ramp_steps:
            rate = min(rate, ramp(options.job_steps(), solvers, options.ramp_steps))
        ahead = math.ceil(options.look_ahead / round(self._steps_per_merge)) if training else 0
        if self._controller and self._controller.gain > _LOOK_AHEAD_GAIN_LIMIT:
            ahead = math.ceil(ahead / 2)
        # So many solvers correct one error before they hear of each other.
        gain = options.projected_share() * solvers * (1 + self.staleness)
        if gain * rate * (1 + ahead) > _STABLE_GAIN:
            rate, overlap, ahead = min(rate, _STABLE_GAIN / gain), 1.0, 0
        return recipe._replace(rate=rate, overlap=overlap, look_ahead=ahead)

    def take(self) -> None:
        roster, solvers = self._buffer.roster, self._buffer.solvers
        self._merger.take()
        self._solo_roster = roster if solvers == 1 else None
