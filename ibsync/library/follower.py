"""Steps one scheduler by the job's progress, and not by this rank's count of its calls.

While the same number of samples passes between any two calls, the job's samples give the count,
which then ends exactly with the data. In any other loop, as one that prefetches, repeats batches or
changes their size, the job's steps give it.
"""

import contextlib
import statistics
import warnings
from collections import defaultdict, deque
from fractions import Fraction
from typing import Any, Protocol

from ibsync.library.data.cursor import Cursor
from ibsync.library.data.samplers import SamplerSet

_RECENT_STEPS = 15
_LEAST_STEPS = 3  # To believe in several calls for each, as a GradScaler skips its first steps.


class ScheduleHost(Protocol):
    """What a followed scheduler needs of its rank."""

    samplers: SamplerSet
    world_size: int
    own_steps: int

    @property
    def ddp_steps(self) -> float:
        """The job's steps, as DDP on the first ranks would count them."""

    @property
    def is_catching_up(self) -> bool: ...

    def mean(self, value: Any, weight: float, key: str) -> Any: ...

    def broadcast(self, value: Any, key: str) -> Any: ...


def find_origin(host: ScheduleHost) -> dict[str, Any]:
    """The job's progress, at which a later phase's schedule begins."""
    done: dict[int, int] = defaultdict(int)
    for each in host.samplers.cursors:
        done[each.samples] += each.total_so_far if each.is_trained_on else 0
    return {"steps": host.ddp_steps, "done": [[*each] for each in done.items()]}


