"""The adaptive rule's measurements, and the rate that follows from them.

A solver's change is computed on weights that the others move meanwhile. Two measures say how much
that matters. Both come from a sample of the weights, and need neither gradients nor the optimizer.

- The *drift* is how far the others move the weights, as a part of their size, before the change
  reaches them. A net is near to linear only over a short way, so this warns before harm is done.
- The *gain* is how much of that movement all solvers' next changes undo, times their delay. It is
  the curvature along the movement, in the optimizer's units. A loop with too much gain oscillates.

docs/merge-rule.md has the reasons for the limits, and the results.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ibsync.sync.merge.oscillation import OscillationDetector

Weights = NDArray[np.float32]

_DRIFT_LIMIT = 0.033  # At the full rate.
# At a lower rate the limit is higher, by this root. All solvers see about the same drift, so their
# rates stay alike. With one limit for all rates, they would part to the two extremes.
_DRIFT_ROOT = 6
# A fresh net can grow stiff faster than the measures show it. So the rate starts under this part
# of the drift's limit, and has all of it after so many steps of all solvers. That costs a bold run
# on a few solvers dearly, so it yields to a line that reaches 1 in so many steps of each solver.
_FIRST_DRIFT_PART, _WARM_UP_STEPS, _WARM_UP_OWN_STEPS = 0.1, 540, 64
_GAIN_LIMIT = 1.5
# Whatever the drift, the job may move as far in a round as one solver does in a step, which the
# user has chosen. Only this gain lowers the rate further, down to this part of 1 / solvers.
_ONE_STEP_GAIN_LIMIT, _LEAST_SHARE = 0.5, 0.1
# The overlap is left out in full where the full rate would give so many times the drift's limit, or
# this gain, or where one solver's step moves the weights by this part.
_FULL_OVERLAP_DRIFT, _FULL_OVERLAP_GAIN, _FULL_OVERLAP_STEP = 1.3, 0.55, 0.005
_GROUP = 16  # Sampled values that lie together, and so mostly in one tensor.
_MOST_MOVEMENT = 0.18  # Of one group, so that a few weights near zero decide nothing.
_DECAY = 0.8  # Of the curvature's sums, in one merge.


class MergeSample(NamedTuple):
    """Evenly spaced values from one merge. Those that are not learnt are zeros."""

    base: Weights  # The weights on which the change was computed.
    change: Weights
    others: Weights  # What the other solvers had added to the base.
    delta: Weights  # What was handed over.


class _Merge(NamedTuple):
    """What is kept of the last merge."""

    unmoved: Weights  # The weights that it would have left, had the others done nothing.
    merged: Weights
    change: Weights
    difference: Weights | None  # Of its change from the one before.
    squared_change: float


class RateController:
    """Chooses one solver's `rate`, and how much of the `overlap` it leaves out. Both are 0 to 1."""

    def __init__(self, rate: float) -> None:
        self.rate, self.overlap = rate, 1.0
        self.drift = self.gain = 0.0
        self.bearable_age = 1.0  # In merges: up to it, the full rate is safe.
        self.step_gain = 0.0  # Smoothed: what each step of a change's age adds, at the full rate.
        self._own_steps = 0
        self._speed = 0.0  # The others' movement in one merge, as a part of the weights' size.
        self._own_speed = 0.0  # Likewise this solver's change.
        self._momentum = 1.0  # The cosine between this solver's last two changes.
        self._activity = 1.0  # Fades while the others bring next to nothing.
        self._response = self._movement = 0.0  # Decaying sums, whose ratio is the curvature.
        self._oscillation = OscillationDetector()
        self._last: _Merge | None = None

    def update(
        self, sample: MergeSample, rate: float, solvers: int, age: float, steps: int = 1
    ) -> None:
        """Take note of a merge of `steps` at this `rate`. A change arrives `age` merges old."""
        if not sample.change.any():  # Nothing was learnt, or only where the sample cannot see.
            return
        with np.errstate(all="ignore"):
            growth = self._measure(sample, age)
        if not self._own_steps:  # The others' first changes are on their way, and like this one.
            self._speed = max(self._speed, self._own_speed * rate * solvers)
        # With momentum, a gradient goes on acting over the following steps' movement too.
        expected = self._speed * age * growth * (0.1 + self._momentum)
        self.drift = max(expected, 0.6 * self.drift)  # Movement comes in bursts.
        curvature = max(0.0, self._response / self._movement) if self._movement else 0.0
        # While the others are idle, as in a test, the curvature is old and nothing can oscillate.
        is_moved = 4 * self._speed >= rate * self._own_speed
        self._activity = 1.0 if is_moved else _DECAY * self._activity
        self.gain = curvature * rate * solvers * age * self._activity
        self.step_gain += (self.gain / (rate * age * steps) - self.step_gain) / 8
        self._own_steps += steps
        drift, gain = max(self.drift / _DRIFT_LIMIT, 1e-6), max(self.gain, 1e-6)
        self._oscillation.update(self._momentum, growth, drift)

        def toward(factor: float) -> float:
            """A new rate shows only `age` merges later, so each merge goes a part of the way."""
            return rate * math.pow(min(factor, 4.0), 0.5 / age)

        by_drift = self._oscillation.part / (drift * rate ** (1 / _DRIFT_ROOT))
        warmed = self._own_steps * solvers / _WARM_UP_STEPS
        part = _FIRST_DRIFT_PART + (1 - _FIRST_DRIFT_PART) * warmed
        by_warm_up = max(part * by_drift, self._own_steps / _WARM_UP_OWN_STEPS / rate)
        stable = toward(min(by_drift, by_warm_up, _GAIN_LIMIT / gain))
        room = self._own_speed / max(self._speed, 1e-9) / (rate * solvers) ** (1 / _DRIFT_ROOT)
        # Near the most that is measured, the others may move much further than they seem to.
        room *= max(0.0, 1 - (self._own_speed / _MOST_MOVEMENT) ** 2)
        one_step = min(max(toward(room), 1 / solvers), toward(_ONE_STEP_GAIN_LIMIT / gain))
        self.rate = min(max(stable, one_step, _LEAST_SHARE / solvers), 1.0)
        strain = max(drift / _FULL_OVERLAP_DRIFT, gain / _FULL_OVERLAP_GAIN) / rate
        self.overlap = min(max(strain, self._own_speed / steps / _FULL_OVERLAP_STEP), 1.0) ** 4
        bearable = age * rate / max(drift, gain / _GAIN_LIMIT)
        self.bearable_age = min(bearable, self.bearable_age / _DECAY)

    def _measure(self, sample: MergeSample, age: float) -> float:
        """Return by how much the changes will have grown in two merges, as in a warm-up."""
        last, change, shared = self._last, sample.change.copy(), sample.base + sample.others
        if last and len(last.change) != len(change):  # More weights are merged now.
            last = None
        self._last = now = _Merge(
            sample.base + sample.delta,
            shared + sample.delta,
            change,
            change - last.change if last else None,
            float(change @ change),
        )
        # A solver that has waited took some of the movement between its merges.
        moved = shared - last.merged if last else sample.others
        self._speed += (_relative_size(moved, sample.base) - self._speed) / age
        self._own_speed = _relative_size(change, sample.base)
        if not last or not 0 < last.squared_change * now.squared_change < math.inf:
            return 1.0
        self._measure_curvature(last, now, sample.base - last.unmoved)
        return min(max(now.squared_change / last.squared_change, 1.0), 4.0)

    def _measure_curvature(self, last: _Merge, now: _Merge, moved: Weights) -> None:
        """Add up by how much the change has fallen along the way that the others `moved` its base.

        Momentum carries a part of each change into the next, so that part is taken out. This
        solver's own movement is left out too, since it holds the noise of its last gradient.
        """
        if last.difference is None or now.difference is None:
            return
        sizes = math.sqrt(last.squared_change * now.squared_change)
        self._momentum = momentum = max(0.0, float(now.change @ last.change) / sizes)
        response = momentum * float(last.difference @ moved) - float(now.difference @ moved)
        movement = float(moved @ moved)
        if math.isfinite(response + movement):
            self._response = _DECAY * self._response + response
            self._movement = _DECAY * self._movement + movement


def _relative_size(movement: Weights, weights: Weights) -> float:
    """The root mean square of the movement over the weights, among the groups that have moved."""
    starts = np.arange(0, len(weights), _GROUP)
    moved, sizes = (np.add.reduceat(each * each, starts) for each in (movement, weights))
    ratios = np.fmin(moved / sizes, _MOST_MOVEMENT**2)[moved > 0]
    return math.sqrt(ratios.mean()) if len(ratios) else 0.0
