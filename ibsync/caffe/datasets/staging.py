"""Makes outputs in a hidden folder and then renames them, so that nobody sees half of one."""

import errno
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb
import psutil

from ibsync.errors import InputError


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yield a temporary folder inside `parent`. Failed writes become one error."""
    prefix = f".partial-{socket.gethostname()}@"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(parent, prefix)
        with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}@", dir=parent) as folder:
            yield Path(folder)
    except (OSError, lmdb.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot write in {parent}: {reason}. Choose a writable folder with enough space."
        ) from error


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """Clears up after runs on this machine that were killed."""
    for folder in parent.glob(f"{prefix}*"):
        pid = folder.name.removeprefix(prefix).partition("@")[0]
        if pid.isdecimal() and not psutil.pid_exists(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)


def publish(staged: Path, destination: Path) -> bool:
    """Move a finished file or folder into place. Return False if a full folder is there."""
    try:
        staged.rename(destination)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True
