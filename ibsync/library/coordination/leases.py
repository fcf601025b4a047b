"""Leases samples to ranks. It does no I/O: it takes messages and the time, and makes messages.

The rules:

- A sample is leased to one rank, until that rank gives it back or reports it as done.
- It is done once the step on it has reached the weights' owners, and so would outlive its rank.
- In a new view each rank says what it holds and what it knows to be done. All else is free, so a
  dead rank's samples are dealt out again.
- What a rank asks for ahead of need is above all that it has had. So a loop that ends at some
  number, as one over a stream does, is left with no sample below it.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

from ibsync.errors import InputError
from ibsync.library.coordination.ledger import Ledger, lowest
from ibsync.library.library_pb2 import LeaseReport, LeaseRequest, LeaseUpdate, LedgerId, Span
from ibsync.sync.job.spans import Spans

_LEASE_S = 0.2  # A rank is leased this much work ahead.
_IDLE_S = 0.5  # It gives its lease back after a pause of this, and three times its usual one.

LedgerKey = tuple[int, int, int]


def key_of(ledger: LedgerId) -> LedgerKey:
    return ledger.samples, ledger.ordinal, ledger.restarts


class LeaseTable:
    """The leader's side of one sampler, for one view."""

    def __init__(self, first: LeaseReport) -> None:
        self._id, self._order = first.ledger, first.order
        self._ledger = Ledger(first.ledger.samples)
        self._held = Spans()
        self._epochs: dict[int, int] = {}
        self._highest: dict[int, int] = {}  # The end of all that each rank has held.
        self._requests: dict[int, tuple[LeaseRequest, str]] = {}
        self._informed: set[int] = set()  # The ranks that know all that is done.

    @property
    def done(self) -> Spans:
        return self._ledger.done

    def add(self, rank: int, report: LeaseReport) -> None:
        ledger = self._ledger
        before = len(ledger.done), len(ledger.opened)
        ledger.opened.add(report.opened)
        ledger.done.add(report.done)
        if before != (len(ledger.done), len(ledger.opened)):
            self._informed.clear()
        self._hold(rank, report.held)
        self._held.remove([*report.done, *report.returned])
        self._epochs[rank] = report.epoch
        if report.request.ticket:
            self._requests[rank] = report.request, report.order

    def updates(self, training: Collection[int], *, to_all: bool) -> dict[int, LeaseUpdate]:
        """Answer the requests. With `to_all`, also tell the other ranks what has been done."""
        requests, self._requests = self._requests, {}
        ranks = requests.keys() | (self._epochs.keys() - self._informed if to_all else ())
        self._informed |= ranks
        if not ranks:
            return {}
        opened, done = _encode(self._ledger.opened), _encode(self._ledger.done)
        updates = {rank: LeaseUpdate(ledger=self._id, opened=opened, done=done) for rank in ranks}
        for rank, (request, order) in requests.items():
            updates[rank].ticket = request.ticket
            if order == self._order:
                updates[rank].granted.extend(_encode(self._grant(rank, request, training)))
            else:
                updates[rank].error = (
                    f"This rank's sampler has {order}, but another rank's has {self._order}, so "
                    "they cannot share the samples out. Give all ranks the same arguments."
                )
        return updates

    def _grant(self, rank: int, request: LeaseRequest, training: Collection[int]) -> list[range]:
        others = (self._epochs.get(each, 0) for each in training if each != rank)
        slowest = min(others, default=None) if request.leaves_shares else None
        free = self._ledger.owed(self._epochs[rank], slowest)
        free.remove(self._held)
        # Leases shrink towards the end of an epoch, so that the ranks finish it together.
        fair = len(free) // (2 * max(1, len(training))) // request.batch * request.batch
        granted = lowest(free, max(request.least, min(request.most, fair)))
        if granted and not request.least and granted[0].start < self._highest.get(rank, 0):
            return []
        self._hold(rank, granted)
        return granted

    def _hold(self, rank: int, spans: Collection[Any]) -> None:
        self._held.add(spans)
        self._highest[rank] = max([self._highest.get(rank, 0), *(each.stop for each in spans)])


