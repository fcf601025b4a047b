"""Makes a torch scheduler follow the job's progress, and not this rank's count of its calls."""

import contextlib
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ibsync.errors import InputError
from ibsync.library.data.cursor import Cursor
from ibsync.library.data.samplers import SamplerSet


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


class FollowedSchedulers:
    """The schedulers whose `step` has been taken over, in the order of `add`."""

    def __init__(self, host: ScheduleHost) -> None:
        self.schedulers: list[Any] = []
        self._host = host
        self._followers: list[_Follower] = []
        self._cleanup = contextlib.ExitStack()

    def add(self, scheduler: Any, *, starts_now: bool) -> None:
        """Without `starts_now`, its schedule began with the job."""
        if any(each is scheduler for each in self.schedulers):
            return
        schedulers = getattr(sys.modules.get("torch.optim"), "lr_scheduler", None)
        if schedulers is None or not isinstance(scheduler, schedulers.LRScheduler):
            raise InputError(
                f"follow() takes a scheduler of torch.optim.lr_scheduler, not a "
                f"{type(scheduler).__name__}. Give any other sync.steps or sampler.epoch as its "
                "time."
            )
        if isinstance(scheduler, schedulers.ReduceLROnPlateau):
            key = f"the step() of followed scheduler {len(self.schedulers)}"
            step: Callable[..., None] = _Plateau(scheduler, self._host, key).step
        else:
            origin = _find_origin(self._host) if starts_now else None
            self._followers.append(_Follower(scheduler, self._host, origin))
            step = self._followers[-1].step
        own = type(scheduler)
        members = {"step": staticmethod(step), "unfollowed_step": own.step, "__slots__": ()}
        # An attribute of the object itself would get into its state_dict().
        scheduler.__class__ = type(own.__name__, (own,), members)
        self._cleanup.callback(setattr, scheduler, "__class__", own)
        self.schedulers.append(scheduler)

    def close(self) -> None:
        self._cleanup.close()

    def follows(self, optimizer: Any) -> bool:
        """Whether it has a scheduler that counts steps, and is followed."""
        return any(each.scheduler.optimizer is optimizer for each in self._followers)

    def is_current(self, scheduler: Any) -> bool:
        """Whether it is followed, and no scheduler of a later phase has its optimizer."""
        alike = [f for f in self._followers if f.scheduler.optimizer is scheduler.optimizer]
        return any(f.scheduler is scheduler and f.origin == alike[-1].origin for f in alike)

    def count_after_pass(self, scheduler: Any) -> int | None:
        """Between passes, a followed scheduler's count once all ranks have finished the last.

        Its own may be a few steps short of that.
        """
        found = (each for each in self._followers if each.scheduler is scheduler)
        return follower.count_after_pass() if (follower := next(found, None)) else None

    def list_unsaved(self, origins: Sequence[Any]) -> list[Any]:
        """Those that the script has followed beyond as many as the job had."""
        return [each.scheduler for each in self._followers[len(origins) :]]

    def export_origins(self) -> list[Any]:
        return [[type(each.scheduler).__name__, each.origin] for each in self._followers]

    def import_origins(self, origins: Sequence[Any], is_new: Callable[[Any], bool]) -> None:
        followers = {id(each.scheduler): each for each in self._followers}
        known = [each.scheduler for each in self._followers if not is_new(each.scheduler)]
        for scheduler, origin in pair_by_class(known, origins):
            followers[id(scheduler)].origin = origin

    def drop_imported_origins(self, optimizer: Any) -> None:
        """It has proved to be new to the job, and so are its schedulers."""
        for each in self._followers:
            if each.scheduler.optimizer is optimizer:
                each.origin = each.own_origin


