"""A script's own count of steps, at which it may end its loop.

Under DDP each counted step stands for a batch of every host. A host that has died adds none, so the
others' counts would reach `max_train_steps` with its samples still to do. Accelerate's examples
count a step if `sync_gradients` is true after its `accumulate` block, so a count can be held back.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator

from accelerate.state import GradientState
from torch.optim import Optimizer

from ibsync import InputError
from ibsync.integrations.huggingface.loader import Loops
from ibsync.integrations.huggingface.recount import Recount

log = logging.getLogger("ibsync")

_DRIFT = 0.01  # The part of their steps by which hosts of one speed may differ.
_RESUME_FIX = (
    "After load_state(), take the count from accelerator.steps and not from the checkpoint's "
    "name, or take out the loop's break at max_train_steps"
)


class StepCount:
    """Keeps the count from running ahead of the job's, after a resume and while a host is absent.

    `count_job` returns the job's steps.
    """

    def __init__(self, loops: Loops, count_job: Callable[[], int]) -> None:
        self.recount: Recount | None = None  # Once the job's place has been loaded.
        self.held = 0  # The steps that the script has been kept from counting.
        self._loops, self._job, self._count_job = loops, loops.job, count_job
        self._steps = 0
        self._batch: int | None = None  # Of the last step. A batch may have several blocks.
        self._may_hold = self._is_held = False  # That step.
        self._is_in_block = False
        self._asks_job = False  # The loop reads `accelerator.steps`.

    @property
    def lacks_hosts(self) -> bool:
        return self._job.is_open and self._job.running.size < self._job.hosts

    def note_told(self, steps: int) -> None:
        """The script has read the job's count."""
        if self._loops.training is not None:
            self._asks_job |= self._loops.in_training_pass
        elif self.recount:
            self.recount.told = steps

    @contextlib.contextmanager
    def block(self, optimizers: Iterable[Optimizer]) -> Iterator[None]:
        """Goes around an `accumulate` block."""
        is_watched = self._job.is_open and (self._lead > 0 or self.lacks_hosts)
        before = self._job.running.stats()["steps"] if is_watched else None
        self._is_in_block = True
        try:
            yield
        finally:
            self._is_in_block = False
        batch = None if (loader := self._loops.training) is None else loader.batches
        if batch is None or batch != self._batch:
            self._batch, self._is_held = batch, False
            self._steps += GradientState().sync_gradients
        has_stepped = before is not None and self._job.running.stats()["steps"] > before
        # Otherwise the script may yet step or clear its gradients, if `sync_gradients` is true.
        self._may_hold = has_stepped and not any(map(_has_gradients, optimizers))

    def is_held(self) -> bool:
        """Whether the script is to leave its last step out of its count."""
        if self._is_in_block:
            return False
        if self._may_hold and not self._is_held:
            count = (self.recount.first_count if self.recount else 0) + self._steps - self.held
            self._is_held = self._lead > 0 or (self.lacks_hosts and count > self._count_job())
            self.held += self._is_held
        self._may_hold = False
        return self._is_held

    def check_end(self, steps: int, *, lacks_hosts: bool) -> None:
        """Tell of a job that is short, as the loop has broken off after so many `steps`."""
        counted = (self.recount.first_count if self.recount else 0) + steps - self.held
        done = self._count_job()
        cause = (
            f"The loop has ended at its own count of {counted} steps, but the job has taken only "
            f"{done}"
        )
        if (lacking := min(self._lead, counted - done)) > 0:
            cause += (
                f". It resumed from one host's count, which was {self._lead} ahead of the job's"
            )
            if lacking > _DRIFT * counted:
                raise InputError(f"{cause}. {_RESUME_FIX}. Then resume from the last checkpoint.")
            log.warning("%s. %s", cause, _RESUME_FIX)
        elif lacks_hosts and not self._asks_job and counted - done > max(1, _DRIFT * counted):
            log.warning("%s, as a host is gone. End the loop by accelerator.steps", cause)

    @property
    def _lead(self) -> int:
        """The steps by which a resumed count began ahead of the job's, and still is."""
        return self.recount.lead - self.held if self.recount else 0


def _has_gradients(optimizer: Optimizer) -> bool:
    gradients = (each.grad for group in optimizer.param_groups for each in group["params"])
    first = next((each for each in gradients if each is not None), None)
    return first is not None and bool(first.abs().sum())
