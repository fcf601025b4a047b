"""Which samples of which epochs have been trained on."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ibsync.sync.job.spans import Spans


@dataclass
class Ledger:
    """One sampler's record. The sample at place i of epoch e has the number e * samples + i.

    Both sets only grow, so what two ranks know adds up. An epoch is `opened` by a step on it. Its
    samples are owed from then on, and come first in a later pass if its own pass leaves them.
    """

    samples: int
    opened: Spans = field(default_factory=Spans)
    done: Spans = field(default_factory=Spans)

    def owed(self, epoch: int, opened_below: int | None = None) -> Spans:
        """What is left of this epoch, and of the opened ones below it or below `opened_below`."""
        limit = epoch if opened_below is None else min(epoch, opened_below)
        earlier = (range(each.start, min(each.stop, limit)) for each in self.opened)
        return self._left_of([*earlier, range(epoch, epoch + 1)])

    @property
    def trained(self) -> int:
        """How many samples of the opened epochs are done."""
        return len(self.opened) * self.samples - self.shortfall()

    def stepless(self, below: int) -> Spans:
        """The epochs below that one which have samples done, and have had no step."""
        size = self.samples
        epochs = Spans(range(r.start // size, min(below, -(-r.stop // size))) for r in self.done)
        epochs.remove(self.opened)
        return epochs

    def shortfall(self) -> int:
        return len(self._left_of(self.opened))

    def copy(self) -> "Ledger":
        return Ledger(self.samples, Spans(self.opened), Spans(self.done))

    def _left_of(self, epochs: Iterable[range]) -> Spans:
        left = Spans(range(each.start * self.samples, each.stop * self.samples) for each in epochs)
        left.remove(self.done)
        return left


def lowest(spans: Iterable[range], count: int) -> list[range]:
    """The first `count` numbers of these ranges."""
    taken = []
    for each in spans:
        if count <= 0:
            break
        taken.append(each[:count])
        count -= len(each)
    return taken
