"""Handles SIGHUP, SIGINT and SIGTERM in a rank of `ib-train`."""

import logging
import signal
import time
from collections.abc import Callable

from ibsync.sync.job.job import Job
from ibsync.train.agent import RankAgent
from ibsync.train.pool import WorkerPool
from ibsync.train.protocol.messages import (
    Stop,
)
from ibsync.train.protocol.request import Request
from ibsync.train.train_pb2 import RankMessage, StopReason

log = logging.getLogger("ibsync")

# A terminal and a launcher may each pass the same Ctrl-C on.
_SAME_SIGNAL_S = 1.0


class SignalHandler:
    """Turns signals into requests to the leader. It calls `cancel` to stop the rank at once."""

    def __init__(
        self,
        request: Request,
        job: Job,
        agent: RankAgent,
        pool: WorkerPool,
        cancel: Callable[[], object],
    ) -> None:
        self.received = 0  # The first signal that asked to stop or to leave.
        self._received_at = 0.0
        self._effects, self._job, self._agent, self._pool = request.signal_effects, job, agent, pool
        self._cancel = cancel

    def on_signal(self, number: int) -> None:
        status, now = self._agent.status, time.monotonic()
        effect = self._effects.get(number, "leave")
        if effect in ("snapshot", "none"):
            if status.ready and effect == "snapshot":
                log.info("%s: asking for a snapshot", signal.Signals(number).name)
                self._agent.send(RankMessage(snapshot=True))
            return
        first, again = not self.received, now > self._received_at + _SAME_SIGNAL_S
        if first:
            self.received, self._received_at = number, now
        if not status.ready or (not first and again and number == signal.SIGINT):
            self._cancel()
        elif first and self._agent.stop_reason is not None:
            log.info("The job is ending already. A second SIGINT stops this rank at once")
            self._pool.send_all(Stop(drop_steps=False, whole_job=True))
        elif first:
            if effect == "stop":
                log.info("Writing a snapshot and stopping. A second SIGINT stops at once")
                self._agent.request_stop(StopReason(signal=number))
            else:
                log.info("SIGTERM: leaving the job")
                self._agent.request_leave()
            self._job.notify()
