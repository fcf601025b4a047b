"""Finds the epoch in which a resumed script takes itself to be.

Accelerate's examples name a checkpoint `step_N` by their own count of steps. On a resume they
divide that count by the loader's length, for the first epoch and for `skip_first_batches`. The
count is one host's, so the epoch need not be the job's. The remainder tells which count was used.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ibsync.integrations.huggingface.loader import SharedLoader

_RESUMED_AT = "resumed at"  # The job's steps in the checkpoint, for hosts that lack it.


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

    @property
    def first_count(self) -> int:
        """The script's count when it goes on. Where that is unknown, the most that it may be."""
        count = self.batches // self._window
        return count if self._is_aligned else max(count, int(self._notes.get(_RESUMED_AT, 0)))

    @property
    def lead(self) -> int:
        """The steps by which the script's count is known to begin ahead of the job's."""
        count = self.first_count
        return count - int(self._notes.get(_RESUMED_AT, count)) if self._is_aligned else 0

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


def _find_length(loader: SharedLoader) -> int:
    """The batches of an epoch under DDP, or 0 for a stream with no length."""
    try:
        return len(loader.feed)
    except TypeError:
        return 0
