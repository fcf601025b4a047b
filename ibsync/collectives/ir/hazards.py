"""Which earlier actions a new one must follow, given what each reads and writes."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

_Action = TypeVar("_Action")


class Hazards(Generic[_Action]):
    """Tracks the reads and writes of each place, to find an action's dependencies."""

    def __init__(self) -> None:
        self._writer: dict[Hashable, _Action] = {}
        self._readers: defaultdict[Hashable, list[_Action]] = defaultdict(list)

    def add(
        self, action: _Action, reads: Iterable[Hashable], writes: Iterable[Hashable]
    ) -> dict[_Action, Hashable]:
        """Return each action to follow, with one place that the two share. None is no place."""
        read = [place for place in reads if place is not None]
        written = [place for place in writes if place is not None]
        earlier = {self._writer[place]: place for place in read + written if place in self._writer}
        for place in written:
            earlier.update(dict.fromkeys(self._readers.pop(place, ()), place))
            self._writer[place] = action
        for place in set(read).difference(written):
            self._readers[place].append(action)
        return earlier


def rounds(actions: Iterable[tuple[Iterable[Hashable], Iterable[Hashable]]]) -> list[int]:
    """The first round, from 0, in which each action can run. Sorting by it changes no result."""
    hazards: Hazards[int] = Hazards()
    found: list[int] = []
    for number, (reads, writes) in enumerate(actions):
        earlier = hazards.add(number, reads, writes)
        found.append(1 + max((found[each] for each in earlier), default=-1))
    return found
