"""Says when the adaptive rule holds the rate so low that many of the solvers add little."""

import logging

from ibsync.monitor.sample import Sample

log = logging.getLogger("ibsync")

_NOTABLE_RATE = 0.25
_LASTING_S = 60.0  # A run's start, at a low rate, is not worth a word.
_INTERVAL_S = 600.0


class RateAdvice:
    """Reports a rate that stays low, at most once in ten minutes."""

    def __init__(self) -> None:
        self._due_at: float | None = None

    def consider(self, last: Sample, now: Sample) -> None:
        totals = now.totals
        if totals.merge_rate >= _NOTABLE_RATE:
            self._due_at = None
        elif self._due_at is None:
            self._due_at = now.time_s + _LASTING_S
        elif now.time_s >= self._due_at:
            self._due_at = now.time_s + _INTERVAL_S
            staleness = now.staleness_since(last)
            log.info(
                "To keep training stable, the merge rate stays at %.0f%%, so the job advances as "
                "%.1f solvers would, with less noise. At this learning rate, more solvers would "
                "add little%s.",
                *(100 * totals.merge_rate, totals.effective_solvers),
                ", and a faster link would help" if staleness > 1 else "",
            )
