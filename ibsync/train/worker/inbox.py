"""A solver process's end of its socket pair."""

import logging
import os
import pickle
import select
import socket
import threading
from collections import deque
from collections.abc import Callable

import torch

from ibsync.errors import ClusterError
from ibsync.monitor.events import Event
from ibsync.train.protocol import messages
from ibsync.train.protocol.heartbeat import Heartbeat
from ibsync.train.protocol.messages import (
    Call,
    CollectSnapshotData,
    EventMessage,
    History,
    JoinersWaiting,
    LogMessage,
    Regroup,
    RegroupReply,
    SendHistory,
    SetOrder,
    SetThreads,
    Snapshot,
    SnapshotData,
    SolverToRank,
    Steps,
    Stop,
    Task,
    TrainTogether,
)

_IDLE_BEAT_MS = 500


class ParentClosed(BaseException):
    """The rank has closed its end."""


class Inbox(logging.Handler):
    """Queues the rank's tasks, acts on its other messages, and sends the solver's.

    It is also the process's log handler: the rank writes all lines, so that they stay in order.
    """

    def __init__(
        self, connection: socket.socket, heartbeat: Heartbeat, export_history: Callable[[], bytes]
    ) -> None:
        super().__init__()
        self.tasks: deque[Task] = deque()
        self.announced: list[range] = []  # Steps whose batches are yet to be prefetched.
        self.stopping = self.job_stopping = self.joiners_waiting = False
        self.order = SetOrder(0, 0)
        self.heartbeat = heartbeat
        self._export_history = export_history
        self._snapshot_data: SnapshotData | None = None
        self._regroup_reply: RegroupReply | None = None
        self._connection = connection
        self._sending = threading.Lock()
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        # A Python layer's own processes must not hide this one's death from the rank.
        os.register_at_fork(after_in_child=connection.close)

    def send(self, message: SolverToRank) -> None:
        try:
            with self._sending:
                self._connection.sendall(messages.pack(message))
        except OSError:
            raise ParentClosed from None

    def send_event(self, event: Event) -> None:
        self.send(EventMessage(event))

    def emit(self, record: logging.LogRecord) -> None:
        kept = ("levelno", "levelname", "filename", "lineno", "created", "process")
        fields = {name: getattr(record, name) for name in kept}
        self.send(LogMessage({**fields, "name": "ibsync", "msg": record.getMessage()}))

    def collect(self, wait: bool = False) -> None:
        """Beat, and read all that has come. With `wait`, go on until there is a task."""
        while True:
            self.heartbeat.beat()
            idle = wait and not self.tasks
            if self._readable.poll(_IDLE_BEAT_MS if idle else 0):
                self._receive()
            elif not idle:
                return

    def collect_snapshot_data(self, request: CollectSnapshotData) -> SnapshotData:
        """Send the request, and wait for its answer."""
        self.send(request)
        while self._snapshot_data is None:
            self.heartbeat.beat()  # A slow link may take long over the other ranks' steps.
            if self._readable.poll(_IDLE_BEAT_MS):
                self._receive()
        data, self._snapshot_data = self._snapshot_data, None
        return data

    def regroup(self, check_in: bytes) -> bytes:
        """Return the rank's answer to a check-in of this solver's `ElasticGroup`."""
        self.send(Regroup(check_in))
        while self._regroup_reply is None:
            self._receive()
        reply, self._regroup_reply = self._regroup_reply, None
        if reply.failure:
            raise ClusterError(reply.failure)
        return reply.formation

    def drop_steps(self) -> None:
        """Drop all queued tasks but calls, and the one for which other solvers wait."""
        self.tasks = deque(task for task in self.tasks if isinstance(task, Call | TrainTogether))

    def take_snapshots(self) -> list[Snapshot]:
        """Remove the queued snapshots, and return them."""
        found = [task for task in self.tasks if isinstance(task, Snapshot)]
        for task in found:
            self.tasks.remove(task)
        return found

    def steps_queued(self) -> int:
        return sum(len(task.iterations) for task in self.tasks if isinstance(task, Steps))

    def _receive(self) -> None:
        size = messages.body_bytes(self._read(messages.HEADER_BYTES))
        match message := pickle.loads(self._read(size)):
            case SetThreads(count):
                torch.set_num_threads(count)
            case SetOrder():
                self.order = message
            case JoinersWaiting(waiting):
                self.joiners_waiting = waiting
            case RegroupReply():
                self._regroup_reply = message
            case Stop(drop_steps, whole_job):
                self.stopping, self.job_stopping = True, whole_job
                if drop_steps:
                    self.drop_steps()
            case SendHistory():
                self.send(History(self._export_history()))
            case SnapshotData():
                self._snapshot_data = message
            case _:
                self.tasks.append(message)
                if isinstance(message, Steps):
                    self.announced.append(message.iterations)

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            try:
                parts.append(self._connection.recv(size, socket.MSG_WAITALL))
            except OSError:
                raise ParentClosed from None
            if not parts[-1]:
                raise ParentClosed
            size -= len(parts[-1])
        return b"".join(parts)
