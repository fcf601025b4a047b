"""The interface of a solver's steps in either mode, and its implementation for async mode."""

from collections.abc import Callable
from typing import Protocol

from ibsync.caffe.solver.solver import Solver, StepResult
from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.sync.tensors.contexts import open_context


class Stepper(Protocol):
    """Takes one solver's steps, and shares their results with the other solvers."""

    displays: bool  # Whether this solver's losses go to the log.

    @property
    def staleness_sum(self) -> int: ...
    @property
    def waited_s(self) -> float: ...
    @property
    def max_staleness(self) -> int: ...
    @property
    def merge_rate(self) -> float: ...

    @property
    def other_histories(self) -> int:
        """How many of the job's solvers have a history that differs from this one's."""

    @property
    def unmerged_steps(self) -> int:
        """How many of its last steps no other solver can have yet."""

    def step(self, iteration: int, shown: bool) -> StepResult | None:
        """Run an iteration. Unless its loss is `shown`, a GPU only queues it and gives None."""

    def refresh(self) -> None:
        """Bring the weights up to date, around a test or a snapshot."""

    def finish(self) -> None:
        """Merge all that this solver has learnt."""

    def take_last(self) -> None:
        """Take the weights on which the ranks have agreed."""

    def last_iteration(self, counted: int) -> int:
        """Return how far this solver's weights have come, given the leader's count."""

    def done(self, reported: list[range]) -> list[range] | None:
        """Return the iterations that the weights hold, or None for all up to `last_iteration`."""

    def close(self) -> None: ...


class AsyncStepper:
    """Takes one solver's steps in async mode, and merges them into the flat buffer."""

    displays = True

    def __init__(
        self,
        solver: Solver,
        buffer: _native.Buffer,
        settings: Settings,
        check: Callable[[], None],
        joinable: bool,
    ) -> None:
        self._solver, self._buffer = solver, buffer
        self._context = open_context(
            buffer,
            solver.weights,
            settings,
            check,
            averaged=solver.statistics,
            joinable=joinable,
            adaptive=settings.merge == "adaptive",
        )

    @property
    def staleness_sum(self) -> int:
        return self._context.staleness_sum

    @property
    def waited_s(self) -> float:
        return self._context.waited_s

    @property
    def max_staleness(self) -> int:
        return self._context.max_staleness

    @property
    def merge_rate(self) -> float:
        return self._context.rate

    @property
    def other_histories(self) -> int:
        return max(0, self._buffer.solvers - 1)

    @property
    def unmerged_steps(self) -> int:
        return self._context.unmerged_steps if self._buffer.solvers > 1 else 0

    def step(self, iteration: int, shown: bool) -> StepResult | None:
        solver = self._solver
        step = solver.queue_step if solver.net.context.runs_ahead and not shown else solver.step
        result = step(iteration)
        self._context.step()
        return result

    def refresh(self) -> None:
        self._solver.settle()
        self._context.merge()
        self._context.take()

    def finish(self) -> None:
        self._solver.settle()
        self._context.merge()

    def take_last(self) -> None:
        self._context.take()

    def last_iteration(self, counted: int) -> int:
        return counted

    def done(self, reported: list[range]) -> list[range] | None:
        return reported

    def close(self) -> None:
        self._context.close()
