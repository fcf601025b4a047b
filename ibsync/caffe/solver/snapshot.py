"""The names and lifetimes of snapshot files. Needs no torch.

A file appears under its name only when it is whole, and the weights appear before the state that
names them. So after a crash at any moment, every state on disk has its weights. If the crash
came between the two renames, `mend` does the second.
"""

import contextlib
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from ibsync.caffe.solver import snapshot_order
from ibsync.caffe.solver.snapshot_order import Run
from ibsync.errors import IBSyncError, InputError

_STAGED = re.compile(r"\.(.*_iter_\d+\.(?:caffemodel|solverstate)(?:\.h5)?)\.(\d{1,9})")


class Paths(NamedTuple):
    """The two files of a snapshot."""

    model: Path
    state: Path


class _Found(NamedTuple):
    paths: Paths
    iteration: int
    is_emergency: bool


def paths(prefix: str, iteration: int, *, hdf5: bool = False) -> Paths:
    """Return the names that Caffe gives a snapshot's files."""
    stem, suffix = f"{prefix}_iter_{iteration}", ".h5" if hdf5 else ""
    return Paths(Path(f"{stem}.caffemodel{suffix}"), Path(f"{stem}.solverstate{suffix}"))


def emergency_prefix(prefix: str, rank: int) -> str:
    """Return the prefix of what a failing rank writes, which replaces no other rank's files."""
    return f"{prefix}_emergency_rank{rank}"


def diverged_prefix(prefix: str, rank: int) -> str:
    """Return the prefix of a rank's last finite weights. `find_latest` and `prune` pass it by."""
    return f"{prefix}_diverged_rank{rank}"


def begin_run(prefix: str, run_id: int | None = None, least_number: int = 1) -> Run:
    """Number a run above the others in this folder. Give the id of one that has begun elsewhere."""
    run = Run(secrets.randbits(63) if run_id is None else run_id, least_number, 0)
    with contextlib.suppress(OSError):  # Only rank 0 has to be able to use the folder.
        for state, found in _list(prefix).items():
            if (order := snapshot_order.read(state)) is None:
                run.unordered_below = max(run.unordered_below, found.iteration + 1)
            elif order.run_id != run.id:
                run.number = max(run.number, order.run_number + 1)
    return run


def check_writable(prefix: str) -> None:
    """Make the snapshots' folder if need be, and prove that a file can be written there."""
    longest = paths(prefix, 2**31, hdf5=True).state
    try:
        longest.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=longest.parent, prefix=f".{longest.name}") as probe:
            probe.write(bytes(4096))
            probe.flush()
    except OSError as error:
        reason = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(
            f'Snapshots with the prefix "{prefix}" cannot be written in {longest.parent}: '
            f"{reason}. Change snapshot_prefix, as with --set snapshot_prefix=PATH."
        ) from None


def find_latest(prefix: str) -> Path | None:
    """Return the latest state that also has its weights."""
    mend(Path(f"{prefix}_iter_").parent)
    found = _list_in_order(prefix)
    return found[-1].paths.state if found else None


def is_finished(prefix: str, max_iter: int) -> bool:
    """Return whether the latest snapshot is a regular one that leaves no iteration to do."""
    found = _list_in_order(prefix)
    return bool(found) and not found[-1].is_emergency and found[-1].iteration >= max_iter


def is_beside(state: Path, prefix: str) -> bool:
    """Return whether a state is in the folder where `find_latest` looks."""
    return state.parent == paths(prefix, 0).state.parent


def mend(folder: Path) -> None:
    """Give its name to each staged state whose weights already have theirs."""
    for state, name, _ in _staged_in(folder):
        stem, is_state, rest = state.name.rpartition(".solverstate")
        if is_state and not state.with_name(f"{stem}.caffemodel{rest}").exists():
            with contextlib.suppress(OSError):
                state.replace(folder / name)


def prune(prefix: str, keep: int, written: Paths | None = None) -> None:
    """Delete what is earlier than the last `keep` regular snapshots, but never `written`."""
    found = _list_in_order(prefix)
    regular = [index for index, each in enumerate(found) if not each.is_emergency]
    if len(regular) < keep:
        return
    for each in found[: regular[-keep]]:
        for path in reversed(each.paths) if each.paths != written else ():
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                raise IBSyncError(f"{path} cannot be deleted: {error.strerror}.") from None


@contextlib.contextmanager
def staging(final: Paths, run: Run) -> Iterator[Paths]:
    """Yield two temporary paths. If both get written, they durably become the final ones."""
    staged = Paths(*(path.with_name(f".{path.name}.{os.getpid()}") for path in final))
    try:
        final.state.parent.mkdir(parents=True, exist_ok=True)
        _clear_leftovers(final.state)
        yield staged
        for path in staged:
            _sync(path)
        other = snapshot_order.read(final.state)
        if other is not None and other.run_id == run.id and other.epoch > run.epoch:
            raise IBSyncError(
                f"The snapshot {final.model} is not written, as the job has gone on without this "
                "rank and has written its own."
            )
        staged.model.replace(final.model)
        with contextlib.suppress(FileNotFoundError):  # Another job in this folder ran `mend`.
            staged.state.replace(final.state)
        with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
            _sync(final.state.parent)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise IBSyncError(
            f"The snapshot {final.model} cannot be written: {reason}. Earlier snapshots are intact."
        ) from None
    finally:
        for path in reversed(staged):  # A state alone would be taken for a whole one.
            with contextlib.suppress(OSError):
                path.unlink()


def _clear_leftovers(state: Path) -> None:
    """Delete what killed writers left of snapshots with the same prefix."""
    mend(state.parent)
    stem = state.name.rpartition("_iter_")[0]
    for path, name, process_id in sorted(_staged_in(state.parent), reverse=True):
        if name.rpartition("_iter_")[0] == stem and not psutil.pid_exists(process_id):
            with contextlib.suppress(OSError):
                path.unlink()


def _staged_in(folder: Path) -> Iterator[tuple[Path, str, int]]:
    """Yield each staged file, with its final name and its writer."""
    with contextlib.suppress(OSError):
        for path in list(folder.iterdir()):
            if match := _STAGED.fullmatch(path.name):
                yield path, match[1], int(match[2])


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _list_in_order(prefix: str) -> list[_Found]:
    found = _list(prefix)
    iterations = {state: each.iteration for state, each in found.items()}
    return [found[state] for state in snapshot_order.sort(iterations)]


def _list(prefix: str) -> dict[Path, _Found]:
    """Return the whole pairs, by their states."""
    start = Path(f"{prefix}_iter_")
    stem = re.escape(start.name.removesuffix("_iter_"))
    pattern = re.compile(
        rf"{stem}(_emergency_rank\d+)?_iter_(0|[1-9]\d{{0,9}})\.solverstate(\.h5)?"
    )
    found = {}
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for path in start.parent.iterdir():
            if match := pattern.fullmatch(path.name):
                pair = paths(prefix + (match[1] or ""), int(match[2]), hdf5=bool(match[3]))
                with contextlib.suppress(FileNotFoundError):  # Another rank may be pruning.
                    if all(each.is_file() and each.stat().st_size for each in pair):
                        found[pair.state] = _Found(pair, int(match[2]), bool(match[1]))
    return found
