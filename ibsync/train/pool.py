"""A rank's solver processes, as the rank's own process sees them."""

import asyncio
import contextlib
import functools
import logging
import os
import pickle
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import psutil

from ibsync.errors import IBSyncError
from ibsync.train.protocol import messages
from ibsync.train.protocol.heartbeat import Heartbeat
from ibsync.train.protocol.messages import (
    Call,
    LogMessage,
    RankToSolver,
    Reply,
    SolverEvent,
    TaskFailed,
)
from ibsync.train.worker import processes

log = logging.getLogger("ibsync")

_EXIT_TIMEOUT_S = 3.0

_T = TypeVar("_T")

# A solver's main function. It takes its index, its end of the socket pair, the socket on which the
# buffer's descriptors come, and its heartbeat.
Serve = Callable[[int, socket.socket, socket.socket, Heartbeat], int]


class SolverDiedError(IBSyncError):
    """A solver's process has ended."""


class PoolObserver(Protocol):
    """Receives the solvers' messages, deaths and errors."""

    def on_solver_message(self, solver: int, message: SolverEvent) -> None: ...
    def on_solver_death(self, solver: int, error: SolverDiedError) -> None: ...
    def fail(self, error: BaseException) -> None: ...


class SolverProcess:
    """A rank's connection to one solver's process."""

    def __init__(
        self,
        index: int,
        pid: int,
        connection: socket.socket,
        fd_slot: socket.socket,
        heartbeat: Heartbeat,
    ):
        self.index, self.pid, self.heartbeat = index, pid, heartbeat
        self.connection, self.fd_slot = connection, fd_slot
        self.error: IBSyncError | None = None  # Why it is no longer there.
        self._writer: asyncio.StreamWriter | None = None
        self._replies: deque[asyncio.Future[Any]] = deque()
        self._wait_status: int | None = None
        self._killed_because = ""
        self._checked_at = time.monotonic()  # When it was last seen not to be stopped in a wait.

    @property
    def has_pending_call(self) -> bool:
        return bool(self._replies)

    @property
    def is_stopped(self) -> bool:
        """Whether a signal or a debugger has stopped its process."""
        with contextlib.suppress(psutil.Error):
            status = psutil.Process(self.pid).status()
            return status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    @property
    def is_waiting(self) -> bool:
        """Whether it waits for other solvers, and could go on when they come."""
        return self.heartbeat.is_waiting and not self.is_stopped

    def overdue_s(self) -> float:
        """Return how late its heartbeat is, or how long it is stopped in a wait. Call it often."""
        now = time.monotonic()
        if self.heartbeat.is_waiting and self.is_stopped:
            return now - self._checked_at
        self._checked_at = now
        return self.heartbeat.overdue_s

    def send(self, message: RankToSolver) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(messages.pack(message))

    async def call(self, call: Call[_T]) -> _T:
        """Return the result of a call, which the solver does after all earlier tasks."""
        if self.error:
            raise self.error
        reply: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self._replies.append(reply)
        self.send(call)
        return await reply

    async def connect(self) -> asyncio.StreamReader:
        reader, self._writer = await asyncio.open_connection(sock=self.connection)
        return reader

    async def listen(self, reader: asyncio.StreamReader, observer: PoolObserver) -> None:
        """Dispatch the solver's messages until it ends, then report its death."""
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = messages.body_bytes(await reader.readexactly(messages.HEADER_BYTES))
                match message := pickle.loads(await reader.readexactly(size)):
                    case Reply(value):
                        if not (reply := self._replies.popleft()).done():
                            reply.set_result(value)
                    case LogMessage(record):
                        log.handle(logging.makeLogRecord(record))
                    case TaskFailed(error, is_reply):
                        observer.fail(error)
                        if is_reply and not (reply := self._replies.popleft()).done():
                            reply.set_exception(error)
                    case _:
                        observer.on_solver_message(self.index, message)
        wait_status = await self.reap()
        how = f"{self._killed_because}, so ibsync killed it"
        if wait_status is not None and not self._killed_because:
            how = processes.describe_exit(wait_status)
        self.error = SolverDiedError(f"Solver {self.index} (process {self.pid}) {how}.")
        observer.on_solver_death(self.index, self.error)
        for reply in self._replies:
            if not reply.done():
                reply.set_exception(self.error)

    def signal(self, number: int) -> None:
        if self._wait_status is None:  # After that its id may be another process's.
            os.kill(self.pid, number)

    def kill(self, because: str) -> None:
        """Kill it, and count it as dead even if it is stuck in the kernel."""
        self._killed_because = self._killed_because or because
        self.signal(signal.SIGKILL)
        self.disconnect()

    def disconnect(self) -> None:
        """Close the sockets, which makes the solver exit."""
        if self._writer:
            self._writer.transport.abort()
        else:
            self.connection.close()
        self.fd_slot.close()

    async def reap(self) -> int | None:
        """Return its wait status, or None if not even SIGKILL ends it."""
        deadline = time.monotonic() + _EXIT_TIMEOUT_S
        while self._wait_status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self._wait_status = status
                break
            if time.monotonic() > deadline:
                if self._killed_because:
                    break
                self.kill("did not exit")
                deadline += _EXIT_TIMEOUT_S
            await asyncio.sleep(0.005)
        return self._wait_status


