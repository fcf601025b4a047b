"""Lowers the drift's limit for a model that has begun to oscillate within it.

The gain is a mean over the directions in which the weights move, so much movement in flat ones
hides a stiff one. With momentum, that one then swings ever wider. A solver sees this as a change
that both turns and grows, which a noisy batch seldom makes it do by much.
"""

_TURN_FACTOR = 2  # Over the usual turn, which is 1 less the cosine between two changes.
_LEAST_TURN = 0.03
_TURN_MERGES = 8  # Over which the usual one is averaged.
_FIRST_MERGES = 2  # Whose turns come of an empty momentum. As many more give the usual one.
_USUAL_GROWTH = 1.15  # Of the squared change, in one merge.
_LEAST_DRIFT = 0.25  # As a part of the whole limit. Under it, the others' movement is not to blame.
_LEAST_PART = 0.1
_RECOVERY = 1.02  # In one merge.


class OscillationDetector:
    """Keeps the `part` of the drift's limit that the model is thought to bear."""

    def __init__(self) -> None:
        self.part = 1.0
        self._merges = 0
        self._usual_turn = 0.0

    def update(self, cosine: float, growth: float, drift: float) -> None:
        """Take note of a change that has this `cosine` with the last, and `growth` in its square.

        `drift` is a part of the whole limit.
        """
        self._merges += 1
        turn, counted = 1 - cosine, self._merges - _FIRST_MERGES
        is_turning = turn > _TURN_FACTOR * max(self._usual_turn, _LEAST_TURN)
        is_swing = is_turning and growth > _USUAL_GROWTH and drift > _LEAST_DRIFT
        if is_swing and counted > _FIRST_MERGES:
            self.part = max(_LEAST_PART, self.part * (_USUAL_GROWTH / growth) ** 2)
        if counted > 0:
            self._usual_turn += (turn - self._usual_turn) / min(counted, _TURN_MERGES)
        self.part = min(1.0, self.part * _RECOVERY)
