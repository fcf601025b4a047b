"""Contexts, which merge a solver's weights with its rank's flat buffer, from any process."""

import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.errors import DivergedError
from ibsync.sync.job_pb2 import Load
from ibsync.sync.merge.host_merger import HostMerger
from ibsync.sync.merge.policy import Assignment, MergeOptions, MergePolicy, Merger
from ibsync.sync.merge.rate import Weights

__all__ = ["CHECK_INTERVAL_S", "Context", "HostContext", "Weights"]

# Some of the weights as they were at one moment. For a GPU's, the call waits until they have come.
WeightSample = Callable[[], Weights]

CHECK_INTERVAL_S = 0.1
# A paced solver lets steps share a merge until merging takes no more than this part of its time,
# if the model bears it. Over UDP, the engine spends three to four times as long on a merge.
_MERGING_SHARE = 0.005


def sample_stride(count: int, most: int) -> int:
    """The distance between the values that a sample has of a tensor, as in `Segments.sample`."""
    return -(-count // most) | 1


class Context(ABC):
    """A solver's weights, wherever they lie, joined to the buffer. One thread makes the calls.

    A new context overwrites the weights with the job's. It calls `check`, which may raise, while
    it waits.
    """

    _least_staleness = 1  # Of the default bound: a step's change travels during the next step.

    def __init__(
        self,
        buffer: _native.Buffer,
        merger: Merger,
        settings: Settings,
        check: Callable[[], None],
        merge_options: MergeOptions,
    ) -> None:
        self.steps = 0
        self.waited_s = 0.0  # At the staleness bound.
        self.staleness_sum = 0  # Over all steps, of the earlier ones still unsettled at each.
        self._buffer, self._check = buffer, check
        self._policy = MergePolicy(buffer, merger, settings.merge, merge_options)
        self._settings = settings
        self._unsettled: deque[tuple[int, int]] = deque()  # Tickets, and the steps up to each.
        self._settled_steps = 0
        self._flushed_at: int | None = None  # A count of steps.
        self._resumed_ns = time.monotonic_ns()

    @property
    def rate(self) -> float:
        """The share of its change that this solver's last merge handed over."""
        return self._policy.rate

    @property
    def effective_solvers(self) -> float:
        """How many solvers at the full rate the job's are worth."""
        return self.rate * max(1, self._buffer.solvers)

    @property
    def settled_steps(self) -> int:
        """How many of the steps have reached their owners. Any thread may read it."""
        merges, settled = tuple(self._unsettled), self._buffer.settled
        return max([self._settled_steps, *(steps for ticket, steps in merges if ticket <= settled)])

    @property
    def held_steps(self) -> int:
        """How many of the steps are left to a later merge."""
        return self.steps - self._policy.merged_steps

    @property
    def unmerged_steps(self) -> int:
        """How many of the last steps have yet to reach the buffer."""
        return self.held_steps

    @property
    def max_staleness(self) -> int:
        given = self._settings.max_staleness
        return self._policy.staleness_bound(self._least_staleness) if given is None else given

    def step(self) -> None:
        """Count a step and merge it. A GPU's change may reach the buffer during later steps."""
        computed_ns = time.monotonic_ns() - self._resumed_ns
        self._buffer.step_ns = (3 * self._buffer.step_ns + computed_ns) // 4
        self._measure_staleness()
        self.steps += 1
        self._step()
        self._resumed_ns = time.monotonic_ns()

    def hold_step(self) -> None:
        """Count a step, and leave its change to the next merge. The staleness bound must allow."""
        self.steps += 1

    def flush(self, *, takes: bool = False) -> None:
        """Merge, and wait until the change has reached its owners.

        Without `takes`, the weights need not get what has come since the last step.
        """
        self._wait(self._buffer.flush(self.merge() if takes else self._hand_over()))
        self._flushed_at = self._settled_steps = self.steps
        self._unsettled.clear()
        self._resumed_ns = time.monotonic_ns()

    @abstractmethod
    def merge(self) -> int:
        """Put all of the solver's change in the buffer, and return the merge's ticket."""

    @abstractmethod
    def take(self) -> None:
        """Give the weights the buffer's values, dropping any change that is not in it."""

    def merge_offline(self) -> None:
        """Leave finite weights with no look-ahead in them, after the job has failed."""
        self._check = lambda: None
        try:
            self.merge()
        except DivergedError:
            self._drop_change()

    @abstractmethod
    def _drop_change(self) -> None:
        """As `take`, after a merge that has failed."""

    def fence(self, spans: Sequence[Load.Span]) -> int:
        """Note a load that is about to be made, and return the last ticket before it."""
        return self._policy.fence(spans, self.steps)

    def settle(self) -> None:
        """Wait until all that has been merged has reached its owners."""
        self._wait(self._buffer.flush(self._buffer.tickets))

    def assign(self, assignments: Sequence[Assignment]) -> None:
        """Give the job these values, which the weights hold, and wait until their owners have."""
        tickets = [self._buffer.assign(each.values, each.start) for each in assignments]
        self._wait(max(tickets, default=0))

    @abstractmethod
    def baseline(self, span: slice) -> Weights:
        """The weights as this context last left them, before any rounding to 16 bits."""

    def shared(self, span: slice) -> Weights:
        """The values that the buffer has now."""
        values = np.empty(span.stop - span.start, np.float32)
        self._buffer.read_part(values, span.start)
        return values

    @abstractmethod
    def sample(self, most: int) -> WeightSample:
        """At most so many evenly spaced values of each tensor."""

    def close(self) -> None:  # noqa: B027
        """Stop any threads."""

    def _hand_over(self) -> int:
        """As `merge`, for a caller who only needs its own change to leave."""
        return self.merge()

    @abstractmethod
    def _step(self) -> None:
        """Return once at most `max_staleness` steps are unsettled."""

    def _measure_staleness(self) -> None:
        """Take note of a step that has ended, before it is counted."""
        self._note_staleness(self._count_unsettled())

    def _note_staleness(self, unsettled: int) -> None:
        self.staleness_sum += unsettled
        self._policy.staleness += (unsettled - self._policy.staleness) / 8

    def _note_wait(self, began: float) -> None:
        self.waited_s += time.monotonic() - began

    def _count_unsettled(self) -> int:
        settled = self._buffer.settled
        while self._unsettled and self._unsettled[0][0] <= settled:
            self._settled_steps = self._unsettled[0][1]  # First, for `settled_steps`.
            self._unsettled.popleft()
        return self.steps - self._settled_steps

    def _wait(self, ticket: int) -> None:
        while self._buffer.settled < ticket:
            began = time.monotonic()
            settled = self._buffer.wait_settled(ticket, int(CHECK_INTERVAL_S * 1e9))
            self._note_wait(began)
            if not settled:
                self._check()


class HostContext(Context):
    """The context of weights in host memory, which it merges where they lie."""

    def __init__(
        self,
        buffer: _native.Buffer,
        weights: _native.Segments,
        settings: Settings,
        check: Callable[[], None],
        merge_options: MergeOptions,
    ) -> None:
        self._merger = HostMerger(buffer, weights, merge_options)
        super().__init__(buffer, self._merger, settings, check, merge_options)
        self._may_pace = merge_options.may_pace
        self._merge_at = 0  # A count of steps.
        self.take()

    def merge(self) -> int:
        return self._policy.merge(training=False, steps=self.steps)

    def assign(self, assignments: Sequence[Assignment]) -> None:
        for each in assignments:  # They are no change of this solver's.
            given = each.whole or ~np.isnan(each.values)
            np.copyto(self._merger.base[each.span], each.values, where=given)
        super().assign(assignments)

    def baseline(self, span: slice) -> Weights:
        return self._merger.base[span]

    def sample(self, most: int) -> WeightSample:
        values = self._merger.weights.sample(most)
        return lambda: values

    def rebind(self, weights: _native.Segments) -> None:
        """The same weights now lie elsewhere."""
        self._merger.weights = weights

    def take(self) -> None:
        if not self._policy.solo:
            self._drop_change()

    def _drop_change(self) -> None:
        self._policy.take()

    def _hand_over(self) -> int:
        # While the last step's change is still on its way, that step has taken what there is.
        has_taken = bool(self._unsettled) and self._unsettled[-1][0] > self._buffer.settled
        return self._policy.merge(training=False, takes=not has_taken, steps=self.steps)

    def _step(self) -> None:
        may_pace = self._may_pace() and not self._policy.is_fenced
        if (
            may_pace
            and self.steps < self._merge_at
            and self._count_unsettled() <= self.max_staleness
        ):
            return
        began_ns = time.thread_time_ns()
        # A loop that flushes after every step would only have to take its look-ahead back.
        training = self._flushed_at != self.steps - 1
        ticket = self._policy.merge(training=training, steps=self.steps)
        self._unsettled.append((ticket, self.steps))
        if may_pace:
            cost = (time.thread_time_ns() - began_ns) / max(1, self._buffer.step_ns)
            most = min(self._policy.most_sharing, self.max_staleness - 1)
            self._merge_at = self.steps + min(math.ceil(cost / _MERGING_SHARE), most)
        if self._count_unsettled() > self.max_staleness:
            while self._count_unsettled() > self.max_staleness:  # The bound may have fallen.
                self._wait(self._unsettled[0][0])
            self.take()  # Much has come in meanwhile.
