"""Steps a prepared scheduler by the job's progress."""

import warnings
from collections.abc import Callable
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ibsync import IBSync


def follow(sync: IBSync, scheduler: Any) -> None:
    """IBSync knows a scheduler by the optimizer that it was given, and not by Accelerate's."""
    if isinstance(scheduler.optimizer, AcceleratedOptimizer):
        scheduler.optimizer = scheduler.optimizer.optimizer
    sync.follow(scheduler)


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
        self.window, self.batches = 1, 0  # The batches of one step, and the loader's at the last.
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