class WorkerPool:
    """A rank's solver processes."""

    def __init__(self, count: int, serve: Serve, not_inherited: Sequence[socket.socket]) -> None:
        """Fork the solvers. Call it before the event loop and any thread are started."""
        self.solvers: list[SolverProcess] = []
        self._listeners: list[asyncio.Task[None]] = []
        ours = list(not_inherited)

        def child_main(
            index: int, connection: socket.socket, fd_slot: socket.socket, heartbeat: Heartbeat
        ) -> int:
            for each in ours:
                each.close()
            return serve(index, connection, fd_slot, heartbeat)

        for index in range(count):
            connection, their_connection = socket.socketpair()
            fd_slot, their_fd_slot = socket.socketpair()
            ours += [connection, fd_slot]
            heartbeat = Heartbeat()
            with their_connection, their_fd_slot:
                pid = processes.fork(
                    functools.partial(child_main, index, their_connection, their_fd_slot, heartbeat)
                )
            self.solvers.append(SolverProcess(index, pid, connection, fd_slot, heartbeat))

    @property
    def alive(self) -> list[SolverProcess]:
        return [solver for solver in self.solvers if solver.error is None]

    async def open(self, observer: PoolObserver) -> None:
        """Start passing the solvers' messages to `observer`."""

        def on_done(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                observer.fail(error)

        for solver in self.solvers:
            listener = asyncio.create_task(solver.listen(await solver.connect(), observer))
            listener.add_done_callback(on_done)
            self._listeners.append(listener)

    def send_all(self, message: RankToSolver) -> None:
        for solver in self.alive:
            solver.send(message)

    def signal_all(self, number: int) -> None:
        for solver in self.alive:
            solver.signal(number)

    def share_fds(self, fds: Sequence[int]) -> None:
        """Send each solver copies of these file descriptors."""
        for solver in self.alive:
            with contextlib.suppress(ConnectionError):
                socket.send_fds(solver.fd_slot, [b"."], fds)

    async def call_first(self, call: Call[_T]) -> _T:
        """Call the first solver, or if it dies the next."""
        while True:
            try:
                return await (self.alive or self.solvers)[0].call(call)
            except SolverDiedError:
                if not self.alive:
                    raise

    async def call_all(self, call: Call[_T]) -> list[_T]:
        """Call each solver, and return the results of those that survive."""
        calls = [solver.call(call) for solver in self.alive or self.solvers]
        results = await asyncio.gather(*calls, return_exceptions=True)
        for result in results:
            survivable = isinstance(result, SolverDiedError) and self.alive
            if isinstance(result, BaseException) and not survivable:
                raise result
        return [result for result in results if not isinstance(result, BaseException)]

    async def close(self) -> None:
        for listener in self._listeners:
            listener.cancel()
        for solver in self.solvers:
            solver.disconnect()
        await asyncio.gather(*(solver.reap() for solver in self.solvers))
