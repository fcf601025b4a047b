"""Makes a torch scheduler follow the job's progress, and not this rank's count of its calls."""

import contextlib
import sys
import warnings
from collections.abc import Callable
from typing import Any, Protocol

from ibsync.errors import InputError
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


def follow(scheduler: Any, host: ScheduleHost, key: str) -> Callable[[], None]:
    """Take over the scheduler's `step`, and return what gives it back."""
    schedulers = getattr(sys.modules.get("torch.optim"), "lr_scheduler", None)
    if schedulers is None or not isinstance(scheduler, schedulers.LRScheduler):
        raise InputError(
            f"follow() takes a scheduler of torch.optim.lr_scheduler, not a "
            f"{type(scheduler).__name__}. Give any other sync.steps or sampler.epoch as its time."
        )
    own = type(scheduler)
    is_plateau = isinstance(scheduler, schedulers.ReduceLROnPlateau)
    step = _Plateau(scheduler, host, key).step if is_plateau else _Follower(scheduler, host).step
    members = {"step": staticmethod(step), "unfollowed_step": own.step, "__slots__": ()}
    # An attribute of the object itself would get into its state_dict().
    scheduler.__class__ = type(own.__name__, (own,), members)
    return lambda: setattr(scheduler, "__class__", own)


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


class _Follower:
    """Steps a scheduler to where DDP's would be after the job's samples.

    One that is stepped between passes is left alone, since every rank makes every pass.
    """

    def __init__(self, scheduler: Any, host: ScheduleHost) -> None:
        self._scheduler, self._host, self._step = scheduler, host, scheduler.step
        self._first_steps = host.own_steps
        self._totals = {each.key: each.own_total for each in host.samplers.cursors}
        self._interval = 0  # The samples, or with no sampler the steps, from one call to the next.

    def step(self, *arguments: Any, **keywords: Any) -> None:
        target = None if arguments or keywords else self._find_target()
        if target is None:
            self._step(*arguments, **keywords)
        else:
            step_to(self._scheduler, target)

    def _find_target(self) -> int | None:
        host, cursor = self._host, self._host.samplers.training
        if cursor and not (self._interval or cursor.are_shards):
            # Only a whole interval tells its length, and one at either end of a pass may not be.
            samples = cursor.own_total - self._totals.get(cursor.key, 0)
            self._totals[cursor.key] = cursor.own_total
            self._interval = samples if cursor.in_pass and samples <= cursor.used_in_pass else 0
        if cursor and not self._interval and not (cursor.are_shards and cursor.in_pass):
            return None
        if cursor is None or cursor.are_shards:
            self._interval = self._interval or host.own_steps - self._first_steps
            return int(host.ddp_steps / self._interval) if self._interval else None
        batch = cursor.consumer.batch
        padded = cursor.length + (0 if cursor.consumer.drops_last else -cursor.length % batch)
        each_epoch = max(1, padded // self._interval)
        alike = [each for each in host.samplers.cursors if each.samples == cursor.samples]
        done = sum(each.job_total for each in alike if each.is_trained_on)
        epochs, rest = divmod(done, cursor.samples)
        return epochs * each_epoch + min(each_epoch, rest // (host.world_size * self._interval))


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
