"""The signals that a rank has received and not yet acted on."""

import asyncio
import contextlib
import signal
import socket
from collections import deque
from collections.abc import Callable, Iterator

from ibsync.train.worker.processes import JOB_SIGNALS


class SignalQueue:
    """Catches the job's signals in a `with` block, and ignores them after it.

    A rank has a new event loop after each pause. asyncio's own handlers end with their loop, and
    lose a signal that comes just then.
    """

    def __init__(self) -> None:
        self._numbers: deque[int] = deque()
        self._wake: Callable[[], object] | None = None

    def __enter__(self) -> "SignalQueue":
        for number in JOB_SIGNALS:
            signal.signal(number, lambda number, _: self.put(number))
            signal.siginterrupt(number, False)
        return self

    def __exit__(self, *_: object) -> None:
        for number in JOB_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    def put(self, number: int) -> None:
        self._numbers.append(number)
        if self._wake:
            self._wake()

    @contextlib.contextmanager
    def delivering(self, act: Callable[[int], None]) -> Iterator[None]:
        """Have the running loop call `act` with each signal, also with those that came earlier."""
        loop = asyncio.get_running_loop()

        def deliver() -> None:
            while self._wake is wake and self._numbers:
                act(self._numbers.popleft())

        def wake() -> None:
            loop.call_soon_threadsafe(deliver)

        self._wake = wake
        try:
            with _waking_at_signals(loop):
                wake()
                yield
        finally:
            self._wake = None


@contextlib.contextmanager
def _waking_at_signals(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Any thread may take a signal, but only the main one runs its handler, once it is awake."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        loop.add_reader(reader, reader.recv, 4096)
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
            loop.remove_reader(reader)
