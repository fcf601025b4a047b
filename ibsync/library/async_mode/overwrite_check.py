"""Notices an update that overwrites the weights from a copy which ibsync has not found.

Such an update undoes each merge, and the undoing would be sent to the others as learning.
"""

from collections import deque

import numpy as np

from ibsync.errors import InputError
from ibsync.library.async_mode.weight_history import Movement, WeightHistory
from ibsync.sync.merge.context import Weights

_LEAST_PROBED_VALUES = 8
_SUSPECT_SHARE = 0.6  # Of a merge, that the next step took back.
_UNDONE_REST = 0.3  # What is left of a merge that a step has all but undone.
_WATCHED_STEPS = 16  # In a row, at first and after an undone merge. Otherwise one in so many.
_FIRST_MERGES = 8
_GROWTH = 4  # Over the largest of the first merges.
_GROWN_SHARE = 0.1
_GROWN_MERGES = 3
_CLIPPED_SHARE = 0.25


def overwrite_error(name: str) -> InputError:
    return InputError(
        f"Each step overwrites {name} from state that IBSync cannot find, which undoes the other "
        "ranks' work. Give IBSync the optimizer, and have that keep its copy of the weights as "
        'plain tensors in optimizer.state; or use mode="sync", which works with any optimizer.'
    )


class OverwriteCheck:
    """Compares steps with the merges before them."""

    def __init__(self, history: WeightHistory) -> None:
        self._history = history
        self.step_clips = False  # Whether the last step undid a merge by clipping the weights.
        self._learnt = np.arange(history.counts.sum()) < history.learnt_values
        self._pair: tuple[Movement, Movement] | None = None
        self._steps = self._merges = self._probe_at = 0
        self._watched_until = _WATCHED_STEPS  # A count of steps.
        self._due_at = 0  # Likewise.
        self._can_probe = np.array([each.count >= _LEAST_PROBED_VALUES for each in history.tensors])
        self._first_size = 0.0
        self._grown: deque[int] = deque(maxlen=_GROWN_MERGES)  # The last that were also undone.

    @property
    def is_watching(self) -> bool:
        """Whether it looks at every step, as it does at first and after an undone merge."""
        return self._steps <= self._watched_until

    def after_step(self, step: Movement, *, can_probe: bool) -> int | None:
        """Return a tensor to probe, whose step seems to undo merges. Raise if it surely does.

        It looks at the step before this one, which a GPU has finished.
        """
        last, self._pair = self._pair, (self._history.last_merge, step)
        self._steps, self.step_clips = self._steps + 1, False
        if self._watched_until < self._steps < self._due_at:
            return None
        if not last or (merged := last[0].read()) is None or (stepped := last[1].read()) is None:
            return None
        self._merges, self._due_at = self._merges + 1, self._steps + _WATCHED_STEPS
        with np.errstate(all="ignore"):
            merged, stepped = merged * self._learnt, stepped * self._learnt
            size = float(np.linalg.norm(merged))
            taken_back = self._history.sum_each(-stepped * merged)
            is_undone = np.linalg.norm(stepped + merged) < _UNDONE_REST * size
            is_suspect = taken_back.sum() > _SUSPECT_SHARE * size * size
            rest, each = (self._history.norm_each(v) for v in (stepped + merged, merged))
            singly = self._can_probe & (rest < _UNDONE_REST * each)
        if is_undone or self._merges <= _WATCHED_STEPS:
            self._watched_until = self._steps + _WATCHED_STEPS
        self.step_clips = bool(is_undone) and self._is_clipped(merged)
        if self._merges <= _FIRST_MERGES:
            self._first_size = max(self._first_size, size)
        elif is_undone and not (can_probe or self.step_clips) and self._has_grown(size):
            # Newton's method undoes merges too, but only an overwrite makes them grow.
            self._grown.append(self._merges)
            if len(self._grown) == _GROWN_MERGES and self._merges - self._grown[0] < _FIRST_MERGES:
                raise overwrite_error(self._history.tensors[int(taken_back.argmax())].name)
        suspects = singly if singly.any() else self._can_probe & is_suspect
        if self._merges < self._probe_at or not suspects.any():
            return None
        self._probe_at = 2 * self._merges + 2
        return int(np.where(suspects, taken_back, -np.inf).argmax())

    def _has_grown(self, size: float) -> bool:
        """Whether a merge is far beyond the first ones, and no longer small beside the weights."""
        weights = self._history.latest()[: self._history.learnt_values]
        least = max(_GROWTH * self._first_size, _GROWN_SHARE * float(np.linalg.norm(weights)))
        return size > least and bool(self._can_probe.any())  # In a few values it may be chance.

    def _is_clipped(self, merged: Weights) -> bool:
        """Whether many of the weights that a merge moved are at one bound, which undoes it too."""
        _, counts = np.unique(np.abs(self._history.latest()[merged != 0]), return_counts=True)
        return bool(counts.max() >= max(2, _CLIPPED_SHARE * counts.sum()))
