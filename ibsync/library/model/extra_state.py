"""Modules' extra state as plain data, which can be sent without pickle.

An object goes as its attributes and the name of its class. The receiver puts them into a copy of
the object that its own state has in that place, or beside it. Where it has none yet, it takes the
class of that name from the source files of the object's holders, and imports nothing. Functions
stay the receiver's own.
"""

import argparse
import collections
import contextlib
import copy
import enum
import functools
import inspect
import io
import itertools
import logging
import random
import sys
from collections.abc import Iterable, Mapping
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ibsync.library.model.serialization import find_unsendable, is_plain_class

log = logging.getLogger("ibsync")

_Part = tuple[str, str, Any]  # A kind, the name of a class, and the data.
_ABSENT = object()  # The receiver's state has no such place.
_STANDARD = dict, list, tuple, collections.OrderedDict, SimpleNamespace, argparse.Namespace
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator


class UnknownClassError(Exception):
    """The receiver can make no object of the class that this names."""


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
        module, part = modules[key], exported[key]
        try:
            state = put_together(part, module.get_extra_state(), [type(module)])
        except UnknownClassError as error:
            _warn_once(key, str(error))
            continue
        module.set_extra_state(state)
        if hidden := find_hidden(part):
            _warn_once(key, hidden)


def take_apart(value: Any, holders: frozenset[int] = frozenset()) -> _Part:
    """`holders` are the objects that hold it, to which it may lead back."""
    if not find_unsendable(value) and not _has_custom_dict(value):
        return "plain", "", value
    name = type(value).__name__
    if id(value) in holders or _is_function(value):
        return "own", name, None
    holders |= {id(value)}
    if isinstance(value, dict) and not find_unsendable(list(value)):
        return "dict", name, {key: take_apart(each, holders) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return "sequence", name, [take_apart(each, holders) for each in value]
    if isinstance(value, enum.Enum):
        return "enum", name, value.name
    if isinstance(value, io.BytesIO):
        return "file", name, np.frombuffer(value.getvalue(), np.uint8)
    if isinstance(value, nn.Module):
        return "module", name, take_apart(dict(value.state_dict()), holders)
    if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        return "generator", name, _get_random_state(value)
    if _is_only_attributes(value):
        return "object", name, take_apart(_get_attributes(value), holders)
    return "hidden", name, None


def find_hidden(part: _Part) -> str:
    """The type of an object in it whose state could not be taken, or "" if there is none."""
    kind, name, data = part
    if kind in ("object", "module"):
        return find_hidden(data)
    inner = data.values() if kind == "dict" else data if kind == "sequence" else ()
    return name if kind == "hidden" else next(filter(None, map(find_hidden, inner)), "")


def put_together(part: _Part, own: Any, holders: Iterable[type]) -> Any:
    """`own` is this rank's value in that place, and `holders` are the classes of what holds it."""
    kind, name, data = part
    if kind == "plain":
        return _place_like(data, own)
    if kind == "file":
        return io.BytesIO(data.tobytes())
    if kind in ("own", "hidden") and own is not _ABSENT:
        return own
    is_alike = type(own).__name__ == name
    if kind == "generator":
        made = copy.deepcopy(own) if is_alike else _make_generator(name, data)
        _set_random_state(made, data)
        return made
    form: Any = type(own) if is_alike else _find_class(name, holders)
    own, holders = own if is_alike else _ABSENT, [form, *holders]
    if kind == "dict" and issubclass(form, dict):
        return _fill_dict(data, own if is_alike else _make_dict(form), holders)
    if kind == "sequence" and issubclass(form, list | tuple):
        pairs = zip(data, _extend(own if is_alike else ()), strict=False)
        items = [put_together(each, mine, holders) for each, mine in pairs]
        return getattr(form, "_make", list if issubclass(form, list) else tuple)(items)
    if kind == "enum" and data in getattr(form, "__members__", ()):
        return form[data]
    if kind == "module" and isinstance(own, nn.Module):
        own.load_state_dict(put_together(data, dict(own.state_dict()), holders))
        return own
    if kind == "object" and (
        is_alike or form is SimpleNamespace or is_plain_class(form, slots=True)
    ):
        made = copy.copy(own) if is_alike else form.__new__(form)
        _set_attributes(made, put_together(data, _get_attributes(made), holders))
        return made
    raise UnknownClassError(name)


def _get_attributes(value: Any) -> dict[str, Any]:
    slots = (name for name in _list_slots(type(value)) if hasattr(value, name))
    return {name: getattr(value, name) for name in slots} | getattr(value, "__dict__", {})


def _set_attributes(value: Any, attributes: Mapping[str, Any]) -> None:
    slots, others = _list_slots(type(value)), getattr(value, "__dict__", {})
    others.clear()
    others.update({name: each for name, each in attributes.items() if name not in slots})
    for name in attributes.keys() & slots:
        object.__setattr__(value, name, attributes[name])


def _list_slots(kind: type) -> set[str]:
    members = (vars(each).items() for each in kind.__mro__ if "__slots__" in vars(each))
    return {name for items in members for name, each in items if type(each) is MemberDescriptorType}


def _get_random_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _make_generator(name: str, state: Any) -> Any:
    """NumPy's and torch's have one name, and differ in their states."""
    if name == "Generator" and isinstance(state, dict):
        bits = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}
        if state["bit_generator"] in bits:
            return np.random.Generator(bits[state["bit_generator"]]())
    elif name == "Generator" and state.shape == torch.Generator().get_state().shape:
        return torch.Generator()  # A GPU's has a shorter state.
    elif name in ("Random", "RandomState"):
        return random.Random() if name == "Random" else np.random.RandomState()
    raise UnknownClassError(name)


