"""All of a script's state besides its model and its samplers, and when each part is loaded.

A script makes its schedulers only after `IBSync`, and a restarted one may yet load an old
checkpoint. So a state that a rank has taken waits until its loop has reached the job's place.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibsync.library.data.cursor import Cursor
from ibsync.library.follower import ScheduleHost, step_to
from ibsync.library.model.instances import KnownObjects
from ibsync.library.other_states import OtherStates
from ibsync.library.rank import Rank
from ibsync.library.schedules import FollowedSchedulers
from ibsync.library.user_state import OTHERS, UserState, is_scheduled

_Optimizers = tuple[list[Any], NDArray[np.uint8]]  # Their states, and their copies' offsets.


class ScriptState:
    """The optimizers, given or not, their schedulers, and the objects in `state=`."""

    def __init__(self, user: UserState, host: ScheduleHost) -> None:
        self._user, self._host = user, host
        self._followed, self._known = FollowedSchedulers(host), KnownObjects()
        self.others = OtherStates(host.samplers, self._followed, self._known.is_new)
        self._inherited: dict[str, Any] = {}

    @property
    def is_waiting(self) -> bool:
        """Whether a state waits for `load_inherited`."""
        return bool(self._inherited)

    @property
    def saved_world_size(self) -> int | None:
        """That for which a saved schedule is sized."""
        size: int | None = self._inherited.get("schedules", {}).get("world_size")
        return size

    @property
    def has_unfollowed_scheduler(self) -> bool:
        optimizers = [*self._user.optimizers, *self.others.optimizers]
        return any(is_scheduled(each) and not self._followed.follows(each) for each in optimizers)

    @property
    def _has_begun(self) -> bool:
        """Whether the loop is past its start. Other ranks may have taken all its samples so far."""
        cursors = self._host.samplers.cursors
        return self._host.own_steps > 0 or any(each.has_passed_training for each in cursors)

    def follow(self, scheduler: Any) -> None:
        """If the job has followed it already, the inherited state will tell since when."""
        is_told = "origins" in self._inherited.get("schedules", ())
        is_later = is_told or self._has_begun or self._known.is_listed
        self._followed.add(scheduler, starts_now=is_later)

    def close(self) -> None:
        self._followed.close()

    def before_pass(self, cursor: Cursor) -> None:
        if cursor.is_trained_on and not self._host.own_steps:
            if cursor.epoch == cursor.first_epoch - 1:
                self._known.list_now()
            elif cursor.is_in_mid_epoch:
                self._known.forget()

    def export_objects(self) -> dict[str, Any]:
        return self._user.export_objects() | {OTHERS: self._user.encode(self.others.export())}

    def export_optimizers(self, rank: Rank) -> _Optimizers:
        return self._user.export_optimizers(), np.frombuffer(rank.export_copies(), np.uint8)

    def export_schedules(self) -> Any:
        """Until its first pass, a loop that has resumed may not have made its scheduler yet."""
        if inherited := self._inherited.get("schedules"):
            return inherited
        own = self._user.export_schedules(self._followed)
        origins = self._followed.export_origins()
        if self._has_begun:  # Before that, the script may not have followed any yet.
            own["origins"] = origins
        is_sized = own["schedulers"] or origins or self.has_unfollowed_scheduler
        return own | {"world_size": self._host.world_size} if is_sized else own

    def export_origins(self) -> dict[str, Any]:
        """For a `state_dict`: where the followed schedules began, if any is of a later phase."""
        waiting = self._inherited.get("schedules", {}).get("origins")
        origins = copy.deepcopy(waiting or self._followed.export_origins())
        return {"origins": origins} if any(origin for _, origin in origins) else {}

    def import_origins(self, state: Mapping[str, Any]) -> None:
        if origins := copy.deepcopy(state.get("origins")):
            schedules = self._inherited.get("schedules", {"schedulers": [], "settings": []})
            self._inherited["schedules"] = schedules | {"origins": origins}

    def export_checkpoint(self) -> dict[str, Any]:
        optimizers, objects = self._user.export_optimizers(), self.export_objects()
        if self.others.takeover.is_plain and not objects[OTHERS]["states"]:
            del objects[OTHERS]
        optimizer = optimizers[0] if len(optimizers) == 1 else optimizers
        return {"optimizer": optimizer, "schedules": self.export_schedules(), **objects}

    def import_checkpoint(self, saved: Mapping[str, Any]) -> None:
        self._user.import_checkpoint(saved)
        self.others.restore(self._user.decode(saved.get(OTHERS)), is_from_file=True)
        if schedules := saved.get("schedules"):
            self._inherited = {"schedules": schedules | {"is_from_file": True}}

    def import_state(self, state: Mapping[str, Any], rank: Rank) -> None:
        """Take another rank's `objects`, `optimizers` and `schedules`."""
        self._user.import_objects(state["objects"])
        if self._host.own_steps:  # Its own optimizers and schedulers fit the place of its loop.
            return
        if others := state["objects"].get(OTHERS):
            self.others.restore(self._user.decode(others))
        is_late = rank.job.joined_late
        if state["optimizers"] or is_late:
            self._load_optimizers(state["optimizers"] or ([], np.zeros(0, np.uint8)), rank)
        # A restarted script may yet load its old checkpoint, and step a scheduler in empty epochs.
        kept = ("objects", "optimizers", "schedules") if is_late else ("schedules",)
        self._inherited = {key: state[key] for key in kept if state[key]}

    def load_inherited(self, rank: Rank, *, is_before_pass: bool) -> None:
        inherited, self._inherited = self._inherited, {}
        if is_before_pass and rank.job.joined_late:
            rank.before_save()  # Discards weights that were loaded, before they cost a batch.
        self._user.import_objects(inherited.get("objects", {}))
        saved, followed = inherited.get("schedules"), self._followed
        is_new = self._tell_new(saved)
        if "optimizers" in inherited:
            with self._user.keeping_settings(is_new):
                self._load_optimizers(inherited["optimizers"], rank)
        if saved:
            cursor = (
                self._host.samplers.training if is_before_pass and saved["schedulers"] else None
            )
            passes = cursor.loop_epoch if cursor and self._known.is_listed else 0
            early = self._user.find_stepped(passes + 1) if cursor else []
            followed.import_origins(saved.get("origins", ()), is_new)
            # The script may have been given more epochs since, which only its own scheduler knows.
            self._user.import_schedules(saved, followed, is_new, replays="is_from_file" in saved)
            if cursor:
                self._user.finish_epoch(cursor.loop_epoch)
                for each in filter(self._user.find_stepped(cursor.loop_epoch).__contains__, early):
                    step_to(each, cursor.loop_epoch + 1)  # The loop steps it as an epoch begins.

    def _tell_new(self, saved: Mapping[str, Any] | None) -> Callable[[Any], bool]:
        """Return a test for the schedulers of a phase that the job has yet to begin."""
        cursor = self._host.samplers.training
        if self._known.is_listed or not saved or not cursor or cursor.is_in_mid_epoch:
            return self._known.is_new
        new = self._user.find_repeats(saved, self._followed, cursor.loop_epoch)
        if origins := saved.get("origins"):
            new += self._followed.list_unsaved(origins)
        return new.__contains__

    def _load_optimizers(self, exported: _Optimizers, rank: Rank) -> None:
        self._user.import_optimizers(exported[0])
        rank.realign_copies(exported[1].tobytes())
