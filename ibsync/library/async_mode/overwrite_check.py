"""Notices an update that overwrites the weights from a copy which ibsync has not found.

Such an update undoes each merge, and the undoing would be sent to the others as learning.
"""

import numpy as np

from ibsync.errors import InputError
from ibsync.library.async_mode.weight_history import Movement, WeightHistory

_WATCHED_MERGES = 500
_SUSPECT_SHARE = 0.6  # Of a merge, that the next step took back.
_UNDONE_REST = 0.3  # What is left of a merge that a step has all but undone.
_FIRST_UNDONE = 4
_GROWTH = 10


def overwrite_error(name: str) -> InputError:
    return InputError(
        f"Each step overwrites {name} from state that IBSync cannot find, which undoes the other "
        "ranks' work. Give IBSync the optimizer, and have that keep its copy of the weights as "
        'plain tensors in optimizer.state; or use mode="sync", which works with any optimizer.'
    )


class OverwriteCheck:
    """Compares each of the first steps with the merge before it."""

    def __init__(self, history: WeightHistory) -> None:
        self._history = history
        self._learnt = np.repeat([not each.is_buffer for each in history.tensors], history.counts)
        self._pair: tuple[Movement, Movement] | None = None
        self._merges = 0
        self._undone: list[float] = []  # The sizes of the merges that were undone in a row.

    def after_step(self, step: Movement) -> int | None:
        """Return a tensor whose step seems to have undone a merge. Raise if that is certain.

        It looks at the step before this one, which a GPU has finished.
        """
        if self._merges == _WATCHED_MERGES:
            return None
        last, self._pair = self._pair, (self._history.last_merge, step)
        if not last or (merged := last[0].read()) is None or (stepped := last[1].read()) is None:
            return None
        self._merges += 1
        with np.errstate(all="ignore"):
            merged, stepped = merged * self._learnt, stepped * self._learnt
            size = float(np.linalg.norm(merged))
            taken_back = self._history.sum_each(-stepped * merged)
            is_undone = np.linalg.norm(stepped + merged) < _UNDONE_REST * size
            is_suspect = taken_back.sum() > _SUSPECT_SHARE * size * size
        worst = int(taken_back.argmax())
        self._undone = [*self._undone, size] if is_undone else []
        # Newton's method undoes merges too, but only an overwrite makes them grow.
        if is_undone and size > _GROWTH * max(self._undone[:_FIRST_UNDONE]):
            raise overwrite_error(self._history.tensors[worst].name)
        return worst if is_suspect else None
