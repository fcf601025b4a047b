"""Decides when other optimizers' steps begin to end the job's steps."""

from collections.abc import Sequence

TAKEOVER_STEPS = 64  # More than a GAN's critic or an inner loop, as Reptile's, usually takes.
PLAIN = False, True, False  # The `export` of a job that has used only the given optimizers.


class Takeover:
    """Counts the steps for which the last given optimizer has stood still.

    A second phase need not wait for that count. It is known by an optimizer that is new to the
    job, and trains the last one's parameters on a sampler's batches.
    """

    def __init__(self) -> None:
        self.steps = 0
        self._has_given_stepped = False
        self._has_other_stepped = False  # One that was not given, on a sampler's batch.

    @property
    def is_done(self) -> bool:
        return self.steps >= TAKEOVER_STEPS

    @property
    def is_plain(self) -> bool:
        """Whether it is as a job leaves it that has used only the given optimizers."""
        return not (self.is_done or self._has_other_stepped)

    def note_batch(self, *, shares_parameters: bool) -> None:
        """An optimizer that was not given is about to step, on a sampler's batch."""
        if shares_parameters and self._has_given_stepped and not self._has_other_stepped:
            self.steps = TAKEOVER_STEPS
        self._has_other_stepped = True

    def count_given(self) -> None:
        self.steps, self._has_given_stepped = 0, True

    def count_other(self, *, ends_step: bool) -> None:
        self.steps = TAKEOVER_STEPS if ends_step else self.steps + 1

    def export(self) -> list[bool]:
        return [self.is_done, self._has_given_stepped, self._has_other_stepped]

    def restore(self, exported: Sequence[bool]) -> None:
        is_done, self._has_given_stepped, self._has_other_stepped = exported
        self.steps = TAKEOVER_STEPS * is_done
