"""Shares samples out in sync mode, where all ranks need equally many. It does no I/O.

Every rank works the same plan out from the same ledger. The ranks take turns at the samples, as
with `DistributedSampler`. When the group changes, each keeps what its loader has fetched, and the
rest is dealt out anew.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ibsync.library.coordination.ledger import Ledger, lowest
from ibsync.sync.job.spans import Spans

_FILLER = -1  # Stands for a sample of a pass that the job has left behind.


class _Plan:
    """Each rank's samples in one pass: first its `head`, and then its turns at the `rest`."""

    def __init__(
        self, epoch: int, owed: Spans, fetched: Mapping[int, Sequence[int]], most: int | None
    ) -> None:
        self.epoch, self.ranks = epoch, sorted(fetched)
        self.trained = 0  # Of each rank's samples.
        padding = list(iter(owed))  # `list` would take the number of samples for its size.
        owed.remove(_as_spans(itertools.chain(*fetched.values())))
        self._head_size = max(map(len, fetched.values()))
        self._heads = {}
        for rank in self.ranks:
            lacking = self._head_size - len(fetched[rank])
            owed.remove(added := lowest(owed, lacking))
            filling = itertools.chain(*added, itertools.cycle(itertools.chain(*padding)))
            self._heads[rank] = [*fetched[rank], *itertools.islice(filling, lacking)]
        self._rest = list(iter(owed))
        self._ends = np.cumsum([len(each) for each in self._rest], dtype=np.int64)
        self._stops = np.array([each.stop for each in self._rest], np.int64)
        self.length = self._head_size - (-len(owed) // len(self.ranks))
        if most is not None:
            self.length = max(self._head_size, min(self.length, most))

    def samples(self, rank: int, start: int, stop: int) -> list[int]:
        """The shares are padded to one length with the first samples."""
        stop, head = min(stop, self.length), self._head_size
        taken = self._heads[rank][start:stop]
        if stop > max(start, head):
            turns = np.arange(max(start, head) - head, stop - head)
            places = (turns * len(self.ranks) + self.ranks.index(rank)) % self._ends[-1]
            spans = self._ends.searchsorted(places, "right")
            taken += (self._stops[spans] - self._ends[spans] + places).tolist()
        return taken

    def done(self) -> list[range]:
        trained = min(self.trained, self.length)
        heads = itertools.chain(*(each[:trained] for each in self._heads.values()))
        turns = (trained - self._head_size) * len(self.ranks)
        return [*_as_spans(heads), *lowest(self._rest, turns)]


class PlannedShare:
    """A rank's `Share` in sync mode. `group` returns this rank's number and those of all."""

    def __init__(self, samples: int, group: Callable[[], tuple[int, Sequence[int]]]) -> None:
        self._ledger, self._group = Ledger(samples), group
        self._plan: _Plan | None = None
        self._is_agreed = False  # The plan comes from the ranks' reports, and must be kept.
        self._epoch: int | None = None  # Of the pass under way.
        self._fetched: list[int] = []  # Taken, and not trained on.
        self._room: int | None = None
        self._has_ended, self._batch = False, 1

    def known(self, steps: float = math.inf) -> Ledger:
        ledger = self._ledger.copy()
        ledger.done.add(self._plan.done() if self._plan else ())
        return ledger

    def restart(self, ledger: Ledger) -> None:
        self._ledger, self._plan, self._is_agreed = ledger, None, False

    def begin(self, epoch: int, room: int | None) -> None:
        self._epoch, self._room, self._has_ended = epoch, room, False
        if self._is_agreed and self._plan and epoch <= self._plan.epoch:
            return
        self.restart(self.known())
        nothing: dict[int, list[int]] = {rank: [] for rank in self._group()[1]}
        self._plan = _Plan(epoch, self._ledger.owed(epoch), nothing, room)

    def open(self) -> None:
        if self._plan:
            self._ledger.opened.add([range(self._plan.epoch, self._plan.epoch + 1)])

    def take(self, batch: int, room: int | None, *, stopped: bool) -> list[int]:
        plan, taken, self._batch = self._plan, [], batch
        if plan and plan.epoch == self._epoch and (self._is_agreed or not stopped):
            start = plan.trained + len(self._fetched)
            taken = plan.samples(self._group()[0], start, start + batch)
        self._fetched += taken
        self._has_ended = len(taken) < batch
        return taken

    def commit(self, count: int, batch: int) -> None:
        del self._fetched[:count]
        if plan := self._plan:
            plan.trained += count + (-count % batch if plan.epoch != self._epoch else 0)
        if self._room is not None:
            self._room -= count

    def rewind(self) -> None:
        self._is_agreed &= self._plan is not None and self._plan.epoch != self._epoch
        self._epoch, self._fetched = None, []

    def close(self) -> None:
        pass

    def report(self) -> list[Any] | None:
        """This rank's part of `replan`, if it is in a pass."""
        if self._epoch is None or not self._fetched:
            return None
        trained = self._plan.trained if self._plan and self._plan.epoch == self._epoch else None
        return [self._epoch, self._fetched, self._has_ended, self._room, self._batch, trained]

    def replan(self, reports: Mapping[int, Sequence[Any] | None], *, stopped: bool) -> None:
        """Deal the rest of the pass out among these ranks."""
        in_pass = [each for each in reports.values() if each]
        if plan := self._plan:  # A joiner may have taken more batches for a step, or fewer.
            counts = (each[5] for each in in_pass if each[0] == plan.epoch and each[5] is not None)
            plan.trained = min(counts, default=plan.trained)
        self.restart(self.known())
        if not in_pass:
            return
        epoch = max(each[0] for each in in_pass)
        fetched: dict[int, list[int]] = {rank: [] for rank in reports}
        limits = [0] if stopped else []
        for rank, report in reports.items():
            if report and report[0] == epoch:
                _, fetched[rank], has_ended, room, *_ = report
                limits += [0] if has_ended else [] if room is None else [room]
            elif report:
                fetched[rank] = [_FILLER] * (len(report[1]) + -len(report[1]) % report[4])
        self._plan = _Plan(epoch, self._ledger.owed(epoch), fetched, min(limits, default=None))
        self._is_agreed = True


def _as_spans(numbers: Iterable[int]) -> list[range]:
    return [range(each, each + 1) for each in sorted(numbers) if each != _FILLER]
