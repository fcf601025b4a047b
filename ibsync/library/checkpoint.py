"""The file of `IBSync(checkpoint=)`, and those that ranks write beside it when they are cut off."""

import contextlib
import glob
import logging
import os
import pickle
import secrets
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ibsync.errors import IBSyncError, InputError
from ibsync.library.model import extra_state, inventory, serialization
from ibsync.library.saved_state import progress_of, read_state

log = logging.getLogger("ibsync")

_PACKED = "ibsync.packed"  # The key of a value that `torch.load` would refuse as it is.
_APART = "ibsync.extra_state"  # That of a module's extra state which holds objects.


class Checkpoint:
    """Reads and writes a dict of `model`, `optimizer`, `sync`, `schedules` and other objects."""

    def __init__(self, path: object, model: Any) -> None:
        if not isinstance(path, str | os.PathLike) or not Path(path).name or Path(path).is_dir():
            raise InputError(f"checkpoint is {path!r}; it must be the path of a file.")
        self.path = Path(path).absolute()
        self._model = torch.from_numpy(model) if isinstance(model, np.ndarray) else model
        self._reshaped: list[tuple[nn.Module, str, Tensor]] = []
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._draft_of(self.path)
            draft.touch()
            draft.unlink()
        except OSError as error:
            raise InputError(
                f"The checkpoint {self.path} cannot be written: {error.strerror}. Any rank may "
                "come to lead, so give each a folder that it can write."
            ) from None

    def load(self) -> dict[str, Any] | None:
        """Put the most advanced file's weights into the model, and return the rest of it.

        Buffers of another form than the script has given them wait for `end_load`, since ranks
        must come to the job with like models.
        """
        if isinstance(self._model, nn.Module):
            self._stored_weights()  # What cannot be saved is to be refused now.
        paths = [*filter(Path.exists, [self.path]), *self._cut_off_files()]
        if self._failed_path.exists():
            log.warning(
                "%s is of a loop that raised an error, and is not resumed from. If its weights are "
                "sound and newer, rename it to %s and start again. Otherwise delete it",
                *(self._failed_path, self.path.name),
            )
        if not (path := self._choose({each: _read_progress(each) for each in paths})):
            return None
        saved = _read(path, mmap=False)
        try:
            weights = saved.pop("model")
            weights.update(_from_stored(weights))  # In place, as it has attributes too.
            with self._keeping_forms():
                self._load_weights(self._with_objects(weights))
        except (RuntimeError, KeyError, TypeError, AttributeError) as error:
            cause = " ".join(str(error).split())
            raise InputError(
                f"The checkpoint {path} is of another model: {cause[:300]} Name another file."
            ) from None
        log.info("Read %s, at step %d", path, saved["sync"]["steps"])
        return dict(_from_stored(saved))

    def end_load(self, *, is_used: bool) -> None:
        """The rank has entered a job, which has started from this file if it `is_used`."""
        while self._reshaped:
            module, key, buffer = self._reshaped.pop()
            if is_used:
                module._buffers[key] = buffer

    def save(self, rest: Mapping[str, Any], cut_off_rank: int | None = None) -> Path:
        """Replace the file whole or not at all. A rank that is cut off has a file of its own."""
        path = self.path
        if cut_off_rank is not None:
            path = path.with_name(f"{path.stem}.cut-off-{cut_off_rank}{path.suffix}")
        self._write_whole(path, rest)
        if cut_off_rank is None:
            self._delete_older_than(progress_of(rest["sync"]))
        return path

    def save_failed(self, rest: Mapping[str, Any]) -> Path | None:
        """Write a file that no job resumes from by itself, unless a parameter is not finite."""
        model = self._model
        parameters = (
            model.parameters() if isinstance(model, nn.Module) else self._weights().values()
        )
        if not all(each.isfinite().all() for each in parameters):
            return None
        self._write_whole(self._failed_path, rest)
        return self._failed_path

    @property
    def _failed_path(self) -> Path:
        return self.path.with_name(f"{self.path.stem}.failed{self.path.suffix}")

    def _write_whole(self, path: Path, rest: Mapping[str, Any]) -> None:
        draft = self._draft_of(path)
        try:
            with draft.open("wb") as file:
                torch.save({"model": self._stored_weights(), **_to_stored(rest)}, file)
                file.flush()
                os.fsync(file.fileno())
            self._publish(draft, path)
        except (OSError, RuntimeError) as error:
            cause = getattr(error.__context__ or error, "strerror", None) or "the write failed"
            raise IBSyncError(
                f"The checkpoint {path} cannot be written: {cause}. The earlier one is intact."
            ) from None
        finally:
            draft.unlink(missing_ok=True)

    def _choose(self, progress: Mapping[Path, tuple[int, int, int]]) -> Path | None:
        return max(progress, key=progress.__getitem__, default=None)

    def _publish(self, draft: Path, path: Path) -> None:
        draft.replace(path)

    def _stored_weights(self) -> dict[str, Any]:
        weights = self._weights()
        for name, value in weights.items():
            try:
                is_extra = name.endswith("_extra_state")
                weights[name] = _to_stored(_without_objects(value) if is_extra else value)
            except TypeError as error:
                raise InputError(
                    f"{name} holds a {error}, which only pickle could save in a checkpoint. Keep "
                    "it to tensors, arrays, numbers, text, lists, sets and dicts."
                ) from None
        return weights

    def _with_objects(self, saved: dict[str, Any]) -> dict[str, Any]:
        if not (names := [name for name in saved if name.endswith("_extra_state")]):
            return saved
        own, classes = self._weights(), {type(each) for each in self._modules()}
        for name in own.keys() & names:
            is_apart = isinstance(value := saved[name], dict) and _APART in value
            part = value[_APART] if is_apart else extra_state.take_apart(value)
            try:
                saved[name] = extra_state.put_together(part, own[name], classes)
            except extra_state.UnknownClassError as error:
                raise InputError(
                    f"The checkpoint's {name} holds a {error}, and the model has none yet to put "
                    "its values in. Make one when the model is made, or import that class by name "
                    "in the model's source file."
                ) from None
        return saved

    def _modules(self) -> Iterable[nn.Module]:
        return self._model.modules() if isinstance(self._model, nn.Module) else ()

    @contextlib.contextmanager
    def _keeping_forms(self) -> Iterator[None]:
        before = {
            (module, key): buffer.clone()
            for module in self._modules()
            for key, buffer in module._buffers.items()
            if buffer is not None and key not in module._non_persistent_buffers_set
        }
        self._reshaped.clear()
        yield
        for (module, key), old in before.items():
            new = module._buffers.get(key)
            if new is not None and _form_of(new) != _form_of(old):
                self._reshaped.append((module, key, new))
                module._buffers[key] = old

    def _weights(self) -> dict[str, Any]:
        if isinstance(self._model, nn.Module):
            return getattr(self._model, "_orig_mod", self._model).state_dict()
        return {name: each.detach() for name, each in inventory.name_tensors(self._model).items()}

    def _load_weights(self, saved: Mapping[str, Tensor]) -> None:
        if isinstance(self._model, nn.Module):
            plain = {key.removeprefix("_orig_mod."): each for key, each in saved.items()}
            is_plain = plain.keys() == saved.keys()  # Then its metadata still fits.
            getattr(self._model, "_orig_mod", self._model).load_state_dict(
                saved if is_plain else plain
            )
            return
        weights = self._weights()
        if {k: v.shape for k, v in weights.items()} != {k: v.shape for k, v in saved.items()}:
            raise RuntimeError("Its tensors have other names or shapes.")
        for name, each in weights.items():
            each.copy_(saved[name])

    def _cut_off_files(self) -> Iterator[Path]:
        stem, suffix = glob.escape(self.path.stem), glob.escape(self.path.suffix)
        return self.path.parent.glob(f"{stem}.cut-off-[0-9]*{suffix}")

    def _delete_older_than(self, progress: tuple[int, int, int]) -> None:
        for path in self._cut_off_files():
            try:
                if _read_progress(path) <= progress:
                    path.unlink(missing_ok=True)
            except (InputError, OSError) as error:
                log.warning("%s is left as it is: %s", path, error)

    def _draft_of(self, path: Path) -> Path:
        return path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")


