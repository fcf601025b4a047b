"""An optimizer's state as it is sent and saved, without the settings that only pickle could carry.

Such a setting, as a function is, comes from the script, so every rank has its own.
"""

from typing import Any

from ibsync.library.model.serialization import find_unsendable


def export(optimizer: Any) -> dict[str, Any]:
    state = dict(optimizer.state_dict())
    if "param_groups" in state:
        state["param_groups"] = [
            {key: value for key, value in group.items() if not find_unsendable(value)}
            for group in state["param_groups"]
        ]
    return state


def load(optimizer: Any, state: dict[str, Any]) -> None:
    kept = [
        {key: value for key, value in group.items() if key != "params" and find_unsendable(value)}
        for group in optimizer.param_groups
    ]
    if any(kept) and len(kept) == len(groups := state.get("param_groups", ())):
        state = state | {"param_groups": [own | new for own, new in zip(kept, groups, strict=True)]}
    optimizer.load_state_dict(state)
