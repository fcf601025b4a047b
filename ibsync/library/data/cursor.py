"""The cursor behind a sampler, which counts its passes and the samples trained on."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ibsync.errors import InputError
from ibsync.library.coordination.leases import LedgerKey
from ibsync.library.coordination.ledger import Ledger
from ibsync.library.data.consumer import Consumer, find_consumer, is_peeking
from ibsync.library.data.shares import Share
from ibsync.sync.job.spans import Spans

EPOCH_LIMIT = 1 << 40
_MOST_STEPLESS = 4  # Passes in a row. Any more count as epochs, so that a loop with no steps ends.


class SamplerHost(Protocol):
    """What a sampler needs of its rank."""

    world_size: int  # Of the job at its start.
    own_steps: int
    is_late: bool  # Whether this rank has joined a running job.

    @property
    def spares_peeks(self) -> bool:
        """Whether a look at a batch is to lease nothing, since a lease would have calls wait."""

    @property
    def training_ranks(self) -> int: ...

    @property
    def caps_passes(self) -> bool:
        """Whether a scheduler counts on a pass being no longer than the sampler's length."""

    @property
    def last_share(self) -> slice | None:
        """Once the rank has closed, the part of each epoch that it takes with no lease."""

    def own_part(self, numbers: range) -> Iterable[int]:
        """This process's part of the rank's `last_share`."""

    def is_stopped(self, cursor: "Cursor") -> bool: ...

    def before_pass(self, cursor: "Cursor") -> None: ...

    def skip_past_epochs(self) -> None:
        """The loop counts its epochs from the samplers, and not from 0."""

    def check_usable(self) -> None: ...


@dataclass
class _Pass:
    """One iteration over a sampler."""

    epoch: int
    consumer: Consumer
    is_peek: bool  # Made by `next(iter(...))`.
    given: int = 0  # Indices, to the consumer.
    taken: int = 0  # From the share.
    trained: int = 0
    has_step: bool = False
    is_exhausted: bool = False
    is_closed: bool = False

    @property
    def used(self) -> int:
        return self.consumer.used(self.given)

    @property
    def is_abandoned(self) -> bool:
        return self.consumer.is_gone or (self.is_closed and not self.is_exhausted)

    @property
    def is_used_up(self) -> bool:
        dropped = self.given % self.consumer.batch if self.consumer.drops_last else 0
        return self.is_exhausted and self.used >= self.given - dropped

    @property
    def is_validation(self) -> bool:
        """Whether it was over before its first step, and so was not for training."""
        is_over = self.is_used_up and not self.consumer.is_in_loop
        is_broken_off = self.is_abandoned and self.used > self.consumer.batch
        return (is_over or is_broken_off) and not (self.has_step or self.is_peek)