def pair_by_class(objects: Sequence[Any], saved: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Give objects the values that were saved with their classes' names, the last to the last.

    A script that begins in a later epoch may not make those of earlier phases.
    """
    values = defaultdict(list)
    for name, value in saved:
        values[name].append(value)
    found = ((each, values[type(each).__name__]) for each in reversed(objects))
    return [(each, alike.pop()) for each, alike in found if alike][::-1]


def counter_of(scheduler: Any) -> Any:
    """The scheduler whose `last_epoch` counts this one's steps. A chain has no count of its own."""
    return scheduler if hasattr(scheduler, "last_epoch") else scheduler._schedulers[0]


def list_lengths(state: Mapping[str, Any]) -> list[int]:
    """The sizes of a schedule and its parts, from its `state_dict`."""
    own = [state[key] for key in ("total_steps", "T_max", "total_iters") if key in state]
    return own + [size for part in state.get("_schedulers", ()) for size in list_lengths(part)]


def has_ended(state: Mapping[str, Any], count: int | None, epochs: int) -> bool:
    """Whether a saved schedule, which has had so many whole `epochs`, is just at its end.

    `count` is from `FollowedSchedulers.count_after_pass`.
    """
    if "last_epoch" not in state:
        return False
    count = count or state["last_epoch"]
    count += count == epochs - 1  # It counts epochs, and was saved before its step.
    start = 0
    if milestones := state.get("_milestones"):  # A sequence ends with its last part.
        start, state = milestones[-1], state["_schedulers"][-1]
    length: int | None = state.get("total_steps", state.get("T_max"))
    return count - start == length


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


def _find_origin(host: ScheduleHost) -> dict[str, Any]:
    """The job's progress, at which a later phase's schedule begins."""
    done: dict[int, int] = defaultdict(int)
    for each in host.samplers.cursors:
        done[each.samples] += each.total_so_far if each.is_trained_on else 0
    return {"steps": host.ddp_steps, "done": [[*each] for each in done.items()]}


class _Follower:
    """Steps a scheduler to where DDP's would be after the job's samples since its `origin`.

    One that is stepped between passes is left alone, since every rank makes every pass.
    """

    def __init__(self, scheduler: Any, host: ScheduleHost, origin: dict[str, Any] | None) -> None:
        self.scheduler = scheduler
        self.origin = self.own_origin = origin
        self._host, self._step = host, scheduler.step
        self._first_steps = host.own_steps
        self._totals = {each.key: each.own_total for each in host.samplers.cursors}
        self._interval = 0  # The samples, or with no sampler the steps, from one call to the next.
        self._is_called = False

    def step(self, *arguments: Any, **keywords: Any) -> None:
        self._is_called = True
        if self.origin:  # The script may have loaded a count, since it gave the scheduler.
            self.origin.setdefault("count", counter_of(self.scheduler).last_epoch)
        target = None if arguments or keywords else self._find_target()
        if target is None:
            self._step(*arguments, **keywords)
        else:
            step_to(self.scheduler, target)

    def count_after_pass(self) -> int | None:
        cursor = self._host.samplers.training
        if not cursor or not cursor.has_even_steps or cursor.is_in_mid_epoch:
            return None
        # Other ranks may have taken all of the phase's samples, so that no call told the interval.
        is_unused = not self._is_called and self._host.own_steps == self._first_steps
        guess = max(cursor.samples_per_step, cursor.consumer.batch) if is_unused else 0
        interval = self._interval or guess
        return self._count_for(cursor, cursor.samples, interval) if interval else None

    def _find_target(self) -> int | None:
        host, cursor = self._host, self._host.samplers.training
        origin: dict[str, Any] = self.origin or {"steps": 0, "done": [], "count": 0}
        first: int = origin["count"]
        if cursor and cursor.has_even_steps and not self._interval:
            # Only a whole interval tells its length, and one at either end of a pass may not be.
            samples = cursor.own_total - self._totals.get(cursor.key, 0)
            self._totals[cursor.key] = cursor.own_total
            self._interval = samples if cursor.in_pass and samples <= cursor.used_in_pass else 0
        if cursor and not self._interval and (cursor.has_even_steps or not cursor.in_pass):
            return None
        if cursor is None or not cursor.has_even_steps:
            self._interval = self._interval or host.own_steps - self._first_steps
            steps = host.ddp_steps - origin["steps"]
            return first + int(steps / self._interval) if self._interval else None
        return self._count_for(cursor, 1, self._interval)

    def _count_for(self, cursor: Cursor, unit: int, interval: int) -> int:
        """The count for the job's samples, rounded to a multiple of `unit`."""
        host, batch = self._host, cursor.consumer.batch
        origin: dict[str, Any] = self.origin or {"done": []}
        first: int = origin.get("count", 0)
        padded = cursor.length + (0 if cursor.consumer.drops_last else -cursor.length % batch)
        each_epoch = max(1, padded // interval)
        alike = [each for each in host.samplers.cursors if each.samples == cursor.samples]
        done = round(sum(each.job_total for each in alike if each.is_trained_on) / unit) * unit

        def count_at(total: int) -> int:
            epochs, rest = divmod(total, cursor.samples)
            return epochs * each_epoch + min(each_epoch, rest // (host.world_size * interval))

        return first + count_at(done) - count_at(dict(origin["done"]).get(cursor.samples, 0))


class _Plateau:
    """Has all ranks' `ReduceLROnPlateau` take the leader's decision on their mean metric."""

    def __init__(self, scheduler: Any, host: ScheduleHost, key: str) -> None:
        self._scheduler, self._host, self._key = scheduler, host, key
        self._step = scheduler.step

    def step(self, metrics: Any, *arguments: Any, **keywords: Any) -> None:
        scheduler, host = self._scheduler, self._host
        if host.is_catching_up:
            return
        self._step(host.mean(float(metrics), 1.0, self._key), *arguments, **keywords)
        groups = scheduler.optimizer.param_groups
        decision = scheduler.state_dict(), [float(each["lr"]) for each in groups]
        state, rates = host.broadcast(decision, self._key)
        scheduler.load_state_dict(state)
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = group["lr"].fill_(rate) if hasattr(group["lr"], "fill_") else rate
