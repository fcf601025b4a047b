"""States with DTensors in them, as they go to joiners and checkpoints: a part for each process."""

import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ibsync.errors import IBSyncError, InputError
from ibsync.library.checkpoint import Checkpoint
from ibsync.library.host.processes import Host
from ibsync.library.host.share import to_local
from ibsync.library.host.wrap import Wrap, is_shard
from ibsync.library.user_state import UserState

log = logging.getLogger("ibsync")

_SHARD = "ibsync.shard"  # The key of a DTensor's local values, beside its layout.

_Progress = tuple[int, int, int]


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

    def export_objects(self) -> Any:
        return self._codec.encode(super().export_objects())

    def import_objects(self, states: Mapping[str, Any]) -> None:
        own = self.objects.keys() & states.keys()
        super().import_objects({name: self._codec.decode(states[name]) for name in own})

    def export_optimizers(self) -> Any:
        return self._codec.encode(super().export_optimizers())

    def import_optimizers(self, states: list[Any]) -> None:
        super().import_optimizers(self._codec.decode(states))


class HostCheckpoint(Checkpoint):
    """A host's checkpoint. If the model is sharded, each process but the first adds a file."""

    def __init__(self, path: Any, wrap: Wrap, host: Host) -> None:
        self._wrap, self._host, self._codec = wrap, host, ShardCodec(wrap)
        self._is_collective = False  # The other processes are saving too, and wait for this one.
        is_path = isinstance(path, str | os.PathLike) and Path(path).name
        if wrap.is_sharded and not host.is_first and is_path and not Path(path).is_dir():
            path = Path(path).with_stem(f"{Path(path).stem}.shard-{host.index}")
        super().__init__(path, wrap.module)

    def load(self) -> dict[str, Any] | None:
        """All processes take the job's place from the first one's file."""
        if saved := super().load():
            place = {key: saved[key] for key in ("sync", "schedules") if key in saved}
            saved |= self._host.meet("IBSync()", place, lambda places: places[0])
        return saved

    def save(self, rest: Mapping[str, Any], cut_off_rank: int | None = None) -> Path:
        """No file of a sharded model is replaced until all are written."""
        self._is_collective = self._wrap.is_sharded and cut_off_rank is None
        try:
            return super().save(rest, cut_off_rank)
        finally:
            if self._is_collective:
                self._agree_to_publish(False)

    def _publish(self, draft: Path, path: Path) -> None:
        if self._is_collective and not self._agree_to_publish(True):
            raise IBSyncError(
                f"The checkpoint {path} is left as it was, since another process of this host "
                "cannot write its part."
            )
        super()._publish(draft, path)

    def _agree_to_publish(self, is_written: bool) -> bool:
        self._is_collective = False
        return bool(self._host.meet("save()", is_written, all))

    def _choose(self, progress: Mapping[Path, _Progress]) -> Path | None:
        """The most advanced file of which all processes have their part."""
        steps = self._host.meet("IBSync()", [each[-1] for each in progress.values()], list)
        if any(steps) and not all(steps):
            raise InputError(
                f"Process {steps.index([])} of this host has no file of the checkpoint "
                f"{self.path}. Start as many processes as when it was saved, or move its files "
                "away to start without it."
            )
        common = set.intersection(*map(set, steps))
        if progress and not common:
            log.warning(
                "The checkpoint's files are of the steps %s, as the host was ended while it saved",
                ", ".join(str(max(each)) for each in steps),
            )
        whole = {path: each for path, each in progress.items() if each[-1] in common}
        return super()._choose(whole or progress)

    def _weights(self) -> Any:
        weights = super()._weights()
        return self._codec.encode(weights) if self._wrap.is_sharded else weights

    def _load_weights(self, saved: Mapping[str, Tensor]) -> None:
        super()._load_weights(self._codec.decode(saved) if holds_shards(saved) else saved)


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
