"""Logs when a rail's datagrams move to other rails, and when they come back."""

import logging
from collections.abc import Mapping, Sequence

from ibsync.engine import _native

log = logging.getLogger("ibsync")

_MOST_NAMED = 8


class DetourLog:
    """Follows what the engines have decided. `names` has each rail's adapter or interface."""

    def __init__(self, detours: _native.Detours, names: Sequence[str]) -> None:
        self._detours, self._names = detours, names
        self._unreached: list[set[int]] = [set() for _ in names]  # Ranks, by rail.
        self._failed: set[int] = set()

    def note(self, ranks: Mapping[int, int]) -> None:
        """Log what has changed. `ranks` has the present members, by slot."""
        for rail, name in enumerate(self._names):
            if rail not in self._failed and (failure := self._detours.failure(rail)):
                self._failed.add(rail)
                log.warning("Rail %d (%s) has failed for good: %s", rail, name, failure)
            by_slot = self._detours.carriers(rail)
            carriers = {ranks[slot]: each for slot, each in by_slot.items() if slot in ranks}
            before, self._unreached[rail] = self._unreached[rail], set(carriers)
            if lost := carriers.keys() - before:
                log.warning(
                    "Rail %d (%s) does not reach %s, so its chunks go by %s",
                    *(rail, name, name_numbered("rank", sorted(lost))),
                    name_numbered("rail", sorted({carriers[rank] for rank in lost})),
                )
            if back := (before - carriers.keys()).intersection(ranks.values()):
                reached = name_numbered("rank", sorted(back))
                log.info("Rail %d (%s) reaches %s again", rail, name, reached)


def name_numbered(noun: str, numbers: Sequence[int]) -> str:
    """Return such words as "rank 1", "ranks 1, 2" or "12 ranks"."""
    if len(numbers) > _MOST_NAMED:
        return f"{len(numbers)} {noun}s"
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
