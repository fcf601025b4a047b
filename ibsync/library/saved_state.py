"""The format of `IBSync.state_dict()`, and the reading of its earlier version."""

from collections.abc import Mapping
from typing import Any

from ibsync.errors import InputError

VERSION = 2
_PLACE_COUNTS = ("samples", "epoch", "counted", "restarts", "earlier")


def read_state(state: object) -> dict[str, Any]:
    """Check a saved state, and return it in the present version."""
    if isinstance(state, Mapping) and state.get("version") == 1 and _is_version_1(state):
        added = {"version": VERSION, "run": 0, "view": 0, "stopped": False}
        state = {**state, **added, "samplers": list(map(_upgrade_place, state["samplers"]))}
    if not (
        isinstance(state, Mapping)
        and state.get("version") == VERSION
        and _holds(state, "steps", "run", "view")
        and isinstance(state.get("stopped"), bool)
        and isinstance(state.get("samplers"), list)
        and all(map(_is_place, state["samplers"]))
        and _are_origins(state.get("origins", []))
    ):
        raise InputError(
            f"This is not a state_dict of IBSync in format {VERSION} or earlier. "
            "If a later ibsync saved it, upgrade."
        )
    return dict(state)


def progress_of(state: Mapping[str, Any]) -> tuple[int, int, int]:
    """Higher for a later run, then for a side that went on in it, and then for more steps."""
    return state["run"], state["view"], state["steps"]


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _holds(saved: object, *keys: str) -> bool:
    return isinstance(saved, Mapping) and all(is_count(saved.get(key)) for key in keys)


def _is_version_1(state: Mapping[str, Any]) -> bool:
    places = state.get("samplers")
    return isinstance(places, list) and all(_holds(p, "samples", "epoch", "done") for p in places)


def _upgrade_place(place: Mapping[str, int]) -> dict[str, Any]:
    """Version 1 has how many of its epoch's samples were done, which were the first ones."""
    samples, epoch, done = place["samples"], place["epoch"], place["done"]
    return {
        "samples": samples,
        "epoch": epoch,
        "counted": 0,
        "opened": [[0, epoch + bool(done)]],
        "done": [[0, epoch * samples + min(done, samples)]],
        "restarts": 0,
        "earlier": 0,
    }


def _are_origins(origins: object) -> bool:
    """Each followed scheduler's class, and the job's progress when its phase began."""

    def is_origin(pair: object) -> bool:
        match pair:
            case [str(), None | {"steps": int() | float(), "done": list()}]:
                return True
        return False

    return isinstance(origins, list) and all(map(is_origin, origins))


def _is_place(place: Any) -> bool:
    return _holds(place, *_PLACE_COUNTS) and all(
        isinstance(spans, list)
        and all(isinstance(s, list) and len(s) == 2 and all(map(is_count, s)) for s in spans)
        for spans in (place.get("opened"), place.get("done"))
    )
