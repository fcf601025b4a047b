"""The samples that a host has been leased, as rows with one for each of its processes.

Any process may ask for a row first, and the others get the same row. So all have equally many
batches, however far each one's loader fetches ahead, and also if only one looks at a batch.
"""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ibsync.library.coordination.ledger import Ledger
from ibsync.library.data.shares import Share
from ibsync.library.host.recent_samples import RecentSamples


class Request(NamedTuple):
    """A process's request for its samples in the rows from `start` on."""

    epoch: int
    start: int
    batch: int
    room: int | None
    is_stopped: bool
    done_epoch: int  # It has trained on `done_rows` of this one.
    done_rows: int


@dataclass
class _Epoch:
    number: int
    start: int = 0  # The rows before this have been dropped.
    rows: list[list[int]] = field(default_factory=list)  # Only a padded one is short.
    done: int = 0  # The rows below it have been trained on, or are not leased any more.
    has_ended: bool = False
    is_stopped: bool = False
    readers: dict[int, int] = field(default_factory=dict)  # The rows that each has trained on.

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)


class SampleLog:
    """The rows of one sampler, in the first process. Its calls are safe on any thread."""

    def __init__(self, share: Share, processes: int) -> None:
        self.share, self._processes = share, processes
        self.restarts = 0
        self.recent = RecentSamples()
        self._lock, self._leasing = threading.RLock(), threading.Lock()
        self._epochs: list[_Epoch] = []  # That some process has yet to leave.
        self._places: dict[int, _Epoch] = {}  # By process.
        self._leased: _Epoch | None = None  # The one that the share is in.
        self._is_closed = False

    def read(
        self, process: int, request: Request, attempt: Callable[[Callable[[], None]], bool]
    ) -> tuple[list[int], bool] | None:
        """Return the process's samples, and whether `stop` has ended the pass.

        `attempt` runs the leasing, in one thread at a time. If it fails, None is returned.
        """
        stop = request.start + min(request.batch, request.room or request.batch)
        with self._lock:
            self.commit(process, request.done_epoch, request.done_rows)
            epoch = self._enter(process, request.epoch)
            is_there = epoch.stop >= stop or epoch.has_ended
        if not is_there:
            with self._leasing:
                lacks_rows = epoch.stop < stop and not epoch.has_ended
                if lacks_rows and not attempt(lambda: self._lease(epoch, stop, request)):
                    return None
        with self._lock:
            rows = epoch.rows[request.start - epoch.start : stop - epoch.start]
            return [row[process % len(row)] for row in rows], epoch.is_stopped and not rows

    def open(self, epoch: int) -> None:
        with self._lock:
            if self._leased and self._leased.number == epoch:
                self.share.open()

    def commit(self, process: int, number: int, rows: int) -> None:
        """The process has trained on so many rows of an epoch, and so has its host."""
        with self._lock:
            epoch = self._places.get(process)
            if epoch is None or epoch.number != number:
                return
            epoch.readers[process] = rows
            if epoch is self._leased and rows > epoch.done:
                trained = epoch.rows[epoch.done - epoch.start : rows - epoch.start]
                self.share.commit(sum(map(len, trained)), len(trained) * self._processes)
                self.recent.add_own(itertools.chain(*trained))
                epoch.done = rows
            if len(epoch.readers) == self._processes:
                passed = min(epoch.readers.values())
                del epoch.rows[: passed - epoch.start]
                epoch.start = passed

    def restart(self, ledger: Ledger, *, keeps_pass: bool) -> None:
        with self._lock:
            if not keeps_pass and (epoch := self._leased):
                del epoch.rows[epoch.done - epoch.start :]
                epoch.has_ended = epoch.is_stopped = False
                self.release()
            self.share.restart(ledger)
            self.recent = RecentSamples(ledger.done)
            self.restarts += 1

    def read_ledger(self, steps: int, settled_steps: int) -> Ledger:
        """Return the ledger at a meeting, and note what other hosts have added to it."""
        with self._lock:
            ledger = self.share.known()
            self.recent.update(ledger.done, steps, settled_steps)
            return ledger

    def release(self) -> None:
        """Give back what has not been trained on."""
        with self._lock:
            if epoch := self._leased:
                epoch.done, self._leased = epoch.stop, None
                self.share.rewind()

    def close(self) -> None:
        """Lease no more. A process that lags can still read the rows."""
        with self._lock:
            self.release()
            self._is_closed = True
            self.share.close()

    def _enter(self, process: int, number: int) -> _Epoch:
        if (epoch := self._places.get(process)) and epoch.number == number:
            return epoch
        unread = (e for e in self._epochs if e.number == number and process not in e.readers)
        if (epoch := next(unread, None)) is None:
            self._epochs.append(epoch := _Epoch(number))
        self._places[process], epoch.readers[process] = epoch, 0
        self._epochs = [each for each in self._epochs if len(each.readers) < self._processes]
        return epoch

    def _lease(self, epoch: _Epoch, stop: int, request: Request) -> None:
        width, numbers = self._processes, []
        with self._lock:
            if not self._is_closed and epoch is not self._leased:
                self.release()
                self._leased = epoch
                self.share.begin(epoch.number, None)
        if not self._is_closed:
            room = request.room and width * (request.start + request.room - epoch.stop)
            numbers = self.share.take(width * (stop - epoch.stop), room, stopped=request.is_stopped)
        with self._lock:
            epoch.rows += [numbers[at : at + width] for at in range(0, len(numbers), width)]
            epoch.has_ended, epoch.is_stopped = not numbers, request.is_stopped
