"""Keeps a job's descriptors out of forked children, such as a DataLoader's workers.

Linux has no close-on-fork flag, so a descriptor is marked by its I/O signal (F_SETSIG), which has
no effect without O_ASYNC. The mark belongs to the open file: duplicates have it, also those that
native code holds or that came over a socket, and it ends with the last close. So there is no list
to keep up to date. `engine/close_on_fork.h` sets the same mark.

A child puts /dev/null in the place of each marked descriptor. The numbers stay taken, so an object
that still believes it owns one cannot close a file that the child opens later.
"""

import ctypes
import fcntl
import os
import select
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

_T = TypeVar("_T")

_MARK = signal.SIGCONT  # No program asks to be told of I/O by this one.
_VERBS_FILES = ("/dev/infiniband/", "anon_inode:[infinibandevent]")
_CHILD_TIMEOUT_MS = 5000

_lock = threading.RLock()
_owners: weakref.WeakKeyDictionary[Any, Callable[[Any], None] | None] = weakref.WeakKeyDictionary()
_pipes: list[tuple[int, int]] = []  # Of the fork under way. The child closes it when it is done.


def close_on_fork(fd: int) -> int:
    """Mark a descriptor, and return it. Open and mark it in one `blocked` block."""
    fcntl.fcntl(fd, fcntl.F_SETSIG, _MARK)
    return fd


@contextmanager
def blocked() -> Iterator[None]:
    """Make other threads' forks wait until the block ends."""
    with _lock:
        yield


@contextmanager
def marking_verbs() -> Iterator[None]:
    """Mark the RDMA descriptors that the block opens. The libraries do not show them all."""
    with _lock:
        before = _verbs_descriptors()
        try:
            yield
        finally:
            for fd in _verbs_descriptors() - before:
                with suppress(OSError):
                    close_on_fork(fd)


def disown_in_child(owner: _T, disown: Callable[[_T], None] | None = None) -> None:
    """Have a child call `disown(owner)`, and never destroy `owner` or what it holds.

    Native destructors would join threads that the child lacks, and free its parent's queues.
    """
    with _lock:
        _owners[owner] = disown


class Socket(socket.socket):
    """A socket that is marked from its start, as are the connections that it accepts."""

    def __init__(
        self, family: int = -1, type: int = -1, proto: int = -1, fileno: int | None = None
    ) -> None:
        with _lock:
            super().__init__(family, type, proto, fileno)
            close_on_fork(self.fileno())

    def accept(self) -> tuple[socket.socket, Any]:
        """Accept a connection. Forks wait meanwhile, so the socket must be non-blocking."""
        with _lock:
            connection, address = super().accept()
            close_on_fork(connection.fileno())
        return connection, address


def _open_descriptors() -> list[int]:
    """The numbers in use. Some may be closed by the time that they are returned."""
    return [int(each.name) for each in Path("/proc/self/fd").iterdir()]


def _verbs_descriptors() -> set[int]:
    found = set()
    for fd in _open_descriptors():
        with suppress(OSError):
            if str(Path(f"/proc/self/fd/{fd}").readlink()).startswith(_VERBS_FILES):
                found.add(fd)
    return found


def _before_fork() -> None:
    _lock.acquire()
    _pipes.append(os.pipe())


def _after_fork_in_parent() -> None:
    """Wait until the child has let go, so that a port which is closed next is free at once."""
    try:
        if _pipes:
            reader, writer = _pipes.pop()
            os.close(writer)
            try:
                poller = select.poll()
                poller.register(reader)
                poller.poll(_CHILD_TIMEOUT_MS)
            finally:
                os.close(reader)
    finally:
        _lock.release()


def _after_fork_in_child() -> None:
    _lock.release()
    try:
        _replace_marked_descriptors()
    finally:
        for fd in _pipes.pop() if _pipes else ():
            os.close(fd)
    while _owners:
        owner, disown = _owners.popitem()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # A list would be freed at the exit.
        if disown:
            disown(owner)


def _replace_marked_descriptors() -> None:
    null = os.open(os.devnull, os.O_RDONLY)
    for fd in _open_descriptors():
        with suppress(OSError):
            if fcntl.fcntl(fd, fcntl.F_GETSIG) == _MARK:
                os.dup2(null, fd, inheritable=False)
    os.close(null)


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
