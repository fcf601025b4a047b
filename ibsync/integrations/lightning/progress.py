"""Counts the job's batches and steps as DDP on its first ranks would. It does no I/O.

Within an epoch the counts follow the job's steps. At its end they take DDP's values, so that they
are the same on all ranks and come to `estimated_stepping_batches`.
"""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Mark:
    """The job's place at one of this rank's steps. Checkpoints and joiners get it."""

    epoch: int = 0
    earlier_batches: int = 0  # Of the epochs before.
    earlier_steps: int = 0
    batches: float = 0  # Of this epoch.
    steps: float = 0
    job_steps: int = 0  # `IBSync.steps` at that time.
    steps_per_batch: float = 1


class Progress:
    """`batch` and `step` are what `batch_idx + 1` and `global_step` would be under DDP."""

    def __init__(self, mark: Mark) -> None:
        self.mark = mark
        self.batch = _ceil(mark.batches)
        self.step = mark.earlier_steps + _ceil(mark.steps)
        self._own_batches = self._own_steps = 0  # In this epoch.
        self._new_batches = self._new_steps = 0  # Since the mark.

    def count(self, steps: int, job_steps: int | None, ranks: float) -> None:
        """Count one of this rank's batches, with the steps that its optimizers took.

        `job_steps` is given if one was a step of the job. DDP's step is worth `ranks` of those.
        """
        self._own_batches += 1
        self._own_steps += steps
        self._new_batches += 1
        self._new_steps += steps
        if job_steps is not None:
            mark = self.mark
            share = max(0, job_steps - mark.job_steps) / ranks
            self.mark = replace(
                mark,
                batches=mark.batches + share * self._new_batches,
                steps=mark.steps + share * self._new_steps,
                job_steps=job_steps,
                steps_per_batch=self._own_steps / self._own_batches,
            )
            self._new_batches = self._new_steps = 0

    def update(self, batches: float, accumulated: int | None, *, is_over: bool) -> None:
        """Bring the counts up to date, in an epoch of `batches` that only `is_over` completes."""
        mark = self.mark
        batch, step = _ceil(mark.batches) + self._new_batches, _ceil(mark.steps) + self._new_steps
        if math.isfinite(batches):
            last = int(batches), self._steps_in(int(batches), accumulated)
            batch, step = last if is_over else (min(batch, last[0] - 1), min(step, last[1] - 1))
        self.batch, self.step = max(self.batch, batch), max(self.step, mark.earlier_steps + step)

    def moved_to(
        self, epoch: int, batches: float, accumulated: int | None, job_steps: int
    ) -> "Progress":
        """Return the progress at the start of a later epoch."""
        mark = self.mark
        if math.isfinite(batches):
            epochs = epoch - mark.epoch
            batch = epochs * int(batches)
            step = mark.earlier_steps + epochs * self._steps_in(int(batches), accumulated)
        else:
            batch, step = self.batch, self.step
        earlier = mark.earlier_batches + batch, max(step, self.step)
        return Progress(Mark(epoch, *earlier, 0, 0, job_steps, mark.steps_per_batch))

    def _steps_in(self, batches: int, accumulated: int | None) -> int:
        """Under manual optimization, with no `accumulated`, this rank's own rate must tell."""
        if accumulated:
            return -(-batches // accumulated)
        own = self._own_batches
        return round(batches * (self._own_steps / own if own else self.mark.steps_per_batch))


def _ceil(value: float) -> int:
    return math.ceil(value - 1e-6)  # It is a sum of fractions.
