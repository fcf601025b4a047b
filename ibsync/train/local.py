"""`--local N`: N ranks on this machine, which talk over loopback."""

import contextlib
import dataclasses
import functools
import os
import pickle
import secrets
import select
import signal
import socket
from collections.abc import Callable

from ibsync.cluster.tcp.listener import listen
from ibsync.config.launch import LaunchConfig
from ibsync.errors import IBSyncError, exit_status
from ibsync.train.worker import processes

# Takes a rank's launch settings and what to call once it trains, and returns its exit status.
RunRank = Callable[[LaunchConfig, Callable[[], None]], int]

_MAX_MESSAGE_BYTES = 1 << 16


def run_local(count: int, run_rank: RunRank) -> int:
    """Fork the ranks, and return 0 if the job finished, even if some of its ranks did not."""
    os.environ.setdefault("IBSYNC_KEY", secrets.token_hex(32))
    children: dict[socket.socket, int] = {}
    with listen(0, "127.0.0.1") as listener:
        port = listener.getsockname()[1]
        server = LaunchConfig(
            count - 1, None, port, 0, 0, count, loopback_only=True, listener=listener
        )
        for rank in range(count):
            launch = server
            if rank:
                changes = {"clients": None, "server": "127.0.0.1", "listener": None}
                launch = dataclasses.replace(server, rank=rank, local_rank=rank, **changes)  # type: ignore[arg-type]
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                child_main = functools.partial(_main, run_rank, launch, listener, theirs)
                children[ours] = processes.fork(child_main)
    return _Supervisor(children).wait()


def _main(
    run_rank: RunRank, launch: LaunchConfig, listener: socket.socket, parent: socket.socket
) -> int:
    if not launch.listener:
        listener.close()
    os.register_at_fork(after_in_child=parent.close)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    try:
        return run_rank(launch, lambda: parent.sendall(pickle.dumps(None)))
    except IBSyncError as error:
        parent.sendall(pickle.dumps(type(error)(str(error)[: _MAX_MESSAGE_BYTES // 8])))
        return exit_status(error)


class _Supervisor:
    """Waits for the ranks, forwards signals to them, and raises the first one's error."""

    def __init__(self, children: dict[socket.socket, int]) -> None:
        self._children = children
        self._started: set[socket.socket] = set()
        self._errors: list[IBSyncError] = []
        self._statuses: list[int] = []
        self._signal = 0

    def wait(self) -> int:
        for number in processes.JOB_SIGNALS:
            signal.signal(number, lambda number, _: self._forward(number))
        poller = select.poll()
        by_descriptor = {child.fileno(): child for child in self._children}
        for child in self._children:
            poller.register(child, select.POLLIN)
        while self._children:
            for descriptor, _ in poller.poll():
                if not self._receive(by_descriptor[descriptor]):
                    poller.unregister(descriptor)
        if 0 in self._statuses:
            return 0
        if self._errors:
            raise self._errors[0]
        return 128 + self._signal if self._signal else max(self._statuses)

    def _receive(self, child: socket.socket) -> bool:
        """Read a child's message or reap it. Return whether it still runs."""
        if message := child.recv(_MAX_MESSAGE_BYTES):
            if error := pickle.loads(message):
                self._errors.append(error)
            else:
                self._started.add(child)
            return True
        _, wait_status = os.waitpid(self._children.pop(child), 0)
        status = os.waitstatus_to_exitcode(wait_status)
        self._statuses.append(status if status >= 0 else 1)
        if not self._started and len(self._statuses) == 1:  # The others would wait for it.
            if not self._errors and not self._signal:
                how = processes.describe_exit(wait_status)
                self._errors.append(IBSyncError(f"A rank {how} before the job had started."))
            self._send(signal.SIGTERM, list(self._children.values()))
        return False

    def _forward(self, number: int) -> None:
        pids = list(self._children.values())
        if number == signal.SIGHUP:
            del pids[1:]  # One snapshot is enough.
        else:
            self._signal = self._signal or number
        self._send(number, pids)

    def _send(self, number: int, pids: list[int]) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
