"""Finds the epoch in which a resumed script takes itself to be.

Accelerate's examples name a checkpoint `step_N` by their own count of steps. On a resume they
divide that count by the loader's length, for the first epoch and for `skip_first_batches`. The
count is one host's, so the epoch need not be the job's. The remainder tells which count was used.
They count a step if `sync_gradients` is true after it, so a count that is ahead can be held back.
"""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ibsync import InputError
from ibsync.integrations.huggingface.loader import SharedLoader

log = logging.getLogger("ibsync")

_DRIFT = 0.01  # The part of their steps by which hosts of one speed may differ.
_RESUMED_AT = "resumed at"  # The job's steps in the checkpoint, for hosts that lack it.
_FIX = (
    "After load_state(), take the count from accelerator.steps and not from the checkpoint's "
    "name, or take out the loop's break at max_train_steps"
)


class Recount:
    """The counts from which a script may go on.

    `place` is the checkpoint's, or empty if this host lacks that.
    `window` is the number of batches in a step. `notes` go to all hosts of the job.
    """

    def __init__(
        self, folder: Path, place: Mapping[str, Any], window: int, notes: dict[str, Any]
    ) -> None:
        named = re.fullmatch(r"steps?[-_](\d+)", folder.name)
        self._named = int(named[1]) * window if named else None
        self._saved = saved = place.get("counts", {})
        self._epoch, self._window, self._is_asked = place.get("epoch", 0), window, False
        self.steps: int = saved.get("steps", 0)  # The job's.
        self.told: int | None = None  # What the script has read from `accelerator.steps`.
        self.batches: int = saved.get("batches", 0)  # The script's count when it goes on.
        self._notes, self._is_aligned = notes, False
        if saved:
            notes[_RESUMED_AT] = self.steps
        self._has_stepped = self._is_held = False  # Of the last `accumulate` block.

    @property
    def _lead(self) -> int:
        """The steps by which the script's count began ahead of the job, and still is."""
        count = self.batches // self._window
        return count - int(self._notes.get(_RESUMED_AT, count)) if self._is_aligned else 0

    @property
    def is_ahead(self) -> bool:
        return self._lead > 0

    def note_block(self, *, has_stepped: bool) -> None:
        """An `accumulate` block begins, or has ended."""
        self._has_stepped, self._is_held = has_stepped, False

    def holds_count(self) -> bool:
        """Whether the script is to leave its last step out of its count."""
        if self._has_stepped and not self._is_held and self.is_ahead:
            self._is_held = True
            self.batches -= self._window
        return self._is_held

    def align(self, loader: SharedLoader, skipped: int) -> None:
        """Fit the loader's passes to the script's epochs, if it has found those from a count."""
        is_first, self._is_asked = not (self._is_asked or loader.is_trained_on), True
        if not (is_first and (length := _find_length(loader))):
            return
        told = None if self.told is None else self.told * self._window
        # A script that has saved its epoch and its place in the pass skips as many as that.
        own = None if skipped == self._saved.get("in pass") else self._saved.get("batches")
        for count in told, self._named, own:
            if count is not None and count % length == skipped:
                self.batches, self._is_aligned = count, True
                loader.align(count // length, self._epoch)
                return

    def check_end(self, batches: int, steps: int) -> None:
        """For a loop that has broken off after so many more batches, with the job at `steps`.

        A loop that ends at a count which began ahead of the job's leaves that many steps out.
        """
        counted = (self.batches + batches) // self._window
        if (lacking := min(self._lead, counted - steps)) <= 0:
            return
        cause = (
            f"The loop has ended at its own count of {counted} steps, but the job has taken only "
            f"{steps}. It resumed from one host's count, which was {self._lead} ahead of the job's."
        )
        if lacking > _DRIFT * counted:
            raise InputError(f"{cause} {_FIX}. Then resume from the last checkpoint.")
        log.warning("%s %s", cause, _FIX)


def _find_length(loader: SharedLoader) -> int:
    """The batches of an epoch under DDP, or 0 for a stream with no length."""
    try:
        return len(loader.feed)
    except TypeError:
        return 0
