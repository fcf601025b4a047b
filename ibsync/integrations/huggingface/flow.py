"""Makes a `Trainer`'s step count, and its events of every N steps, those of the job."""

from collections.abc import Callable
from typing import Any

from transformers import DefaultFlowCallback, TrainerControl

from ibsync.integrations.streams import Progress

_FLAGS = "should_log", "should_evaluate", "should_save", "should_training_stop"


class JobFlow(DefaultFlowCallback):  # type: ignore[misc]
    """Sets `global_step` to the job's, which one step of this rank moves on by 0, 1 or more.

    An event is due once on each rank, at its first step after the job has passed the event's.
    """

    def __init__(self, read_progress: Callable[[], Progress | None]) -> None:
        self.step = self.own_steps = 0
        self._read_progress = read_progress

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> Any:
        self.own_steps += 1
        self._follow(args, state, control)
        return control

    def on_epoch_end(self, args: Any, state: Any, control: Any, **keywords: Any) -> Any:
        self._follow(args, state, control)
        return super().on_epoch_end(args, state, control, **keywords)

    def advance(self, args: Any, state: Any, control: Any, reached: int) -> None:
        """Go on to that step, or only to the last before it that names a checkpoint or a log."""
        due = {}
        for step in range(self.step + 1, min(reached, state.max_steps) + 1):
            state.global_step = step
            due[step] = super().on_step_end(args, state, TrainerControl())

        def weigh(step: int) -> tuple[bool, bool, bool, int]:
            flags = due[step]
            is_kept = flags.should_save or flags.should_evaluate
            return flags.should_training_stop, is_kept, flags.should_log and not is_kept, step

        state.global_step = self.step = max(due, key=weigh, default=self.step)
        for name in _FLAGS:
            if any(getattr(flags, name) for step, flags in due.items() if step <= self.step):
                setattr(control, name, True)

    def _follow(self, args: Any, state: Any, control: Any) -> None:
        if progress := self._read_progress():
            state.epoch = progress.epochs
            self.advance(args, state, control, progress.steps)
