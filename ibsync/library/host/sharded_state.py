"""States with DTensors in them, as they go to joiners and checkpoints: a part for each process."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ibsync.errors import InputError
from ibsync.library.host.share import to_local
from ibsync.library.host.wrap import Wrap, is_shard
from ibsync.library.model.instances import find_instances
from ibsync.library.user_state import UserState

_SHARD = "ibsync.shard"  # The key of a DTensor's local values, beside its layout.
_FSDP_PARAMETERS = "torch.distributed.fsdp._fully_shard._fsdp_param"
_reading = threading.RLock()


class ShardCodec:
    """Turns the DTensors in nested values into plain tensors and back."""

    def __init__(self, wrap: Wrap) -> None:
        shards = filter(is_shard, wrap.module.parameters())
        self._examples = {_name_layout(each): each for each in shards}

    def encode(self, value: Any) -> Any:
        def plain(each: Any) -> Any:
            forms = {"shape": list(each.shape), "stride": list(each.stride())}
            return {_SHARD: to_local(each.detach()), "layout": _name_layout(each), **forms}

        with torch.no_grad():
            return _convert_each(value, is_shard, plain)

    def decode(self, value: Any) -> Any:
        def sharded(each: Any) -> Any:
            like: Any = self._examples.get(each["layout"])
            if like is None:
                raise InputError(
                    f"The state holds a tensor that is {each['layout']}, and the model none. "
                    "Start as many processes in each host as when it was saved, or convert it "
                    "with torch.distributed.checkpoint."
                )
            forms = {"shape": torch.Size(each["shape"]), "stride": tuple(each["stride"])}
            return type(like).from_local(each[_SHARD], like.device_mesh, like.placements, **forms)

        return _convert_each(value, _is_encoded, sharded)


def holds_shards(encoded: Any) -> bool:
    found: list[Any] = []
    _convert_each(encoded, _is_encoded, found.append)
    return bool(found)


def without_shards(encoded: Any) -> Any:
    """An encoded state with only a mark in the place of each shard."""
    return _convert_each(encoded, _is_encoded, lambda _: {_SHARD: None})


def with_shards(marked: Any, own: Any) -> Any:
    """Put this process's shards where a state has marks. If it lacks any, return its own state."""

    def fill(value: Any, source: Any) -> Any:
        if _is_encoded(value):
            return {**source, _SHARD: source[_SHARD]}
        if not holds_shards(value):
            return value
        if isinstance(value, dict):
            return {key: fill(each, source[key]) for key, each in value.items()}
        return type(value)(fill(each, source[index]) for index, each in enumerate(value))

    try:
        return fill(marked, own)
    except (LookupError, TypeError):
        return own


class ShardedUserState(UserState):
    """The user's state, with this process's part of each DTensor."""

    def __init__(self, wrap: Wrap, optimizer: object, objects: Mapping[str, Any] | None) -> None:
        self._codec = ShardCodec(wrap)
        super().__init__(optimizer, objects)

    def encode(self, state: Any) -> Any:
        return self._codec.encode(state)

    def decode(self, state: Any) -> Any:
        return self._codec.decode(state)

    def export_objects(self) -> Any:
        with _reading_shards() if self.objects else contextlib.nullcontext():
            return self._codec.encode(super().export_objects())

    def import_objects(self, states: Mapping[str, Any]) -> None:
        own = self.objects.keys() & states.keys()
        super().import_objects({name: self._codec.decode(states[name]) for name in own})


@contextlib.contextmanager
def _reading_shards() -> Iterator[None]:
    """On this thread, `state_dict` gives FSDP2's shards and leaves its modules as they are.

    FSDP2's own hook reshards them. That frees weights which another thread's forward pass may be
    using, and a process that has done it alone is then alone in the next all-gather.
    """
    fsdp = sys.modules.get(_FSDP_PARAMETERS)
    shards: dict[nn.Module, dict[str, Tensor]] = {}
    for each in find_instances(fsdp.FSDPParam) if fsdp else ():
        if hasattr(each, "sharded_param"):
            place = each._module_info
            modules = [place.module, *place.shared_modules]
            names = [place.param_name, *place.shared_param_names]
            for module, name in zip(modules, names, strict=True):
                shards.setdefault(module, {})[name] = each.sharded_param
    with _reading, contextlib.ExitStack() as restore:
        for module, own in shards.items():
            _divert_state_dict(module, own, restore)
        yield


def _divert_state_dict(
    module: nn.Module, shards: Mapping[str, Tensor], restore: contextlib.ExitStack
) -> None:
    thread, hooks = threading.get_ident(), module._state_dict_pre_hooks
    save: Callable[..., None] = module._save_to_state_dict

    def save_shards(state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        save(state, prefix, keep_vars)
        for name, shard in shards.items() if threading.get_ident() == thread else ():
            if prefix + name in state:
                state[prefix + name] = shard if keep_vars else shard.detach()

    def on_other_threads(hook: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: None if threading.get_ident() == thread else hook(*arguments)

    if "_save_to_state_dict" in vars(module):
        restore.callback(vars(module).update, _save_to_state_dict=save)
    else:
        restore.callback(vars(module).pop, "_save_to_state_dict")
    vars(module)["_save_to_state_dict"] = save_shards
    for key, hook in list(hooks.items()):
        if getattr(hook, "__name__", "") == "to_sharded_hook":
            restore.callback(hooks.__setitem__, key, hook)
            hooks[key] = on_other_threads(hook)


def _name_layout(tensor: Any) -> str:
    mesh = tensor.device_mesh
    return f"placed as {list(tensor.placements)} over {mesh.size()} processes"


def _is_encoded(value: object) -> bool:
    return isinstance(value, dict) and _SHARD in value


def _convert_each(value: Any, matches: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    if matches(value):
        return convert(value)
    if isinstance(value, dict):
        return {key: _convert_each(each, matches, convert) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_convert_each(each, matches, convert) for each in value)
    return value
