"""Steps a prepared scheduler by the job's progress."""

import statistics
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ibsync import IBSync
from ibsync.integrations.huggingface.loader import SharedLoader

_RECENT_STEPS = 15


def follow(sync: IBSync, scheduler: Any) -> None:
    """IBSync knows a scheduler by the optimizer that it was given, and not by Accelerate's."""
    if isinstance(scheduler.optimizer, AcceleratedOptimizer):
        scheduler.optimizer = scheduler.optimizer.optimizer
    sync.follow(scheduler)


class Window:
    """The batches from one step of a scheduler to the next, as a script may accumulate by itself.

    An interval at either end of a pass may be short, so it serves only until there is another.
    """

    def __init__(self) -> None:
        self._inner: deque[int] = deque(maxlen=_RECENT_STEPS)
        self._outer: deque[int] = deque([1], maxlen=_RECENT_STEPS)
        self._batches = 0  # The loader's, at the last step.
        self._spans_epochs = False

    def count_steps(self, loader: SharedLoader, least: int) -> int:
        """Call it at each step. Return DDP's steps, of `least` batches or more, for the job."""
        last, self._batches = self._batches, loader.batches
        if loader.batches > last:
            is_inner = last > loader.earlier_batches and not loader.end_of_dataloader
            (self._inner if is_inner else self._outer).append(loader.batches - last)
        self._spans_epochs |= last < loader.earlier_batches < loader.batches
        size = statistics.median_high(self._inner) if self._inner else max(self._outer)
        if size > least and self._spans_epochs:
            return loader.feed.progress(1).steps // size
        return loader.feed.progress(max(size, least)).steps


class JobScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """At each step of the optimizer, goes to where the scheduler would be under DDP.

    `find_target` returns that count of the scheduler's steps. `IBSync.follow` counts otherwise
    than the frameworks do, which step once more for an epoch's last, partial accumulation.
    """

    def __init__(
        self,
        scheduler: Any,
        optimizers: Any,
        find_target: Callable[["JobScheduler"], int],
        *,
        step_with_optimizer: bool = True,
    ) -> None:
        super().__init__(scheduler, optimizers, step_with_optimizer)
        self.window = Window()
        self._find_target, self._step_once = find_target, scheduler.step
        self._counter = scheduler if hasattr(scheduler, "last_epoch") else scheduler._schedulers[0]

    @property
    def count(self) -> int:
        return int(self._counter.last_epoch)

    def step(self, *arguments: Any, **keywords: Any) -> None:
        is_counted = self.step_with_optimizer and not isinstance(self.scheduler, ReduceLROnPlateau)
        if arguments or keywords or not is_counted or not self.gradient_state.sync_gradients:
            super().step(*arguments, **keywords)
            return
        target = self._find_target(self)
        if any(each.step_was_skipped for each in self.optimizers):
            return
        target = min(target, getattr(self._counter, "total_steps", target))
        if target > self.count == 0:
            with warnings.catch_warnings():  # Its check is of the optimizer that it was made for.
                warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`", UserWarning)
                self._step_once()
        for _ in range(self.count, target):
            self._step_once()
