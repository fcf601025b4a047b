"""The state of optimizers that `IBSync` was not given, as it goes to joiners and checkpoints.

A script makes such an optimizer only when its loop comes to that phase. So a state waits for the
first step of one with the same class, arguments and parameters.
"""

import logging
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from ibsync.library.data.samplers import SamplerSet
from ibsync.library.follower import counter_of, step_to
from ibsync.library.model.takeover import PLAIN, Takeover
from ibsync.library.schedules import FollowedSchedulers, has_ended
from ibsync.library.user_state import UserState, is_setting

log = logging.getLogger("ibsync")


@dataclass
class _Use:
    """An optimizer's part in the job."""

    signature: str
    first_epoch: int
    last_epoch: int


class OtherStates:
    """The other optimizers that have stepped, and the states that wait for theirs.

    `is_new` tells an object that the script has made later than the state which this rank took.
    """

    def __init__(
        self, samplers: SamplerSet, followed: FollowedSchedulers, is_new: Callable[[Any], bool]
    ) -> None:
        self.takeover = Takeover()
        self._samplers, self._followed, self._is_new = samplers, followed, is_new
        self._uses: MutableMapping[Any, _Use] = weakref.WeakKeyDictionary()
        self._waiting: dict[str, Mapping[str, Any]] = {}  # By signature.
        self._has_stepped = False

    @property
    def optimizers(self) -> list[Any]:
        """Those of this epoch and the last."""
        return [each for each, use in list(self._uses.items()) if use.last_epoch >= self._epoch - 1]

    def before_step(
        self, optimizer: Any, locate: Callable[[], object], *, shares_parameters: bool
    ) -> None:
        """`locate` gives the places of its parameters in the model."""
        if self._samplers.in_use:
            self.takeover.note_batch(shares_parameters=shares_parameters)
        self._has_stepped, epoch = True, self._epoch
        if optimizer not in self._uses:
            defaults = getattr(optimizer, "defaults", {}).items()
            arguments = sorted((key, str(each)) for key, each in defaults if is_setting(each))
            signature = repr((type(optimizer).__name__, arguments, locate()))
            self._uses[optimizer] = use = _Use(signature, epoch, epoch)
            saved = self._waiting.pop(signature, None)
            if saved and not self._is_new(optimizer) and not _is_over(saved, epoch):
                use.first_epoch = saved["first_epoch"]
                self._load(optimizer, saved)
            else:
                self._followed.drop_imported_origins(optimizer)
        self._uses[optimizer].last_epoch = epoch

    def export(self) -> dict[str, Any]:
        recent = self._waiting.items()
        states = {key: each for key, each in recent if each["last_epoch"] >= self._epoch - 2}
        for optimizer, use in list(self._uses.items()):  # Of two that are alike, the newer stays.
            state = UserState(optimizer, None)
            states[use.signature] = {
                "optimizer": state.export_optimizers()[0],
                "schedules": state.export_schedules(self._followed),
                "first_epoch": use.first_epoch,
                "last_epoch": use.last_epoch,
            }
        return {"takeover": self.takeover.export(), "states": states}

    def restore(self, exported: Mapping[str, Any] | None, *, is_from_file: bool = False) -> None:
        """Take another rank's `export`, or None for a job that has used no other optimizer."""
        if self._has_stepped:
            return
        self.takeover.restore(exported["takeover"] if exported else PLAIN)
        states = exported["states"] if exported else {}
        self._waiting = {key: {"is_from_file": is_from_file} | each for key, each in states.items()}

    @property
    def _epoch(self) -> int:
        if cursor := self._samplers.in_use:
            return cursor.last_epoch
        cursor = self._samplers.training
        return max(cursor.last_epoch, cursor.first_epoch - 1) if cursor else 0

    def _load(self, optimizer: Any, saved: Mapping[str, Any]) -> None:
        state, groups, held = UserState(optimizer, None), optimizer.param_groups, optimizer.state
        own = [] if saved["schedules"]["schedulers"] else _list_set_by_hand(optimizer)
        state.import_checkpoint(
            {"optimizer": [saved["optimizer"]], "schedules": saved["schedules"]}
        )
        if optimizer.state is not held:  # A wrapper, such as SAM, may share these with it.
            for group, loaded in zip(groups, optimizer.param_groups, strict=True):
                group.update(loaded)
            held.clear()
            held.update(optimizer.state)
            optimizer.param_groups, optimizer.state = groups, held
        for group, settings in zip(groups, own, strict=False):
            group.update(settings)
        state.import_schedules(saved["schedules"], self._followed, replays=saved["is_from_file"])
        for scheduler in state.find_counting_schedulers():
            if counter_of(scheduler).last_epoch == saved["last_epoch"] - saved["first_epoch"]:
                step_to(scheduler, self._epoch - saved["first_epoch"])  # It counts epochs.
        log.info("This rank's %s goes on from the job's state", type(optimizer).__name__)


def _list_set_by_hand(optimizer: Any) -> list[dict[str, Any]]:
    """For each group, the settings that the script has given it since it made the optimizer."""
    defaults = {key: each for key, each in optimizer.defaults.items() if is_setting(each)}
    return [
        {key: group[key] for key, each in defaults.items() if group[key] != each}
        for group in optimizer.param_groups
    ]


def _is_over(saved: Mapping[str, Any], epoch: int) -> bool:
    """Whether its schedule has ended in an earlier epoch, so that a like optimizer is a new one."""
    schedules = saved["schedules"]
    states = zip(schedules["schedulers"], schedules.get("counts", ()), strict=False)
    epochs = saved["last_epoch"] - saved["first_epoch"] + 1
    return saved["last_epoch"] < epoch and any(
        state and has_ended(state, count, epochs) for (_, state), count in states
    )
