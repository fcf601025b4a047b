"""Says when the adaptive rule's brake holds the rate down by enough to cost accuracy."""

import logging

from ibsync.monitor.sample import Sample
from ibsync.sync.merge.policy import brake

log = logging.getLogger("ibsync")

_NOTABLE_SHARE = 0.6
_INTERVAL_S = 600.0


class StalenessAdvice:
    """Warns of the brake, at most once in ten minutes."""

    def __init__(self) -> None:
        self._given_at = float("-inf")

    def consider(self, solvers: int, last: Sample, now: Sample) -> None:
        staleness = now.staleness_since(last)
        share = brake(max(1, solvers), staleness)
        if share < _NOTABLE_SHARE and now.time_s > self._given_at + _INTERVAL_S:
            self._given_at = now.time_s
            log.warning(
                "Staleness is costing accuracy: with %d solvers, each %.1f steps ahead of its "
                "merges, the rate is held at %.0f%% to keep training stable. Train for longer, or "
                "use %sfewer solvers with larger batches, a faster link, or sync mode.",
                *(solvers, staleness, 100 * share),
                "a lower max staleness, " if staleness > 1 else "",
            )