class Cursor:
    """A sampler's place, as its rank sees it.

    With `are_shards`, a sample is done when the loop asks for the next, and not at the next step.
    """

    def __init__(
        self,
        key: tuple[int, int],
        seed: int | None,
        host: SamplerHost,
        make_share: Callable[[LedgerKey], Share],
        *,
        are_shards: bool,
    ) -> None:
        self.samples, self.key, self.are_shards = key[0], key, are_shards
        self.share = make_share((*key, 0))
        self.consumer = Consumer()  # Of the last pass.
        self.first_epoch = 0  # Those below were over when this rank took the job's place.
        self._is_trained_on = False
        self.steps = 0  # That this rank has taken on it.
        self.samples_per_step = 0  # The most that one of those has had.
        # How many of a stream's epochs the loop has left or stepped in, and how many it has begun.
        self.stream_epochs: tuple[int, int] | None = None
        self._seed, self._host, self._make_share = seed, host, make_share
        self._lock = threading.RLock()
        self._pass: _Pass | None = None
        self._epoch = 0  # Of that pass, or else the next.
        self._passed = 0  # This rank's loop has been through the epochs below.
        self._counted = 0, 0  # An epoch, and how many samples this rank has trained on in it.
        self._own_total = self._earlier_total = self._restarts = 0
        self._stopped_in: int | None = None
        self._orders: dict[int, Any] = {}

    @property
    def length(self) -> int:
        return -(-self.samples // self._host.world_size)

    @property
    def epoch(self) -> int:
        current = self._pass
        return current.epoch + self._is_complete(current) if current else self._epoch

    @property
    def loop_epoch(self) -> int:
        """The `epoch` as the user's loop counts it, which leaves out passes with no step."""
        return (epoch := self.epoch) - self._count_stepless(epoch)

    @property
    def is_trained_on(self) -> bool:
        """Whether any rank is known to have taken a step on it."""
        if not self._is_trained_on and self.share.known().opened:
            self._is_trained_on = True
        return self._is_trained_on

    @property
    def last_epoch(self) -> int:
        """That of the last pass to have begun."""
        current = self._pass
        return current.epoch if current else self._passed - 1

    def position(self, *, counts_present: bool) -> int:
        """A number that rises with each pass that has ended, or with `counts_present` begun."""
        if self.stream_epochs:
            return self.stream_epochs[counts_present]
        current, passed = self._pass, self._passed
        if current and current.is_peek and not current.has_step:
            current = None
        # A joiner makes none of the calls that follow the pass before its first.
        is_first = self._host.is_late and current and current.epoch == self.first_epoch
        if current and (counts_present or is_first or self._is_complete(current)):
            passed = current.epoch + 1
        return (self.key[1] + self._restarts) * EPOCH_LIMIT + passed if passed else 0

    @property
    def in_pass(self) -> bool:
        """Whether the caller is inside a loop over the sampler."""
        current = self._pass
        running = current is not None and not (current.is_abandoned or current.is_used_up)
        return running or self.consumer.is_in_loop

    @property
    def is_in_mid_epoch(self) -> bool:
        """Whether the epoch that is under way or comes next has been trained in."""
        return self._count_in(self.epoch) > 0

    @property
    def is_fetching(self) -> bool:
        return (current := self._pass) is not None and not current.is_abandoned

    @property
    def own_total(self) -> int:
        """How many samples this rank's loop has had, but for those that are owed again."""
        return self._own_total + self.untrained

    @property
    def untrained(self) -> int:
        """How many samples the loop has had since its last step in this pass."""
        return current.used - current.trained if (current := self._pass) else 0

    @property
    def used_in_pass(self) -> int:
        """How many samples the loop has had of a pass that has more to give, and otherwise 0."""
        current = self._pass
        return current.used if current and not current.is_used_up else 0

    @property
    def job_total(self) -> int:
        """How many samples all ranks are known to have trained on."""
        ledger = self.share.known()
        return self._earlier_total + (ledger.trained if self._tells_stepless else len(ledger.done))

    @property
    def total_so_far(self) -> int:
        """The `job_total` at this rank's place. Between epochs, others may be behind or ahead."""
        total, (epoch, count) = self.job_total, self._counted
        if count and epoch >= (self.epoch if self._pass else self._passed):  # It is unfinished.
            return total
        total = min(total, self._earlier_total + self._count_opened(0) * self.samples)
        return round(total / self.samples) * self.samples

    @property
    def has_passed_training(self) -> bool:
        """Whether any rank has trained in a pass that this one has left, with or without a step."""
        return self._count_opened(self.first_epoch) > 0

    def set_epoch(self, epoch: int) -> None:
        with self._lock:
            current = self._pass
            if (
                current
                and current.epoch == epoch
                and not (current.has_step or self._is_complete(current))
            ):
                self._drop_pass()  # The loop has only looked.
            elif epoch != self.epoch or self._is_used(epoch):
                self.end_pass()
                if self._is_used(epoch):
                    self._restart(Ledger(self.samples), self._restarts + 1, self.job_total)
                    self.first_epoch, self._counted, self._passed = 0, (epoch, 0), epoch
                self._epoch, self._passed = epoch, min(self._passed, epoch)

    def skip_past_epochs(self) -> None:
        with self._lock:
            if self._pass and self._pass.is_peek and self._epoch < self.first_epoch:
                self._drop_pass()
            if self._pass is None:
                self._epoch = max(self._epoch, self.first_epoch)

    def iterate(self) -> Iterator[int]:
        if last_share := self._host.last_share:
            first, epoch = self.epoch * self.samples, self.epoch
            self._pass, self._epoch = None, epoch + 1
            share = range(first, first + self.samples)[last_share]
            yield from map(self._index_of, self._host.own_part(share))
            return
        self._host.check_usable()
        current = self._begin(Consumer() if self.are_shards else find_consumer())
        is_spared = current.is_peek and self._host.spares_peeks
        try:
            while not is_spared and (numbers := self._take(current)):
                for number in numbers:
                    current.given += 1
                    current.consumer.note_taken(current.given)
                    yield self._index_of(number)
                    if self._pass is not current and not self._resume(current):
                        return
                if self.are_shards:
                    self._commit(current, current.given)
            current.is_exhausted = not is_spared
            if current.is_peek and not current.given:  # It must have a batch, which is a repeat.
                first = current.epoch * self.samples
                numbers = [first + each % self.samples for each in range(current.consumer.batch)]
                yield from map(self._index_of, numbers)
        finally:
            current.is_closed = True

    def after_step(self) -> None:
        if (current := self._pass) is None:
            return
        with self._lock:
            current.has_step |= current.is_peek and not current.given
            if current.used > current.trained and not current.is_validation:
                self.steps += 1
                self.samples_per_step = max(self.samples_per_step, current.used - current.trained)
                if self.stream_epochs:
                    self.stream_epochs = self.stream_epochs[1], self.stream_epochs[1]
                if not current.has_step:
                    current.has_step = self._is_trained_on = True
                    self.share.open()
            if not self.are_shards:
                self._commit(current, current.used)
            if current.is_used_up:
                self.end_pass()

    def end_pass(self) -> None:
        with self._lock:
            if (current := self._pass) and self._is_complete(current):
                self._commit(current, current.used)
                # All of the epoch may have been with a rank that is about to die.
                is_empty = not current.given and current.epoch >= self.first_epoch
                if is_empty and self.is_trained_on and self._stopped_in is None:
                    self.share.open()
                self._epoch = self._passed = current.epoch + 1
            self._drop_pass()

    def save(self, steps: float = math.inf) -> dict[str, Any]:
        with self._lock:
            current = self._pass
            if current and self._is_complete(current) and not self.in_pass:
                self.end_pass()
            elif current and not (
                current.consumer.is_loader or current.is_closed or self.are_shards
            ):
                self._commit(current, current.used)
            epoch = max(self._epoch, self.first_epoch)
            epoch = epoch if self._stopped_in is None else self._stopped_in
            ledger = self.share.known(steps)
            return {
                "samples": self.samples,
                "epoch": epoch,
                "counted": self._count_in(epoch),
                "opened": [[each.start, each.stop] for each in ledger.opened],
                "done": [[each.start, each.stop] for each in ledger.done],
                "restarts": self._restarts,
                "earlier": self._earlier_total,
            }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """Take the job's place. The epochs that it has left behind are empty from now on."""
        with self._lock:
            ledger = Ledger(self.samples, _decode(saved["opened"]), _decode(saved["done"]))
            self._restart(ledger, saved["restarts"], saved["earlier"])
            self.first_epoch, self._stopped_in = saved["epoch"], None
            self._is_trained_on |= bool(ledger.opened)
            if not self._own_total:  # Or else its own scheduler has its own count.
                self._counted = saved["epoch"], saved["counted"]

    def roll_back(self, saved: Mapping[str, Any]) -> None:
        """Go to a saved place, also from one that is further on."""
        with self._lock:
            self._drop_pass()
            self.restore({**saved, "restarts": self._restarts + bool(self._own_total)})
            self._epoch = self._passed = saved["epoch"]
            self._counted = saved["epoch"], saved["counted"]

    def _restart(self, ledger: Ledger, restarts: int, earlier_total: int) -> None:
        if restarts != self._restarts:
            self._drop_pass()
            self.share.close()
            self.share = self._make_share((*self.key, restarts))
        self.share.restart(ledger)
        self._restarts, self._earlier_total = restarts, earlier_total

    def _count_in(self, epoch: int) -> int:
        return self._counted[1] if self._counted[0] == epoch else 0

    def _is_used(self, epoch: int) -> bool:
        """Whether a pass has had that epoch's samples, so that the loop means to repeat them.

        One that is catching up means the job's earlier epochs, unless they had no step.
        """
        if self._own_total or not self.first_epoch:
            return epoch < self._passed
        reached = self.first_epoch - self._count_stepless(self.first_epoch)
        return reached <= epoch < max(self._passed, self.first_epoch)

    @property
    def _tells_stepless(self) -> bool:
        """Whether a pass with no step was no training. Some loops step only after their passes."""
        is_fresh = self.consumer.is_loader and not (self._host.own_steps or self.first_epoch)
        return self.is_trained_on or is_fresh

    def _count_stepless(self, below: int) -> int:
        """The epochs that were only passes over the training data, as for its mean or accuracy."""
        if not self._tells_stepless:
            return 0
        ledger = self.share.known()
        if (current := self._pass) and current.given:  # Its samples count as done only at its end.
            ledger.done.add([range(first := current.epoch * self.samples, first + 1)])
        return sum(len(each[:_MOST_STEPLESS]) for each in ledger.stepless(below))

    def _count_opened(self, first: int) -> int:
        """How many epochs have been trained on, from the `first` up to this rank's."""
        opened = self.share.known().opened
        return sum(len(range(max(first, r.start), min(self.epoch, r.stop))) for r in opened)

    def _is_complete(self, current: _Pass) -> bool:
        if current.is_peek and not current.has_step:
            return False
        # A loop that counts to the sampler's length never asks for one more.
        count = self._count_in(current.epoch) + current.used - current.trained
        is_counted_out = current.is_abandoned and count == self.length and not self.are_shards
        return current.is_used_up or is_counted_out

    def _begin(self, consumer: Consumer) -> _Pass:
        self.end_pass()
        if not (is_peek := not self.are_shards and is_peeking()):
            self._host.before_pass(self)
        with self._lock:
            self._pass, self.consumer = _Pass(self._epoch, consumer, is_peek), consumer
            if self._epoch >= self.first_epoch:
                self.share.begin(self._epoch, self._room_under_cap(self._pass))
            return self._pass

    def _resume(self, current: _Pass) -> bool:
        """Go on with a pass during which the loop has begun another, to look at a batch."""
        with self._lock:
            other = self._pass
            if other is None or other.epoch != current.epoch:
                return False
            if other.trained:
                raise InputError(
                    "Two loops are taking from one sampler at once. Give one DataLoader a data "
                    "set of pairs, such as StackDataset, or give each its own sync.sampler()."
                )
            self._drop_pass()
            self._pass, self.consumer = current, current.consumer
            lacking, current.taken = current.taken - current.trained, current.trained
            self.share.begin(current.epoch, self._room_under_cap(current))
        current.taken += len(self.share.take(lacking, None, stopped=False)) if lacking else 0
        return True

    def _room_under_cap(self, current: _Pass) -> int | None:
        if self.are_shards or not self._host.caps_passes:
            return None
        return max(0, self.length - self._count_in(current.epoch) - current.taken + current.trained)

    def _take(self, current: _Pass) -> list[int]:
        self._host.check_usable()
        if current.epoch < self.first_epoch:
            return []
        stopped, room = self._host.is_stopped(self), self._room_under_cap(current)
        if stopped and self._stopped_in is None:
            self._stopped_in = current.epoch
        # `list(sampler)` and a validation are quick, and are not to take the others' parts.
        is_loader = self.is_trained_on and current.consumer.is_loader
        is_overdue = current.used > 2 * self.samples_per_step > 0
        if not current.has_step and (is_overdue or not is_loader):
            share = max(0, -(-self.samples // self._host.training_ranks) - current.taken)
            room = share if room is None else min(room, share)
        numbers = self.share.take(current.consumer.batch, room, stopped=stopped)
        current.taken += len(numbers)
        return numbers

    def _commit(self, current: _Pass, used: int) -> None:
        with self._lock:
            if (count := used - current.trained) > 0:
                current.trained = used
                self._own_total += count
                self._counted = current.epoch, self._count_in(current.epoch) + count
                self.share.commit(count, current.consumer.batch)

    def _drop_pass(self) -> None:
        if self._pass:
            self._pass = None
            self.share.rewind()

    def _index_of(self, number: int) -> int:
        epoch, place = divmod(number, self.samples)
        if self._seed is None:
            return place
        if epoch not in self._orders:
            self._orders.clear()  # Samples come in rising order, with few exceptions.
            order = np.random.default_rng([self._seed, epoch]).permutation(self.samples)
            self._orders[epoch] = order
        return int(self._orders[epoch].item(place))


def _decode(pairs: Sequence[Sequence[int]]) -> Spans:
    return Spans(range(*each) for each in pairs)