class Follower:
    """Steps a scheduler to where DDP's would be after the job's progress since its `origin`.

    One that is stepped between passes is left alone, since every rank makes every pass. The origin
    also says if the samples have proved uneven, so that joiners and resumed jobs know it.
    """

    def __init__(self, scheduler: Any, host: ScheduleHost, origin: dict[str, Any] | None) -> None:
        self.scheduler = scheduler
        self.origin = self.own_origin = origin
        self._host, self._step = host, scheduler.step
        self._totals = {each.key: each.own_total for each in host.samplers.cursors}
        self._interval = 0  # The samples from one call to the next.
        self._is_confirmed = False  # By a second interval. A resumed loop's first may be cut.
        self._first_call: tuple[float, int] | None = None  # The job's steps, and the count before.
        self._steps, self._calls = host.own_steps, 0  # At the last call after a step, and since.
        self._calls_per_step: deque[Fraction] = deque(maxlen=_RECENT_STEPS)

    @property
    def first_step(self) -> float:
        """The job's step at which its phase began."""
        return float(self._origin["steps"])

    def step(self, *arguments: Any, **keywords: Any) -> None:
        if self.origin:  # The script may have loaded a count, since it gave the scheduler.
            self.origin.setdefault("count", counter_of(self.scheduler).last_epoch)
        has_stepped = self._note_call()
        target = None if arguments or keywords else self._find_target(has_stepped)
        if target is None:
            self._step(*arguments, **keywords)
        else:
            step_to(self.scheduler, target)

    def count_after_pass(self) -> int | None:
        cursor = self._host.samplers.training
        if not cursor or self._is_uneven(cursor) or cursor.is_in_mid_epoch:
            return None
        # Other ranks may have taken all of the phase's samples, so that no call told the interval.
        is_unused = not (self._calls or self._calls_per_step or self._host.own_steps > self._steps)
        guess = max(cursor.samples_per_step, cursor.consumer.batch) if is_unused else 0
        interval = self._interval or guess
        return self._count_by_samples(cursor, cursor.samples, interval) if interval else None

    @property
    def _origin(self) -> dict[str, Any]:
        return self.origin or {"steps": 0, "done": [], "count": 0}

    def _is_uneven(self, cursor: Cursor) -> bool:
        return cursor.are_shards or "is_uneven" in self._origin

    def _note_call(self) -> bool:
        """Return whether a step has come since the last."""
        self._calls += 1
        if steps := self._host.own_steps - self._steps:
            self._calls_per_step.append(Fraction(self._calls, steps))
            self._steps, self._calls = self._host.own_steps, 0
            if len(self._calls_per_step) <= 2:
                self._note_start()
        return steps > 0

    def _note_start(self) -> None:
        """A schedule begins at its first call, which may come late, as after a warm-up by hand."""
        if self._first_call is None:
            self._first_call = self._host.ddp_steps, counter_of(self.scheduler).last_epoch
            return
        if (cursor := self._host.samplers.training) and not cursor.used_in_pass:
            return  # It counts epochs.
        (steps, count), (first, second) = self._first_call, self._calls_per_step
        # A resume after the first epoch gives one step to a scheduler that has had none.
        if first < min(second, Fraction(1)) and count <= self._origin["count"] + 1:
            began = max(self.first_step, steps - float(1 / min(second, Fraction(1))))
            self.origin = self._origin | {"steps": began, "is_uneven": True}
            self._calls_per_step[0] = second

    def _find_target(self, has_stepped: bool) -> int | None:
        if (cursor := self._host.samplers.training) is None:
            return self._count_by_steps()
        self._note_samples(cursor, has_stepped)
        if self._is_uneven(cursor):
            is_in_passes = self._interval or (cursor.are_shards and cursor.in_pass)
            return self._count_by_steps() if is_in_passes else None
        if not self._is_confirmed:
            return None
        interval = self._interval
        calls = min(self._calls, cursor.untrained // interval)  # Those of an accumulation.
        return self._count_by_samples(cursor, 1, interval) + calls

    def _note_samples(self, cursor: Cursor, has_stepped: bool) -> None:
        samples = cursor.own_total - self._totals.get(cursor.key, 0)
        self._totals[cursor.key] = cursor.own_total
        # Only a whole interval tells its length, and one at either end of a pass may not be.
        is_whole = cursor.in_pass and samples <= cursor.used_in_pass
        if not self._interval:
            self._interval = samples if is_whole else 0
            return
        # A slow rank's passes may each be too short for a second call.
        self._is_confirmed |= cursor.used_in_pass == self._interval > cursor.consumer.batch
        if samples == self._interval:
            self._is_confirmed = True
            # A count of batches that runs on through the epochs leaves none out at their ends.
            is_uneven = 0 < cursor.used_in_pass < samples and _padded_length(cursor) % samples > 0
        else:
            is_uneven = is_whole or (has_stepped and not samples)
        if is_uneven:
            self.origin = self._origin | {"is_uneven": True}

    def _count_by_steps(self) -> int | None:
        recent, origin = self._calls_per_step, self._origin
        if len(recent) < (_LEAST_STEPS if max(recent, default=1) > 1 else 2):
            return None
        calls = statistics.median_low(recent)
        count = int((self._host.ddp_steps - origin["steps"]) * calls.numerator / calls.denominator)
        first: int = origin["count"]
        return first + count + min(self._calls, int(calls) - 1 if calls > 1 else 0)

    def _count_by_samples(self, cursor: Cursor, unit: int, interval: int) -> int:
        """The count for the job's samples, rounded to a multiple of `unit`."""
        host, origin = self._host, self._origin
        first: int = origin.get("count", 0)
        each_epoch = max(1, _padded_length(cursor) // interval)
        alike = [each for each in host.samplers.cursors if each.samples == cursor.samples]
        done = round(sum(each.job_total for each in alike if each.is_trained_on) / unit) * unit

        def count_at(total: int) -> int:
            epochs, rest = divmod(total, cursor.samples)
            return epochs * each_epoch + min(each_epoch, rest // (host.world_size * interval))

        return first + count_at(done) - count_at(dict(origin["done"]).get(cursor.samples, 0))


def _padded_length(cursor: Cursor) -> int:
    """The samples of a rank's pass under DDP, with its last batch taken for whole."""
    consumer = cursor.consumer
    return cursor.length + (0 if consumer.drops_last else -cursor.length % consumer.batch)


def counter_of(scheduler: Any) -> Any:
    """The scheduler whose `last_epoch` counts this one's steps. A chain has no count of its own."""
    return scheduler if hasattr(scheduler, "last_epoch") else scheduler._schedulers[0]


def step_to(scheduler: Any, count: int) -> None:
    """Step a scheduler until it has this count, or has come to its end."""
    counter = counter_of(scheduler)
    steps = range(counter.last_epoch, min(count, getattr(counter, "total_steps", count)))
    # torch warns of a step that comes before the optimizer's first.
    is_early = not getattr(scheduler.optimizer, "_opt_called", False)
    with warnings.catch_warnings() if is_early else contextlib.nullcontext():
        if is_early:
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in steps:
            getattr(scheduler, "unfollowed_step", scheduler.step)()
