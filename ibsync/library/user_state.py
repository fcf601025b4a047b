"""The user's optimizers, schedulers and other objects, as they go to joiners and checkpoints."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ibsync.errors import InputError
from ibsync.library.follower import counter_of, step_to
from ibsync.library.model import optimizer_state, serialization
from ibsync.library.model.instances import find_instances
from ibsync.library.schedules import (
    FollowedSchedulers,
    has_ended,
    list_lengths,
    pair_by_class,
)

log = logging.getLogger("ibsync")

OTHERS = "other_optimizers"
_RESERVED = ("model", "optimizer", "sync", "schedules", OTHERS)  # A checkpoint's own keys.


class UserState:
    """All that has a state besides the model. Schedulers are found by their optimizers."""

    def __init__(self, optimizer: object, objects: Mapping[str, Any] | None) -> None:
        listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self.optimizers: list[Any] = [each for each in listed if hasattr(each, "param_groups")]
        if not isinstance(objects, Mapping | None):
            raise InputError('state= takes a dict of objects by name, such as {"scaler": scaler}.')
        self.objects = dict(objects or {})
        self._saved_groups = 0  # How many parameter groups the imported schedules had.
        self._renewed: set[int] = set()  # The optimizers to which they did not apply, by id.
        self._next_epoch: int | None = None  # For a `finish_epoch` that waits for parameter groups.
        for name, each in self.objects.items():
            if not isinstance(name, str) or name in _RESERVED:
                raise InputError(
                    f"state= has the name {name!r}. Use a text other than {', '.join(_RESERVED)}."
                )
            if not all(hasattr(each, method) for method in ("state_dict", "load_state_dict")):
                raise InputError(
                    f"state[{name!r}] is a {type(each).__name__}, which lacks state_dict or "
                    "load_state_dict. Wrap it in an object that has both."
                )
        self.export_objects()

    def encode(self, state: Any) -> Any:
        """Return a state in plain tensors."""
        return state

    def decode(self, state: Any) -> Any:
        return state

    def import_checkpoint(self, saved: Mapping[str, Any]) -> None:
        """If the file has schedulers, the optimizers' settings wait for `import_schedules`."""
        optimizers = saved.get("optimizer", [])
        own_settings = [dict(group) for group in self._groups()]
        try:
            self.import_optimizers(optimizers if isinstance(optimizers, list) else [optimizers])
        except (ValueError, KeyError) as error:
            raise InputError(
                f"The checkpoint is of another optimizer: {error}. Name another file."
            ) from None
        has_own = any(hasattr(each, "optimizer") for each in self.objects.values())
        if saved.get("schedules", {}).get("schedulers") and not has_own:
            for group, settings in zip(self._groups(), own_settings, strict=True):
                for key in [key for key, value in group.items() if is_setting(value)]:
                    del group[key]
                group.update({key: each for key, each in settings.items() if key not in group})
        if missing := sorted(self.objects.keys() - saved.keys()):
            log.warning("The checkpoint has no state for %s", ", ".join(map(repr, missing)))
        self.import_objects(saved)

    def export_objects(self) -> dict[str, Any]:
        states = {name: each.state_dict() for name, each in self.objects.items()}
        for name, state in states.items():
            if kind := serialization.find_unsendable(state):
                raise InputError(
                    f"The state_dict of state[{name!r}] holds a {kind}, which only pickle could "
                    "send. Keep it to tensors, arrays, numbers, text, lists, sets and dicts."
                )
        return states

    def import_objects(self, states: Mapping[str, Any]) -> None:
        for name in self.objects.keys() & states.keys():
            self.objects[name].load_state_dict(states[name])

    def export_optimizers(self) -> list[Any]:
        """One that cannot be sent is None."""
        states = [_if_sendable(each, optimizer_state.export(each)) for each in self.optimizers]
        return list(self.encode(states))

    def import_optimizers(self, states: list[Any]) -> None:
        for optimizer, state in zip(self.optimizers, self.decode(states), strict=False):
            if state is not None:
                optimizer_state.load(optimizer, state)

    def before_step(self) -> None:
        for optimizer in self.optimizers:
            optimizer_state.load_waiting(optimizer)
        if self._next_epoch is not None:
            self.finish_epoch(self._next_epoch)

    def export_schedules(self, followed: FollowedSchedulers) -> dict[str, Any]:
        """The schedulers' states, and the settings that they have given the optimizers."""
        found = self._find_schedulers(followed)
        schedulers = [
            [type(each).__name__, _if_sendable(each, each.state_dict())] for each in found
        ]
        settings = [
            {key: value for key, value in group.items() if is_setting(value)}
            for group in self._groups()
        ]
        counts = [followed.count_after_pass(each) for each in found]
        return {"schedulers": schedulers, "counts": counts, "settings": settings if found else []}

    def find_repeats(
        self, saved: Mapping[str, Any], followed: FollowedSchedulers, epochs: int
    ) -> list[Any]:
        """The unused `OneCycleLR`s whose saved like has ended in so many `epochs`.

        Any other schedule may be meant to go on past its end.
        """
        found = self._find_schedulers(followed) if saved["schedulers"] else []
        counted = zip(saved["schedulers"], saved.get("counts", ()), strict=False)
        named = [(name, (state, count)) for (name, state), count in counted]
        return [
            scheduler
            for scheduler, (state, count) in pair_by_class(found, named)
            if state and "total_steps" in state and has_ended(state, count, epochs)
            if scheduler.total_steps == state["total_steps"] and not scheduler.last_epoch
        ]

    @contextlib.contextmanager
    def keeping_settings(self, is_new: Callable[[Any], bool]) -> Iterator[None]:
        """Keep what new schedulers have set in their optimizers, while those are loaded."""
        kept = [
            (optimizer, [dict(group) for group in optimizer.param_groups])
            for optimizer in (each.optimizer for each in self._find_schedulers() if is_new(each))
        ]
        yield
        for optimizer, groups in kept:
            for group, own in zip(optimizer.param_groups, groups, strict=False):
                group.update({key: each for key, each in own.items() if is_setting(each)})

    def import_schedules(
        self,
        saved: Mapping[str, Any],
        followed: FollowedSchedulers,
        is_new: Callable[[Any], bool] = lambda _: False,
        *,
        replays: bool,
    ) -> None:
        """If it `replays`, followed or resized schedulers step up to the saved count.

        An optimizer with a new scheduler has begun another phase, and is left as it is.
        """
        self._saved_groups = len(saved["settings"])
        found = self._find_schedulers(followed) if saved["schedulers"] else []
        renewed = {id(each.optimizer) for each in found if is_new(each)}
        self._renewed, stepped = renewed, set(renewed)
        known = [each for each in found if not is_new(each)]
        for scheduler, state in pair_by_class(known, saved["schedulers"]):
            if not state or id(scheduler.optimizer) in renewed:
                continue
            is_resized = list_lengths(state) != list_lengths(scheduler.state_dict())
            is_replayed = followed.is_current(scheduler) or (
                is_resized and not followed.follows(scheduler.optimizer)
            )
            if replays and is_replayed:
                counted = state if "last_epoch" in state else state["_schedulers"][0]
                step_to(scheduler, counted["last_epoch"])
                stepped.add(id(scheduler.optimizer))
            else:
                scheduler.load_state_dict(state)
        groups = [(id(each), group) for each in self.optimizers for group in each.param_groups]
        for (owner, group), settings in zip(groups, saved["settings"], strict=False):
            for key in () if owner in stepped else settings.keys() & group.keys():
                _set(group, key, settings[key])

    def finish_epoch(self, next_epoch: int) -> None:
        """Step the schedulers that count epochs, if their state was taken before that was done."""
        if any(map(optimizer_state.is_waiting, self.optimizers)):
            self._next_epoch = next_epoch  # That state's learning rates would replace the new ones.
            return
        self._next_epoch = None
        # An unbroken run would have added these after that step.
        added = self._groups()[self._saved_groups :] if self._saved_groups else []
        rates = [float(group["lr"]) for group in added]
        for scheduler in self.find_counting_schedulers():
            is_behind = counter_of(scheduler).last_epoch == next_epoch - 1
            if is_behind and id(scheduler.optimizer) not in self._renewed:
                step_to(scheduler, next_epoch)
        for group, rate in zip(added, rates, strict=True):
            _set(group, "lr", rate)

    def find_stepped(self, count: int) -> list[Any]:
        """The schedulers that have had so many steps."""
        found = self.find_counting_schedulers()
        return [each for each in found if counter_of(each).last_epoch == count]

    def find_counting_schedulers(self) -> list[Any]:
        found = self._find_schedulers() if any(map(is_scheduled, self.optimizers)) else []
        return [each for each in found if not _is_plateau(each)]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimizers for group in each.param_groups]

    def _find_schedulers(self, followed: FollowedSchedulers | None = None) -> list[Any]:
        """An optimizer does not know its schedulers, and one that needs `len(loader)` is made
        too late for `state=`. So they are looked for among all objects.
        """
        if not self.optimizers:
            return []
        found = find_instances(sys.modules["torch"].optim.lr_scheduler.LRScheduler)
        places = {id(each): n for n, each in enumerate(followed.schedulers if followed else ())}
        found.sort(key=lambda each: places.get(id(each), -1))
        inner = {id(part) for each in found for part in getattr(each, "_schedulers", ())}
        return [
            each
            for optimizer in self.optimizers
            for each in found
            if getattr(each, "optimizer", None) is optimizer and id(each) not in inner
        ]


def is_scheduled(optimizer: Any) -> bool:
    """Whether a scheduler that counts steps has been made for it. Each such leaves a mark."""
    return "initial_lr" in optimizer.param_groups[0]


def _set(group: dict[str, Any], key: str, value: Any) -> None:
    if hasattr(group[key], "fill_"):
        group[key].fill_(value)
    else:
        group[key] = value


def _is_plateau(scheduler: Any) -> bool:
    return isinstance(scheduler, sys.modules["torch"].optim.lr_scheduler.ReduceLROnPlateau)


def is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return all(isinstance(each, float) for each in value)
    return isinstance(value, float) or getattr(value, "shape", None) == ()


def _if_sendable(holder: Any, state: Any) -> Any:
    if kind := serialization.find_unsendable(state):
        log.warning(
            "The state of %s holds a %s, which only pickle could send or save. It is left out",
            *(type(holder).__name__, kind),
        )
        return None
    return state
