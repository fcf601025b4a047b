"""Lowers the drift's limit for a model that has begun to oscillate within it.

The gain is a mean over the directions in which the weights move, so much movement in flat ones
hides a stiff one. With momentum, that one then swings ever wider. A solver sees this as a change
that both turns and grows, which a noisy batch seldom makes it do by much.
"""

_TURN_FACTOR = 2.5  # Over the usual turn, which is 1 less the cosine between two changes.
_LEAST_TURN = 0.03
_TURN_MERGES = 8  # Over which the usual one is averaged.
_FIRST_MERGES = 2  # Whose turns come of an empty momentum. As many more give the usual turn.
# In one merge, the squared change may grow by this factor, and by so many times its usual rise.
_HARMLESS_GROWTH, _RISE_FACTOR = 1.15, 4
_RISE_MERGES, _MOST_RISE = 32, 0.3  # A swing is to add little to the usual one.
_LEAST_DRIFT = 0.25  # As a part of the whole limit. Under it, the others' movement is not to blame.
_LEAST_PART = 0.1
_RECOVERY = 1.02  # In one merge.


class OscillationDetector:
    """Keeps the `part` of the drift's limit that the model is thought to bear."""

    def __init__(self) -> None:
        self.part = 1.0
        self._merges = 0
        self._usual_turn = self._usual_rise = 0.0

    def update(self, cosine: float, growth: float, drift: float) -> None:
        """Take note of a change that has this `cosine` with the last, and `growth` in its square.

        `growth` is at least 1, and `drift` is a part of the whole limit.
        """
        self._merges += 1
        turn, counted = 1 - cosine, self._merges - _FIRST_MERGES
        is_turning = turn > _TURN_FACTOR * max(self._usual_turn, _LEAST_TURN)
        if counted > _FIRST_MERGES:
            excess = growth / (_HARMLESS_GROWTH + _RISE_FACTOR * self._usual_rise)
            if is_turning and excess > 1 and drift > _LEAST_DRIFT:
                self.part = max(_LEAST_PART, self.part / excess**2)
            self._usual_rise += (min(growth - 1, _MOST_RISE) - self._usual_rise) / _RISE_MERGES
        if counted > 0:
            self._usual_turn += (turn - self._usual_turn) / min(counted, _TURN_MERGES)
        self.part = min(1.0, self.part * _RECOVERY)