class LeaseHolder:
    """A rank's side of one sampler."""

    def __init__(self, key: LedgerKey, order: str) -> None:
        self.key, self.ledger = key, Ledger(key[0])
        self._order, self._epoch = order, 0
        self._lease = Spans()  # Not yet taken.
        self._taken: list[range] = []  # In order, and not yet trained on.
        self._trained: deque[tuple[int, list[range]]] = deque()  # With the steps that must settle.
        self._done, self._returned = Spans(), Spans()  # Since the last report.
        self._request: LeaseRequest | None = None
        self._tickets = self._sent_ticket = 0
        self._is_refused = self._is_short = False  # The last answer had less than was asked for.
        self._error = ""
        self._has_news = self._tell_all = True
        self._taken_at, self._pause_s = -math.inf, math.inf  # The usual pause between two takes.
        self._granted_at, self._most = -math.inf, 0

    @property
    def is_asking(self) -> bool:
        """Whether a request has yet to be sent."""
        return self._request is not None and self._request.ticket != self._sent_ticket

    def known(self, steps: float = math.inf) -> Ledger:
        """The ledger as this rank's weights have it, with its unsettled steps up to `steps`."""
        ledger = self.ledger.copy()
        ledger.done.add(each for at, spans in self._trained if at <= steps for each in spans)
        return ledger

    def begin(self, epoch: int) -> None:
        if epoch != self._epoch:
            self.give_back()
            self._epoch, self._has_news = epoch, True
        self._is_refused = self._is_short = False

    def open(self) -> None:
        """A step has been taken in this epoch."""
        self.ledger.opened.add([range(self._epoch, self._epoch + 1)])
        self._has_news = True

    def take(self, batch: int, room: int | None, now: float) -> list[range] | None:
        """Return a batch, or what is left of one. None means that the leader must be heard first.

        With `room`, this pass takes at most so many more.
        """
        if self._error:
            raise InputError(self._error)
        count = batch if room is None else min(batch, room)
        lacking = count - len(self._lease)
        if lacking > 0 and not self._is_refused:
            self._ask(lacking, batch, room)
            return None
        taken, self._is_refused = lowest(self._lease, count), False
        self._lease.remove(taken)
        self._taken += taken
        pause_s, self._taken_at = now - self._taken_at, now
        self._pause_s = pause_s if math.isinf(self._pause_s) else (3 * self._pause_s + pause_s) / 4
        is_quick = self._pause_s < _LEASE_S / 2
        if is_quick and not self._is_short and 2 * len(self._lease) <= self._most:
            self._ask(0, batch, None if room is None else room - count)
        return taken

    def commit(self, count: int, steps: int) -> None:
        """The first `count` taken samples are done, once so many steps have settled."""
        trained = lowest(self._taken, count)
        whole = len(trained) - 1
        if trained:
            self._trained.append((steps, trained))
            rest = self._taken[whole][len(trained[-1]) :]
            self._taken[: whole + 1] = [rest] if rest else []

    def rewind(self) -> None:
        """What has been taken and not trained on is to be taken again."""
        self._lease.add(self._taken)
        self._taken = []

    def give_back(self) -> None:
        self._returned.add(self._lease)
        self._lease, self._request, self._is_refused = Spans(), None, False

    def tick(self, settled_steps: float, now: float) -> None:
        while self._trained and self._trained[0][0] <= settled_steps:
            spans = self._trained.popleft()[1]
            self._done.add(spans)
            self.ledger.done.add(spans)
        usual_s = 0.0 if math.isinf(self._pause_s) else self._pause_s
        if (
            not self._request
            and now > max(self._taken_at, self._granted_at) + _IDLE_S + 3 * usual_s
        ):
            self.give_back()

    def on_view(self) -> None:
        self.give_back()  # So that a dead rank's samples come before higher ones.
        self._has_news = self._tell_all = True
        self._sent_ticket = 0

    def restart(self, ledger: Ledger) -> None:
        """Go on from another record: that of a job which this rank has entered, or a checkpoint."""
        ledger.opened.add(self.ledger.opened)  # This rank will not pass those epochs again.
        self.ledger = ledger
        self._trained.clear()
        self._done = Spans()
        self.on_view()

    def report(self) -> LeaseReport | None:
        """Return what the leader does not know yet, if anything."""
        if not (self._has_news or self._done or self._returned or self.is_asking):
            return None
        report = LeaseReport(
            ledger=LedgerId(samples=self.key[0], ordinal=self.key[1], restarts=self.key[2]),
            order=self._order,
            epoch=self._epoch,
            opened=_encode(self.ledger.opened),
            done=_encode(self.ledger.done if self._tell_all else self._done),
            request=self._request if self.is_asking else None,
        )
        if self._tell_all:
            trained = (each for _, spans in self._trained for each in spans)
            report.held.extend(_encode([*self._lease, *self._taken, *trained]))
        else:
            report.returned.extend(_encode(self._returned))
        self._done, self._returned = Spans(), Spans()
        self._has_news = self._tell_all = False
        self._sent_ticket = report.request.ticket or self._sent_ticket
        return report

    def on_update(self, update: LeaseUpdate, now: float) -> None:
        self.ledger.opened.add(update.opened)
        self.ledger.done.add(update.done)
        if not self._request or update.ticket != self._request.ticket:
            self._returned.add(update.granted)
            return
        self._lease.add(update.granted)
        count = sum(each.stop - each.start for each in update.granted)
        self._is_refused, self._is_short = count < self._request.least, not count
        self._request, self._error = None, update.error
        self._granted_at = now

    def _ask(self, least: int, batch: int, room: int | None) -> None:
        if self._request:
            return
        # A DataLoader takes its first batches at once, so a lease grows only by doubling.
        wanted = int(_LEASE_S / max(self._pause_s, 1e-7)) * batch
        self._most = most = max(batch, min(wanted, 2 * self._most))
        if room is not None:
            most = min(most, room - len(self._lease))
        if most > 0:
            self._tickets += 1
            self._request = LeaseRequest(
                ticket=self._tickets,
                least=least,
                most=most,
                batch=batch,
                leaves_shares=room is not None,
            )


def _encode(spans: Iterable[range]) -> list[Span]:
    return [Span(start=each.start, stop=each.stop) for each in spans]