def _read_progress(path: Path) -> tuple[int, int, int]:
    return progress_of(_read(path, mmap=True)["sync"])


def _read(path: Path, *, mmap: bool) -> dict[str, Any]:
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=mmap)
    except (
        OSError,
        RuntimeError,
        EOFError,
        ValueError,
        LookupError,
        pickle.UnpicklingError,
    ) as error:
        cause = (
            getattr(error, "strerror", None) or "it is damaged, or holds objects that need pickle"
        )
        raise InputError(
            f"The checkpoint {path} cannot be read: {cause}. Move it away to start without it."
        ) from None
    if not isinstance(saved, dict) or not {"model", "sync"} <= saved.keys():
        raise InputError(
            f"{path} is no checkpoint of IBSync, and would be overwritten. Load its weights "
            "yourself, and give checkpoint= another name."
        )
    return saved | {"sync": read_state(saved["sync"])}


def _form_of(buffer: Tensor) -> object:
    """Only finite ones are merged, and an observer's are infinite until it has seen data."""
    return (
        buffer.shape,
        buffer.dtype,
        buffer.layout == torch.strided and inventory.can_merge(buffer),
    )


def _without_objects(state: Any) -> Any:
    if hidden := extra_state.find_hidden(part := extra_state.take_apart(state)):
        raise TypeError(hidden)
    return state if part[0] == "plain" else {_APART: part}


def _to_stored(value: Any) -> Any:
    """The value in those types alone that can be read without running any code."""
    if isinstance(value, Mapping) and not isinstance(value, Counter | defaultdict):
        return {key: _to_stored(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_to_stored, value))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, Tensor | torch.dtype | int | float | str | None):
        return value
    return {_PACKED: torch.frombuffer(bytearray(serialization.pack(value)), dtype=torch.uint8)}


def _from_stored(value: Any) -> Any:
    if isinstance(value, dict) and _PACKED in value:
        return serialization.unpack(value[_PACKED].numpy().tobytes())
    if isinstance(value, dict):
        return {key: _from_stored(each) for key, each in value.items()}
    return type(value)(map(_from_stored, value)) if type(value) in (list, tuple) else value
