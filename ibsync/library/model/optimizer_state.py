"""An optimizer's state as it is sent and saved, without the settings that only pickle could carry.

Such a setting, as a function is, comes from the script, so every rank has its own.

A plain object in the parameters' state, such as GaLore's projector, goes as its attributes. Its
class must be of the optimizer's own package. To restore it imports nothing, and runs no code of it.

A state with more parameter groups than the optimizer has waits until the script has added them.
"""

import sys
import weakref
from typing import Any

from ibsync.errors import InputError
from ibsync.library.model.serialization import find_unsendable, is_plain_class

_OBJECT, _ON_DEVICE = "ibsync.object", "ibsync.on_device"  # The keys of dicts that stand for these.

_waiting: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def export(optimizer: Any) -> dict[str, Any]:
    if optimizer in _waiting:
        return _waiting[optimizer]
    state = dict(optimizer.state_dict())
    if "state" in state:
        state["state"] = _take_apart(state["state"], optimizer, set(), in_object=False)
    if "param_groups" in state:
        state["param_groups"] = [
            {key: value for key, value in group.items() if not find_unsendable(value)}
            for group in state["param_groups"]
        ]
    return state


def load(optimizer: Any, state: dict[str, Any]) -> None:
    drop_waiting(optimizer)
    if _lacks_groups(optimizer, state):
        _wait_for_groups(optimizer, state)
        return
    kept = [
        {key: value for key, value in group.items() if key != "params" and find_unsendable(value)}
        for group in optimizer.param_groups
    ]
    if any(kept) and len(kept) == len(groups := state.get("param_groups", ())):
        state = state | {"param_groups": [own | new for own, new in zip(kept, groups, strict=True)]}
    if "state" in state:
        state = state | {"state": _put_together(state["state"], optimizer)}
    optimizer.load_state_dict(state)


def is_waiting(optimizer: Any) -> bool:
    return optimizer in _waiting


def load_waiting(optimizer: Any) -> None:
    """Call before a step, by when the script must have added the groups."""
    if (state := _waiting.get(optimizer)) is None:
        return
    if _lacks_groups(optimizer, state):
        raise InputError(
            f"The job's {type(optimizer).__name__} has {len(state['param_groups'])} parameter "
            f"groups by now, and this rank's has {len(optimizer.param_groups)} at its first step. "
            "Have the script call add_param_group also when it begins in a later epoch."
        )
    load(optimizer, state)


def drop_waiting(optimizer: Any) -> None:
    if _waiting.pop(optimizer, None):
        del optimizer.add_param_group


def _lacks_groups(optimizer: Any, state: dict[str, Any]) -> bool:
    own = [len(group["params"]) for group in optimizer.param_groups]
    wanted = [len(group["params"]) for group in state.get("param_groups", ())]
    return len(own) < len(wanted) and own == wanted[: len(own)]


def _wait_for_groups(optimizer: Any, state: dict[str, Any]) -> None:
    """Load it with the last group, so that a learning rate which the script then sets holds."""

    def add_param_group(group: dict[str, Any]) -> None:
        drop_waiting(optimizer)
        optimizer.add_param_group(group)
        load(optimizer, state)

    _waiting[optimizer], optimizer.add_param_group = state, add_param_group


def _take_apart(value: Any, optimizer: Any, seen: set[int], *, in_object: bool) -> Any:
    """An object that is shared or holds a parameter is left as it is, as a copy would not do."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(_take_apart(each, optimizer, seen, in_object=in_object) for each in value)
    if kind is dict:
        return {k: _take_apart(v, optimizer, seen, in_object=in_object) for k, v in value.items()}
    torch = sys.modules["torch"]
    if torch.is_tensor(value):  # The optimizer moves only those outside objects to their device.
        return {_ON_DEVICE: value} if in_object and not value.is_cpu else value
    if id(value) in seen or _find_class(kind.__module__, kind.__name__, optimizer) is not kind:
        return value
    seen.add(id(value))
    if any(isinstance(each, torch.nn.Parameter) for each in vars(value).values()):
        return value
    attributes = _take_apart(vars(value), optimizer, seen, in_object=True)
    return {_OBJECT: (kind.__module__, kind.__name__, attributes)}


def _put_together(value: Any, optimizer: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_put_together(each, optimizer) for each in value)
    if type(value) is not dict:
        return value
    if _ON_DEVICE in value:
        return value[_ON_DEVICE].to(optimizer.param_groups[0]["params"][0].device)
    if _OBJECT not in value:
        return {key: _put_together(each, optimizer) for key, each in value.items()}
    module, name, attributes = value[_OBJECT]
    if (kind := _find_class(module, name, optimizer)) is None:
        raise InputError(
            f"The optimizer's state holds a {module}.{name}, which is no plain class of this "
            f"{type(optimizer).__name__}'s package. Use the optimizer that made that state."
        )
    made: object = object.__new__(kind)
    object.__getattribute__(made, "__dict__").update(_put_together(attributes, optimizer))
    return made


def _find_class(module: str, name: str, optimizer: Any) -> type | None:
    """The class of that name, if it is the optimizer's own and its attributes are all its state."""
    packages = {each.__module__.partition(".")[0] for each in type(optimizer).__mro__}
    packages -= {"builtins", "ibsync", "torch"}
    if module.partition(".")[0] not in packages or module not in sys.modules:
        return None
    kind = vars(sys.modules[module]).get(name)
    if not isinstance(kind, type) or kind.__module__ != module:
        return None
    return kind if is_plain_class(kind) else None
