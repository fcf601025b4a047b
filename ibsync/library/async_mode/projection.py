"""Measures how much of each merge the loop takes back by projecting its weights, as a clamp does.

Every rank makes the same correction, and hears of the others' late. At the full rate the
corrections would overshoot and grow, so the merge rule lowers its rate by this measure.
"""

import numpy as np

from ibsync.library.async_mode.weight_history import WeightHistory

_DECAY = 0.9  # For each step.


class ProjectionMeter:
    """`share` is the part of recent merges that was taken back, from 0 to 1."""

    def __init__(self, history: WeightHistory, *, has_optimizer: bool) -> None:
        self.share = 0.0
        self._history, self._has_optimizer = history, has_optimizer

    def update(self, *, step_clips: bool) -> None:
        """Call before each step's merge. Without an optimizer, only `step_clips` tells anything."""
        self.share = 1.0 if step_clips else _DECAY * self.share
        history = self._history
        if not self._has_optimizer or (written := history.written.read()) is None:
            return
        count = history.learnt_values
        if written[:count].any() and (merged := history.last_merge.read()) is not None:
            with np.errstate(all="ignore"):
                share = -(written[:count] @ merged[:count]) / (merged[:count] @ merged[:count])
            self.share = min(float(share), 1.0) if share > self.share else self.share
