"""The checkpoint of a host: the first process's file, and for a sharded model the others' parts.

Each save has a random id, which is in the first process's file and in the names of the parts. So a
save replaces only that one file, once all parts are on disk, and takes effect whole or not at all.
Cut-off files are written without a meeting, and hold a random id that the host drew at its start.
"""

import contextlib
import glob
import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ibsync.errors import IBSyncError, InputError
from ibsync.library.checkpoint import Checkpoint
from ibsync.library.host.processes import Host
from ibsync.library.host.sharded_state import ShardCodec, holds_shards
from ibsync.library.host.wrap import Wrap

log = logging.getLogger("ibsync")

_ID_KEY = "ibsync.save"
_HOST_KEY = "ibsync.host"
_ID_DIGITS = 12
_START, _SAVE = "IBSync()", "save()"


class HostCheckpoint(Checkpoint):
    """The file of a replicated model, which all processes read and the first one writes."""

    def __init__(self, path: Any, wrap: Wrap, host: Host) -> None:
        self._host = host
        super().__init__(path, wrap.module)

    def load(self) -> dict[str, Any] | None:
        return self._take_place(super().load())

    def _take_place(self, saved: dict[str, Any] | None) -> dict[str, Any] | None:
        """All processes take the job's place from the first one's file."""
        place = {key: saved[key] for key in ("sync", "schedules") if saved and key in saved}
        place = self._ask_first(_START, place)
        return (saved or {}) | place if place else None

    def _ask_first(self, point: str, own: Any) -> Any:
        return self._host.meet(point, own, lambda values: values[0])


