"""What `IBSync` needs of a rank in either mode: a job that runs on a thread of its own."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ibsync.cluster.cluster import MakeCluster
from ibsync.cluster.control_pb2 import View
from ibsync.cluster.event_loop import BackgroundLoop
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.errors import CutOffError, IBSyncError
from ibsync.library.other_states import OtherStates
from ibsync.library.termination import Termination
from ibsync.sync.job.data_path import DataPath
from ibsync.sync.job.job import Job

log = logging.getLogger("ibsync")


class LoopObserver(Protocol):
    """What a rank tells of the user's loop and of its job, for samplers, calls and checkpoints."""

    other_states: OtherStates

    def on_view(self, job: Job) -> None:
        """On the job's thread: there is a new view, or a new job."""

    def on_payload(self, sender: int, payload: bytes) -> None:
        """On the job's thread."""

    @property
    def description(self) -> Mapping[str, str]:
        """What must be the same on all ranks."""

    @property
    def progress(self) -> tuple[int, ...]:
        """How advanced this rank's state is."""

    def fetch_state(self) -> bytearray | None:
        """Async mode: wait for the leader's `export_state`. There is none if this rank leads."""

    def on_enter(self, state: bytes | bytearray | None) -> None:
        """This rank holds a job's weights. `state` is another rank's `export_state`, if any."""

    def on_pause(self) -> None:
        """This rank has lost its job, holds sound weights, and is about to wait for the others."""

    def on_finish(self) -> None:
        """On the leader, and on any thread: the model holds the job's last weights."""

    def before_step(self) -> None:
        """An optimizer is about to update the weights, or `step()` has been called."""

    def note_update(self) -> None:
        """The weights are being trained, even if no step is counted."""

    def after_step(self) -> None:
        """A step has been counted."""

    def export_state(self) -> bytes:
        """Sync mode: what a rank that enters the group needs, besides the model and optimizers."""

    @property
    def batch_size(self) -> int:
        """Sync mode: of this rank's loader, for the log. 0 if it is not known."""

    @property
    def wants_reports(self) -> bool:
        """Sync mode: whether this rank asks for a round of reports at the next meeting."""

    def report(self) -> Any:
        """Sync mode: this rank's part of a round of reports, as JSON. It changes nothing."""

    def take_reports(self, reports: Mapping[int, Any]) -> None:
        """Sync mode: every report of a round, by the job's rank numbers.

        A round is held at the start, after each change of the group's members, and when any rank
        asks. All ranks must hold it at the same point of the same step, after `on_enter`.
        """


