"""Where a rank's samples come from: the interface, and its implementation by leases."""

import itertools
import math
import time
from collections.abc import Callable
from typing import Protocol

from ibsync.library.coordination.agent import LoopAgent
from ibsync.library.coordination.leases import LeaseHolder, LedgerKey
from ibsync.library.coordination.ledger import Ledger


class Share(Protocol):
    """A rank's part of one sampler's samples, by their numbers in its `Ledger`."""

    def known(self, steps: float = math.inf) -> Ledger:
        """A copy of the ledger, as this rank's weights have it after its first `steps`."""

    def restart(self, ledger: Ledger) -> None:
        """Go on from another record."""

    def begin(self, epoch: int, room: int | None) -> None:
        """Start a pass, which may have at most `room` samples."""

    def open(self) -> None:
        """A step has been taken in this pass."""

    def take(self, batch: int, room: int | None, *, stopped: bool) -> list[int]:
        """Return a batch, or the rest of one, or nothing at the end of the pass."""

    def commit(self, count: int, batch: int) -> None:
        """The oldest so many of the taken samples have been trained on."""

    def rewind(self) -> None:
        """End the pass. What has been taken and not trained on is owed again."""

    def close(self) -> None:
        """Another share takes its place."""


class LeasedShare:
    """Samples that the leader leases as they are needed, so that a fast rank gets more.

    `steps` returns how many of this rank's steps must settle for its work so far to be safe.
    """

    def __init__(
        self, agent: LoopAgent, key: LedgerKey, order: str, steps: Callable[[], int]
    ) -> None:
        self._agent, self._steps = agent, steps
        self._holder = LeaseHolder(key, order)
        agent.add_holder(self._holder)

    def known(self, steps: float = math.inf) -> Ledger:
        with self._agent.lock:
            return self._holder.known(steps)

    def restart(self, ledger: Ledger) -> None:
        with self._agent.lock:
            self._holder.restart(ledger)

    def begin(self, epoch: int, room: int | None) -> None:
        with self._agent.lock:
            self._holder.begin(epoch)

    def open(self) -> None:
        with self._agent.lock:
            self._holder.open()

    def take(self, batch: int, room: int | None, *, stopped: bool) -> list[int]:
        def attempt() -> list[range] | None:
            taken = self._holder.take(batch, room, time.monotonic())
            if self._holder.is_asking:
                self._agent.wake()
            return taken

        spans = [] if stopped else self._agent.until(attempt, "the leader's next samples")
        return list(itertools.chain.from_iterable(spans))

    def commit(self, count: int, batch: int) -> None:
        with self._agent.lock:
            self._holder.commit(count, self._steps())

    def rewind(self) -> None:
        with self._agent.lock:
            self._holder.rewind()

    def close(self) -> None:
        self._agent.remove_holder(self._holder)