class ShardedCheckpoint(HostCheckpoint):
    """The files of a sharded model, one for each process."""

    def __init__(self, path: Any, wrap: Wrap, host: Host) -> None:
        super().__init__(path, wrap, host)
        self._codec, self._first_path = ShardCodec(wrap), self.path
        if not host.is_first:
            self.path = self.path.with_stem(f"{self.path.stem}.shard-{host.index}")
        self._id = ""  # Of the save that is being read or written.
        self._host_id = self._ask_first(_START, secrets.token_hex(_ID_DIGITS // 2))
        self._has_chosen = False
        self._is_awaited = False  # The others are saving too, and have yet to hear of this part.

    def load(self) -> dict[str, Any] | None:
        """On a shared disk another host may save meanwhile. Then this one reads again."""
        while True:
            self._id, self._has_chosen = self._ask_first(_START, self._read_id()), False
            saved = error = None
            try:
                saved = Checkpoint.load(self)
            except InputError as raised:
                if not self._has_chosen:
                    raise
                error = raised
            is_sound = not error and (saved or {}).get(_ID_KEY, self._id) == self._id
            if self._host.meet(_START, is_sound, self._is_read):
                break
        if error:
            raise error
        return self._take_place(saved)

    def save(self, rest: Mapping[str, Any], cut_off_rank: int | None = None) -> Path:
        """A process that is cut off waits for no other. Its file counts if all have written one."""
        if cut_off_rank is not None:
            return super().save({**rest, _HOST_KEY: self._host_id}, cut_off_rank)
        self._id = self._ask_first(_SAVE, secrets.token_hex(_ID_DIGITS // 2))
        self._is_awaited = True
        try:
            super().save({**rest, _ID_KEY: self._id})
        finally:
            if self._is_awaited:
                self._commit(None)
        return self._own_file

    @property
    def _own_file(self) -> Path:
        path = self.path
        return path if self._host.is_first else path.with_stem(f"{path.stem}.{self._id}")

    def _is_read(self, are_sound: list[bool]) -> bool:
        return all(are_sound) or self._read_id() == self._id

    def _read_id(self) -> str:
        """In the first process: that of the last save. `load` tells why a file cannot be read."""
        if self._host.is_first:
            with contextlib.suppress(Exception):
                saved = torch.load(self.path, "cpu", weights_only=True, mmap=True)
                return bytes.fromhex(saved[_ID_KEY]).hex()
        return ""

    def _publish(self, draft: Path, path: Path) -> None:
        if not self._is_awaited:
            super()._publish(draft, path)
            return
        if not self._host.is_first:
            super()._publish(draft, self._own_file)
            _sync_folder(path.parent)
        if (replaced_ns := self._commit(draft)) is None:
            if not self._host.is_first:
                self._own_file.unlink(missing_ok=True)
            raise IBSyncError(
                f"The checkpoint {self._first_path} is left as it was, since a process of this "
                "host cannot write its part."
            )
        for part in self._list_parts():  # A newer one is of a save that another host is making.
            with contextlib.suppress(OSError):
                if part != self._own_file and part.stat().st_mtime_ns <= replaced_ns:
                    part.unlink()

    def _commit(self, draft: Path | None) -> int | None:
        """If all have a draft, publish the first one's. Return the time of the file it replaced."""

        def commit(are_written: list[bool]) -> int | None:
            if not (draft and all(are_written)):
                return None
            try:
                replaced_ns = self.path.stat().st_mtime_ns if self.path.exists() else 0
                draft.touch()  # So that it is no older than its parts.
                draft.replace(self.path)
            except OSError:
                return None
            _sync_folder(self.path.parent)
            return replaced_ns

        self._is_awaited = False
        replaced_ns: int | None = self._host.meet(_SAVE, draft is not None, commit)
        return replaced_ns

    def _list_parts(self) -> list[Path]:
        stem, suffix = glob.escape(self.path.stem), glob.escape(self.path.suffix)
        pattern = f"{stem}.{'[0-9a-f]' * _ID_DIGITS}{suffix}"
        return [] if self._host.is_first else list(self.path.parent.glob(pattern))

    def _choose(self, progress: Mapping[Path, tuple[int, int, int]]) -> Path | None:
        """This process's file of the most advanced save of which all have theirs."""
        cut_off = {path: each for path, each in progress.items() if path != self.path}
        files = {_name_cut_off(path, each): path for path, each in cut_off.items()}
        if self._own_file.exists():
            files[self._id] = self._own_file

        def choose(names: list[list[str]]) -> list[Any]:
            lacking = [index for index, each in enumerate(names) if self._id not in each]
            common = [name for name in files if all(name in each for each in names)]
            best = max(common, key=lambda name: progress.get(files[name], ()), default=None)
            if partial := set().union(*names) - {*common, self._id}:
                log.warning(
                    "Some cut-off files of %s are not used, since not all processes of this host "
                    "have their part: %s",
                    *(self._first_path, "; ".join(sorted(partial))),
                )
            return [best, lacking[0] if lacking and self._id in files else None]

        best, lacking = self._host.meet(_START, list(files), choose)
        self._has_chosen = True
        if lacking is not None:
            raise InputError(
                f"Process {lacking} of this host has no file of the checkpoint {self._first_path}. "
                "Start as many processes as when it was saved, with the files that were beside "
                "it, or move it away to start without it."
            )
        return None if best is None else files[best]

    def _weights(self) -> Any:
        return self._codec.encode(super()._weights())

    def _load_weights(self, saved: Mapping[str, Tensor]) -> None:
        super()._load_weights(self._codec.decode(saved) if holds_shards(saved) else saved)


def _name_cut_off(path: Path, progress: tuple[int, int, int]) -> str:
    """The same for the parts of one host's save, and for no others."""
    run, _, steps = progress  # The processes may have been in different views.
    rank, host = path.name.rpartition(".cut-off-")[2].partition(".")[0], None
    with contextlib.suppress(OSError):  # Another host's save may have deleted it.
        host = torch.load(path, "cpu", weights_only=True, mmap=True).get(_HOST_KEY)
    return f"rank {rank} (host {host or 'unknown'}), run {run}, step {steps}"


def _sync_folder(folder: Path) -> None:
    """Put a rename on disk before the next step. Some file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