class Rank(ABC):
    """A rank with one solver, whose loop is the user's. It is its job's `Program`.

    It outlives its job: after an outage it makes a new one, with a new data path.
    """

    solvers = 1
    _make_cluster: MakeCluster | None = None
    _exits_only_at_steps = False  # After SIGTERM.
    _job: Job  # The last that has started.

    def __init__(self, launch: LaunchConfig, settings: Settings, observer: LoopObserver) -> None:
        self._launch, self._settings, self._observer = launch, settings, observer
        self._loop = BackgroundLoop()
        self._termination: Termination | None = None
        self._newest_job: Job | None = None  # Also while it starts, and if that has failed.

    @property
    def rank(self) -> int:
        return self._job.rank

    @property
    def ranks(self) -> list[int]:
        return self._job.ranks

    @property
    def job(self) -> Job:
        return self._job

    @property
    @abstractmethod
    def own_steps(self) -> int:
        """This rank's steps in the present job."""

    @property
    @abstractmethod
    def steps(self) -> int:
        """The job's step count."""

    @property
    def settled_steps(self) -> int:
        """How many of `own_steps` would outlive this rank. Safe on any thread."""
        return self.own_steps

    @property
    def merged_steps(self) -> float:
        """How many of `own_steps` have been handed over, or infinity if none are held."""
        return math.inf

    @property
    def meetings(self) -> int:
        """Sync mode: how many of the group's operations this rank has begun. Safe on any thread.

        It is the same on all ranks at the same point of the loop, also on one that has joined.
        """
        return 0

    @property
    def is_terminated(self) -> bool:
        """Whether SIGTERM has come."""
        return self._termination is not None and self._termination.came

    def resume(self, steps: int) -> None:
        """Count from a checkpoint's steps, unless this rank has joined a job that has a count."""
        self._job.resume(steps)

    def ready(self) -> bool:
        return self._job.error is None

    def on_view(self, view: View) -> None:
        assert self._newest_job
        self._observer.on_view(self._newest_job)

    def on_payload(self, sender: int, payload: bytes) -> None:
        self._observer.on_payload(sender, payload)

    def start(self, steps: int) -> None:
        """Join the job, and take its weights. `leave` must follow, also if this fails.

        `steps` are those of this rank's weights, from which the job counts if it starts from them.
        """
        self._enter(steps)
        if not self._launch.alone:
            self._termination = Termination(always_waits=self._exits_only_at_steps)

    def renew_exit_wait(self) -> None:
        """A step has begun, so an exit after SIGTERM can wait for its end."""
        if self._termination:
            self._termination.note_step()

    def exit_after_step(self) -> None:
        """Raise `SystemExit` if SIGTERM has waited for this step's end."""
        self.exit_if_pending()

    def exit_if_pending(self) -> None:
        """Raise `SystemExit` if SIGTERM has come, and that has not been done yet."""
        if self._termination and self._termination.is_pending:
            self._termination.exit()

    def hold_exit(self) -> None:
        """This rank is leaving. Until `exit_if_pending`, SIGTERM raises nothing."""
        if self._termination:
            self._termination.hold()

    def check(self) -> None:
        """Outside a step: return with a job, after a pause if this rank has lost it, or raise."""
        if self._job.error:
            self._rejoin()

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    def fetch_others_work(self) -> None:  # noqa: B027
        """Wait for all that any rank has merged. The next `flush` gives it to the weights."""

    def before_save(self) -> None:  # noqa: B027
        """Make the weights fit for a checkpoint. The other ranks need not call it."""

    def refresh_model(self) -> None:  # noqa: B027
        """Take note of buffers that have been replaced, before an export."""

    def export_unmerged(self) -> bytes:
        """What a joiner needs of the model besides the weights, such as its counters."""
        return b""

    def import_unmerged(self, exported: bytes) -> None:  # noqa: B027
        """Take another rank's `export_unmerged`, on entering a job."""

    def export_copies(self) -> bytes:
        """What a joiner needs to know of the copies of the weights that the optimizers keep."""
        return b""

    def realign_copies(self, exported: bytes) -> None:  # noqa: B027
        """Make those copies fit this rank's weights, after the optimizers have been loaded."""

    @abstractmethod
    def stats(self) -> dict[str, float]: ...

    @abstractmethod
    def close(self) -> None:
        """Return when all ranks have closed and hold the same bits. `leave` must follow."""

    def hand_over(self) -> bool:
        """Before `leave`: pass on all that only this rank holds. Return whether others have it."""
        # A host's process may get its signal only after another's has made it leave.
        if self._termination and not self._exits_only_at_steps:
            self._termination.close()
        if not (is_confirmed := self._job.error is None and self._loop.run(self._job.hand_over())):
            log.warning("No other rank has confirmed this rank's work")
        return is_confirmed

    def leave(self, reason: str) -> None:
        """Go at once, and free everything. `reason` ends a sentence in the others' logs."""
        if self._termination:
            self._termination.close()
            reason = "it left on SIGTERM." if self._termination.came else reason
        try:
            if self._newest_job:
                self._loop.run(self._newest_job.close(reason))
        finally:
            self._close_loop()

    def _close_loop(self) -> None:
        self._loop.close()

    @abstractmethod
    def _enter(self, steps: int) -> None:
        """Make a data path, `_join` with it, take the job's weights, and call `on_enter`."""

    def _join(self, path: DataPath, description: Mapping[str, str]) -> None:
        description, progress = (
            {**description, **self._observer.description},
            self._observer.progress,
        )
        self._newest_job = job = Job(self._launch, self._settings, path, self._make_cluster)
        self._loop.run(job.start(self, description, progress=progress))
        self._job = job

    def _retry(self, work: Callable[[], Any]) -> Any:
        """Return the work's result. Each time that it loses the job, rejoin and do it again."""
        while True:
            try:
                return work()
            except CutOffError:
                self._rejoin()

    def _rejoin(self) -> None:
        """Raise the job's error, unless this rank may look for the others and does find them.

        The model must hold sound weights.
        """
        error, timeout_s = self._job.error, self._settings.rejoin_timeout
        assert error
        if not isinstance(error, CutOffError) or not timeout_s:
            raise error
        log.warning("%s Training pauses, for at most %g s", error, timeout_s)
        steps = self.steps
        self._observer.on_pause()
        self._launch = self._loop.run(self._job.suspend())
        try:
            self._enter(steps)
        except CutOffError:
            self._rejoin()
            return
        except IBSyncError as failure:
            self._job.error = failure  # So that later calls do not try again.
            raise
        log.info("Training goes on, as rank %d of %d", self.rank, len(self.ranks))
