"""The schedulers that `IBSync.follow` has taken over, and what is saved of their phases."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ibsync.errors import InputError
from ibsync.library.follower import Follower, ScheduleHost, find_origin


class FollowedSchedulers:
    """The schedulers whose `step` has been taken over, in the order of `add`."""

    def __init__(self, host: ScheduleHost) -> None:
        self.schedulers: list[Any] = []
        self._host = host
        self._followers: list[Follower] = []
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
            origin = find_origin(self._host) if starts_now else None
            self._followers.append(Follower(scheduler, self._host, origin))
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
        return any(f.scheduler is scheduler and f.first_step == alike[-1].first_step for f in alike)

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
