"""Notices a loop that pulls the weights back towards slow weights which ibsync has not found.

Each such write would take back a share of the other ranks' work, and every rank would make it.
"""

import math

import numpy as np

from ibsync.errors import InputError
from ibsync.library.async_mode.weight_history import WeightHistory

_LEAST_VALUES = 16  # Different ones. Fewer may fit by chance.
_SHARES = 0.05, 0.9  # That a pull takes back. A projection or a rollback takes back all.
_TOLERANCE = 0.03


class SlowWeightsCheck:
    """Looks for writes that each take back one share of all movement since the write before."""

    def __init__(self, history: WeightHistory) -> None:
        self._history = history
        self._anchor = history.latest  # The weights after the last write.
        self._steps = 0  # Since then.
        self._share = math.nan  # Of that write, if it was a pull.

    def after_step(self) -> None:
        """Raise at the second pull in a row, if other ranks' work has come in."""
        history, count = self._history, self._history.learnt_values
        written = history.written_between_steps()
        if written is None or np.count_nonzero(written[:count]) <= _LEAST_VALUES:  # As a probe's.
            self._steps += 1
            return
        anchor, steps, last_share = self._anchor, self._steps, self._share
        self._anchor, self._steps, self._share = history.after_write, 0, math.nan
        if not steps:
            return
        places = np.flatnonzero(written[:count])
        with np.errstate(all="ignore"):
            pull = written[places].astype(np.float64)
            moved = history.after_write()[places] - pull - anchor()[places]
            share = float(-(pull @ moved) / (moved @ moved))
            fits = np.linalg.norm(pull + share * moved) < _TOLERANCE * np.linalg.norm(pull)
        if fits and _SHARES[0] < share < _SHARES[1] and len(np.unique(pull)) >= _LEAST_VALUES:
            self._share = share
        if abs(self._share - last_share) < _TOLERANCE * share and self._has_merged():
            name = history.tensors[int(history.norm_each(written).argmax())].name
            raise InputError(
                f"Every {steps + 1} steps the loop pulls {name} back towards slow weights that "
                "IBSync cannot find, which undoes the other ranks' work. Keep them as tensors in "
                "optimizer.state, or in a wrapper whose step() calls the optimizer's and that does "
                'not hold the model; or use mode="sync", which works with any optimizer.'
            )

    def _has_merged(self) -> bool:
        return self._history.last_merge.read() is not None
