"""Gives each process of a host its part of the samples, which only the first one leases."""

import contextlib
import functools
import json
import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ibsync.cluster.relay.link import decode_error, encode_error
from ibsync.errors import ClusterError, IBSyncError
from ibsync.library.coordination.leases import LedgerKey
from ibsync.library.coordination.ledger import Ledger
from ibsync.library.data.shares import Share
from ibsync.library.host.processes import Host, Pipe
from ibsync.library.host.sample_log import Request, SampleLog
from ibsync.sync.job.job import Job
from ibsync.sync.job.spans import Spans

_KEPT_RESTARTS = 64  # Of one sampler. No process lags further behind another.
_POLL_S = 0.005

_Answer = tuple[list[int], bool] | None  # As from `SampleLog.read`.


class Loop(Protocol):
    """What the samples need of the user's loop."""

    @property
    def job(self) -> Job: ...

    def check_usable(self) -> None: ...

    def recover(self) -> None:
        """The host has lost its job, and each of its processes has found so at this request."""

    def note_stop(self) -> None:
        """`stop` has ended a pass, for each process at this request."""


class HostSamples:
    """A process's shares of all samplers. In the first, a thread answers each other process."""

    def __init__(self, host: Host, loop: Loop) -> None:
        self._host, self._loop = host, loop
        self._shares: dict[LedgerKey, ProcessShare] = {}
        self._logs: dict[LedgerKey, SampleLog] = {}
        self._told: dict[LedgerKey, tuple[int, ...]] = {}
        self._asking = threading.Lock()
        self._leasing: set[int] = set()  # Threads.
        self._lost_job: Job | None = None  # No more rows are added in it.
        for index, pipe in enumerate(host.sample_pipes if host.is_first else (), 1):
            name = "ibsync-samples"
            threading.Thread(target=self._serve, args=(index, pipe), name=name, daemon=True).start()

    @property
    def is_leasing(self) -> bool:
        """Whether this thread is waiting for the leader's samples."""
        return threading.get_ident() in self._leasing

    def make_share(self, key: LedgerKey, make_leased: Callable[[], Share]) -> Share:
        old = (*key[:2], key[2] - _KEPT_RESTARTS)
        for table in (self._shares, self._logs, self._told):
            table.pop(old, None)
        if self._host.is_first:
            self._logs[key] = SampleLog(make_leased(), self._host.size)
        self._shares[key] = ProcessShare(key, self._logs.get(key), self._take)
        return self._shares[key]

    def export_ledgers(self, steps: int, settled_steps: int) -> list[Any]:
        """In the first process: the ledgers that have changed since the last call."""
        changed = []
        for key, log in self._logs.items():
            ledger = log.read_ledger(steps, settled_steps)
            parts = ledger.opened, ledger.done, Spans(log.recent.spans)
            if self._told.get(key) != (sizes := (*map(len, parts), log.restarts)):
                self._told[key] = sizes
                changed.append([key, *([[r.start, r.stop] for r in each] for each in parts)])
        return changed

    def import_ledgers(self, exported: list[Any]) -> None:
        for key, *parts in exported:
            if share := self._shares.get(key):
                opened, done, share.recent = (Spans(range(*r) for r in each) for each in parts)
                share.ledger = Ledger(key[0], opened, done)

    def clear_recent(self) -> bool:
        """Return whether there were any, which is the same in all processes after a meeting."""
        had_any = any(share.recent for share in self._shares.values())
        for log in self._logs.values():
            log.recent.clear()
        for share in self._shares.values():
            share.recent = Spans()
        return had_any

    def release(self) -> None:
        for log in self._logs.values():
            log.release()

    def _take(self, key: LedgerKey, restarts: int, request: Request) -> list[int]:
        while (answer := self._ask(key, restarts, request)) is None:
            self._loop.recover()
        if answer[1]:
            self._loop.note_stop()
        return answer[0]

    def _ask(self, key: LedgerKey, restarts: int, request: Request) -> _Answer:
        if self._host.is_first:
            return self._read(0, key, restarts, request)
        with self._asking:
            pipe = self._host.sample_pipes[0]
            pipe.send(json.dumps([key, restarts, request]).encode())
            reply: Mapping[str, Any] = json.loads(pipe.receive("the sampler"))
        if "error" in reply:
            raise decode_error(reply["error"])
        answer: _Answer = reply["answer"]
        return answer

    def _serve(self, process: int, pipe: Pipe) -> None:
        with contextlib.suppress(ClusterError):
            while True:
                key, restarts, request = json.loads(pipe.receive(None))
                reply: dict[str, Any]
                try:
                    reply = {"answer": self._read(process, tuple(key), restarts, Request(*request))}
                except Exception as error:
                    reply = {"error": encode_error(error)}
                pipe.send(json.dumps(reply).encode())

    def _read(self, process: int, key: LedgerKey, restarts: int, request: Request) -> _Answer:
        # Another process may be at its loop before the first has made or restored the sampler.
        while (log := self._logs.get(key)) is None or log.restarts < restarts:
            self._loop.check_usable()
            time.sleep(_POLL_S)
        return log.read(process, request, functools.partial(self._attempt, self._loop.job))

    def _attempt(self, job: Job, lease: Callable[[], None]) -> bool:
        """Once one process has been refused a row, all must be, or they would go different ways."""
        self._leasing.add(threading.get_ident())
        try:
            if job is not self._lost_job:
                lease()
                return True
        except IBSyncError as error:
            if not isinstance(error, ClusterError) and error is not job.error:
                raise
            self._lost_job = job
        finally:
            self._leasing.discard(threading.get_ident())
        return False


class ProcessShare:
    """One process's place in a sampler's rows. It is the `Share` of that process's cursor."""

    def __init__(
        self,
        key: LedgerKey,
        log: SampleLog | None,
        take: Callable[[LedgerKey, int, Request], list[int]],
    ) -> None:
        self.ledger = Ledger(key[0])  # As of the host's last meeting.
        self.recent = Spans()  # Of its done samples, those that the weights may lack.
        self._key, self._log, self._take = key, log, take
        self._restarts = 0
        self._epoch, self._is_in_pass = 0, False
        self._taken = self._trained = 0  # Rows of that epoch.
        self._done = 0, 0  # The last epoch that it has trained on, and how many rows.

    def known(self, steps: float = math.inf) -> Ledger:
        return self.ledger.copy()

    def restart(self, ledger: Ledger) -> None:
        self.ledger, self.recent = ledger.copy(), Spans()
        self._restarts += 1
        if self._log:
            self._log.restart(ledger, keeps_pass=self._is_in_pass)

    def begin(self, epoch: int, room: int | None) -> None:
        if epoch != self._epoch:
            self._epoch, self._trained = epoch, 0
            self._done = (epoch, 0) if self._done[0] == epoch else self._done
        self._taken, self._is_in_pass = self._trained, True

    def open(self) -> None:
        if self._log:
            self._log.open(self._epoch)

    def take(self, batch: int, room: int | None, *, stopped: bool) -> list[int]:
        if room == 0:
            return []
        request = Request(self._epoch, self._taken, batch, room, stopped, *self._done)
        numbers = self._take(self._key, self._restarts, request)
        self._taken += len(numbers)
        return numbers

    def commit(self, count: int, batch: int) -> None:
        self._trained += count
        self._done = self._epoch, self._trained
        if self._log:
            self._log.commit(0, *self._done)

    def rewind(self) -> None:
        self._is_in_pass = False

    def close(self) -> None:
        if self._log:
            self._log.close()
