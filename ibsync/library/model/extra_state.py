"""Modules' extra state as plain data, which can be sent without pickle.

An object goes as its attributes, and nothing names its class: the receiver puts them into a copy of
the object that its own state has in that place. Functions stay the receiver's own.
"""

import copy
import enum
import functools
import io
import logging
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import nn

from ibsync.library.model.serialization import find_unsendable

log = logging.getLogger("ibsync")

_Part = tuple[str, Any]  # A kind, and its data.


def export(modules: Mapping[str, nn.Module]) -> dict[str, _Part]:
    """The states of those modules that have one, by the same keys."""
    return {
        key: take_apart(module.get_extra_state())
        for key, module in modules.items()
        if type(module).get_extra_state is not nn.Module.get_extra_state
        and type(module).set_extra_state is not nn.Module.set_extra_state
    }


def load(modules: Mapping[str, nn.Module], exported: Mapping[str, _Part]) -> None:
    for key in exported.keys() & modules.keys():
        module = modules[key]
        module.set_extra_state(put_together(exported[key], module.get_extra_state(), key))


def take_apart(value: Any, holders: frozenset[int] = frozenset()) -> _Part:
    """`holders` are the objects that hold it, to which it may lead back."""
    if not find_unsendable(value):
        return "plain", value
    if callable(value) or id(value) in holders:
        return "own", None
    holders |= {id(value)}
    if isinstance(value, dict) and not find_unsendable(list(value)):
        return "dict", {key: take_apart(each, holders) for key, each in value.items()}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return kind, [take_apart(each, holders) for each in value]
    if isinstance(value, enum.Enum):
        return "enum", value.name
    if isinstance(value, io.BytesIO):
        return "file", np.frombuffer(value.getvalue(), np.uint8)
    if _is_only_attributes(value):
        return "object", take_apart(vars(value), holders)
    return "own", type(value).__name__


def find_hidden(part: _Part) -> str:
    """The type of an object in it whose state could not be taken, or "" if there is none."""
    kind, data = part
    if kind == "own":
        return data or ""
    if kind == "object":
        return find_hidden(data)
    inner = data.values() if kind == "dict" else data if kind in ("list", "tuple") else ()
    return next(filter(None, map(find_hidden, inner)), "")


def put_together(part: _Part, own: Any, key: str) -> Any:
    """`own` is this rank's value in that place, of the module that `key` names."""
    kind, data = part
    if kind == "plain":
        return data
    if kind == "dict":
        own = copy.copy(own) if isinstance(own, dict) else {}
        find = own.__getitem__ if getattr(own, "default_factory", None) else own.get
        values = {name: put_together(each, find(name), key) for name, each in data.items()}
        own.clear()
        own.update(values)
        return own
    if kind in ("list", "tuple"):
        owns = dict(enumerate(own if isinstance(own, list | tuple) else ()))
        items = [put_together(each, owns.get(place), key) for place, each in enumerate(data)]
        return items if kind == "list" else getattr(own, "_make", tuple)(items)
    if kind == "enum" and isinstance(own, enum.Enum) and data in type(own).__members__:
        return type(own)[data]
    if kind == "file":
        return io.BytesIO(data.tobytes())
    if kind == "object" and _is_only_attributes(own):
        vars(made := copy.copy(own)).update(put_together(data, vars(own), key))
        return made
    if data is not None:
        _warn_once(key, data if kind == "own" else f"new {kind}")
    return own


def _is_only_attributes(value: object) -> bool:
    is_plain = type(value).__reduce__ is object.__reduce__ or isinstance(value, SimpleNamespace)
    return is_plain and hasattr(value, "__dict__")


@functools.cache
def _warn_once(key: str, kind: str) -> None:
    log.warning(
        "The extra state of %s holds a %s, which only pickle could send, so this rank keeps its "
        "own. Return its values from get_extra_state, as tensors, numbers, text, lists and dicts",
        *(repr(key.rstrip(".")) if key else "the model", kind),
    )