def _set_random_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _place_like(value: Any, own: Any) -> Any:
    """Plain data, with its tensors on the devices of this rank's."""
    if isinstance(value, Tensor) and isinstance(own, Tensor):
        return value.to(own.device)
    if isinstance(value, dict) and isinstance(own, dict):
        made = type(own)() if type(own) is collections.OrderedDict else copy.copy(value)
        for key, each in value.items():
            made[key] = _place_like(each, own.get(key))
        return made
    if type(value) in (list, tuple) and type(own) is type(value):
        return type(value)(map(_place_like, value, _extend(own)))
    return value


def _extend(own: list[Any] | tuple[Any, ...]) -> Iterable[Any]:
    """This rank's items, and then its last as the pattern for any more."""
    return itertools.chain(own, itertools.repeat(own[-1] if own else _ABSENT))


def _make_dict(form: type) -> Any:
    if not issubclass(form, collections.defaultdict):  # Its default is a function.
        with contextlib.suppress(TypeError):
            return form()
    raise UnknownClassError(form.__name__)


def _fill_dict(data: Mapping[Any, _Part], own: Any, holders: Iterable[type]) -> Any:
    made, other = copy.copy(own), next(iter(own.values()), _ABSENT)
    if getattr(own, "__dict__", None) is own:  # Its attributes are its items.
        object.__setattr__(made, "__dict__", made)
    has_default = isinstance(made, collections.defaultdict) and made.default_factory
    values = {}
    for key, part in data.items():
        is_like_other = type(other).__name__ == part[1] and part[0] not in ("own", "module")
        mine = made[key] if has_default or key in made else other if is_like_other else _ABSENT
        values[key] = put_together(part, mine, holders)
    made.clear()
    for key, value in values.items():
        made[key] = value
    return made


def _find_class(name: str, holders: Iterable[type]) -> type:
    modules = {base.__module__ for each in holders for base in each.__mro__}
    others = {"torch", *sys.stdlib_module_names} - {"__main__"}
    sources = (sys.modules.get(each) for each in modules if each.partition(".")[0] not in others)
    named = (vars(each).get(name) for each in sources if each)
    for each in itertools.chain(_STANDARD, named):
        if isinstance(each, type) and each.__name__ == name:
            return each
    raise UnknownClassError(name)


def _has_custom_dict(value: object) -> bool:
    """Whether it holds a dict of a class that plain data would lose."""
    if isinstance(value, dict):
        is_custom = type(value).__module__ not in ("builtins", "collections")
        return is_custom or any(map(_has_custom_dict, value.values()))
    return isinstance(value, list | tuple) and any(map(_has_custom_dict, value))


def _is_function(value: object) -> bool:
    """Whether it is code. An object with `__call__` and attributes is state."""
    has_no_state = inspect.isroutine(value) or inspect.isclass(value)
    return callable(value) and (has_no_state or not _is_only_attributes(value))


def _is_only_attributes(value: object) -> bool:
    is_plain = type(value).__reduce__ is object.__reduce__ or isinstance(value, SimpleNamespace)
    has_only_slots = all("__slots__" in vars(each) for each in type(value).__mro__[:-1])
    return is_plain and (hasattr(value, "__dict__") or has_only_slots)


@functools.cache
def _warn_once(key: str, kind: str) -> None:
    log.warning(
        "The extra state of %s holds a %s, which only pickle could send, so this rank keeps its "
        "own. Return its values from get_extra_state, as tensors, numbers, text, lists and dicts",
        *(repr(key.rstrip(".")) if key else "the model", kind),
    )
