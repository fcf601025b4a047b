"""The user's loop, as a rank sees it: its samplers, its calls, and the state that it saves."""

import contextlib
import logging
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ibsync.errors import ClosedError, ClusterError, IBSyncError
from ibsync.library import saved_state
from ibsync.library.coordination.agent import LoopAgent
from ibsync.library.coordination.caller import Caller
from ibsync.library.coordination.leases import LedgerKey
from ibsync.library.data.cursor import Cursor
from ibsync.library.data.plan import PlannedShare
from ibsync.library.data.samplers import SamplerSet
from ibsync.library.data.shares import LeasedShare, Share
from ibsync.library.library_pb2 import Call, CallResult
from ibsync.library.model import serialization
from ibsync.library.rank import Rank
from ibsync.library.script_state import ScriptState
from ibsync.library.user_state import UserState
from ibsync.sync.job.job import Job

if TYPE_CHECKING:
    from ibsync.library.checkpoint import Checkpoint

log = logging.getLogger("ibsync")


class TrainingLoop:
    """Joins a rank to the samplers, the calls and the user's state. It is its `LoopObserver`.

    `make_rank` is given this object. With `in_lockstep`, all ranks take each step together.
    """

    processes = 1  # Of a rank. `world_size` counts them all.

    def __init__(
        self,
        make_rank: Callable[["TrainingLoop"], Rank],
        user: UserState,
        checkpoint: "Checkpoint | None",
        resume: object,
        *,
        in_lockstep: bool,
    ) -> None:
        self.samplers = SamplerSet(self, self._make_share)
        self.world_size = 1
        self.own_steps = 0
        self.is_closed = False
        self._user, self._checkpoint, self._in_lockstep = user, checkpoint, in_lockstep
        self._agent, self._caller = LoopAgent(self), Caller(self._send)
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._stepping = threading.Lock()  # Held from a step's beginning to its end.
        self._is_stepping = self._has_entered = self._is_stopped = self.is_late = False
        self._group: list[int] = []  # In sync mode.
        self._rank_steps = 0  # In sync mode, the sum over all steps of the group's size.
        self._brought = 0, 0, 0  # The progress of this rank's state, while it has no job.
        self._run = 0  # Rises each time that the job is formed.
        self._saved_steps: int | None = None  # Of the job's checkpoint, until training begins.
        self._script = ScriptState(user, self)
        self.other_states = self._script.others
        self._last_steps = 0.0  # Once the loop has ended, the steps whose samples count as done.
        self._has_finished = False  # `close` has returned.
        self._is_saving = False  # The user has taken a `state_dict` since the last step.
        if saved := checkpoint and checkpoint.load():
            self._script.import_checkpoint(saved)
            self._bring(saved["sync"])
        elif resume is not None:
            self._bring(saved_state.read_state(resume))
        self.rank = make_rank(self)

    def start(self) -> None:
        self.rank.start(self._brought[-1])

    # What the user asks.

    @property
    def is_leader(self) -> bool:
        job = self.rank.job
        training = [each for each in job.ranks if each not in self._agent.closed_ranks]
        leader = job.leader if self.is_closed or not training else training[0]
        return leader == job.rank and job.error is None

    @property
    def is_leading_host(self) -> bool:
        return self.is_leader

    @property
    def stopped(self) -> bool:
        """In sync mode the ranks learn of a stop at one point of one step."""
        is_told = self.is_closed or not self._in_lockstep
        return self._is_stopped or (is_told and self._agent.stopped)

    def stop(self) -> None:
        cursor = self.samplers.training
        if self.is_catching_up and self.samplers.is_behind:
            log.info("stop() is ignored in an epoch that was over before this rank joined")
            return
        self._agent.set_status(stop=True)
        if self._in_lockstep and not self._is_stopped and not (cursor and cursor.in_pass):
            result = self._send(Call(operation=Call.STOP, key="stop()"))
            self._is_stopped = bool(result and result.is_whole)

    def mean(self, value: Any, weight: float, key: str) -> Any:
        return self._caller.mean(value, weight, key)

    def broadcast(self, value: Any, key: str) -> Any:
        return self._caller.broadcast(value, key)

    def barrier(self, key: str, *, is_last: bool) -> None:
        self._caller.barrier(key, is_last=is_last)

    def follow(self, scheduler: Any) -> None:
        self._script.follow(scheduler)

    def state_dict(self, steps: float = math.inf) -> dict[str, Any]:
        """The samples of only this rank's first so many `steps` count as done."""
        return {
            "version": saved_state.VERSION,
            "steps": self.rank.steps,
            "run": self._run,
            "view": self.rank.job.view.epoch,
            "stopped": self.stopped,
            "samplers": self.samplers.save(steps),
            **self._script.export_origins(),
        }

    def load_state_dict(self, given: object) -> None:
        state = saved_state.read_state(given)
        if self.is_late and not self.own_steps:
            self.samplers.skip_past_epochs()
            return
        self.samplers.roll_back(state["samplers"])
        self._script.import_origins(state)
        self._is_stopped = state["stopped"]
        self._rank_steps = state["steps"] * self.world_size
        self.rank.resume(state["steps"])

    def state_for_checkpoint(self) -> dict[str, Any]:
        """A `state_dict` whose work a `flush` before the next step brings to the weights."""
        self._is_saving = True
        return self.state_dict()

    def flush(self) -> None:
        if self._is_saving:
            self._is_saving = False
            self.rank.fetch_others_work()
        self.rank.flush()

    def save(self) -> None:
        """On the leader, write the checkpoint. A failure is logged, as the disk may be freed."""
        self._save_if_leading(self.rank.before_save)

    def _save_if_leading(self, prepare_weights: Callable[[], None]) -> None:
        if self.is_leading_host:
            state = self.state_dict()  # First, so that the weights hold all that it counts.
            self.rank.fetch_others_work()
            prepare_weights()
            if self.is_leading_host:
                with _logging_errors():
                    self._write(state)

    def close(self) -> None:
        for cursor in self.samplers.cursors:
            cursor.end_pass()
        self._end_step()
        self._report_end(math.inf)
        self.rank.close()
        self._has_finished = True
        self._log_shortfall()

    def _log_shortfall(self) -> None:
        if self.rank.job.is_leader and not (self._agent.stopped or self._is_stopped):
            self.samplers.log_shortfall()

    def leave(self, reason: str, *, saves: bool, has_failed: bool) -> None:
        """With `saves`, first make sure that this rank's work outlives it.

        If the loop `has_failed`, its weights may be the cause, so nothing resumes from them.
        """
        self.is_closed, rank = True, self.rank
        rank.hold_exit()
        self._script.close()
        try:
            if self._has_entered and (saves or (rank.is_terminated and not self._has_finished)):
                was_leading = rank.job.is_leader
                if rank.is_terminated and not self._in_lockstep:
                    self._agent.serve_joiners(self._offer_state)
                if is_handed_over := rank.is_terminated and rank.hand_over():
                    # The signal may have come at any point, so held steps cannot be merged.
                    self._report_end(rank.merged_steps)
                # All ranks may be leaving at once. A host's processes cannot tell how the others
                # have fared, and must all decide alike.
                if was_leading or not is_handed_over or self.processes > 1:
                    self._save_cut_off()
            elif self._has_entered and has_failed:
                self._save_failed()
        finally:
            rank.leave(reason)
        rank.exit_if_pending()

    def _report_end(self, steps: float) -> None:
        self._last_steps = steps
        self._agent.set_status(closed=True)

    def check_usable(self) -> None:
        if self.is_closed:
            raise ClosedError("This IBSync has been closed. Make a new one to train on.")
        if os.getpid() != self._pid:
            raise ClosedError(
                "An IBSync cannot be used after a fork, as in a DataLoader's workers. Use it, and "
                "loop over its shards, in its own process."
            )

    # For the samplers and the schedulers.

    @property
    def training_ranks(self) -> int:
        return max(1, len({*self.rank.ranks} - self._agent.closed_ranks))

    @property
    def caps_passes(self) -> bool:
        return self._script.has_unfollowed_scheduler

    @property
    def spares_peeks(self) -> bool:
        return self.is_catching_up and not self._in_lockstep

    @property
    def last_share(self) -> slice | None:
        ranks = self.rank.ranks
        return slice(ranks.index(self.rank.rank), None, len(ranks)) if self.is_closed else None

    def own_part(self, numbers: range) -> Iterable[int]:
        return numbers

    @property
    def ddp_steps(self) -> float:
        steps = self._rank_steps if self._in_lockstep else self.rank.steps
        return steps * self.processes / self.world_size

    @property
    def is_catching_up(self) -> bool:
        return self._agent.catching_up

    def is_stopped(self, cursor: Cursor) -> bool:
        return self.stopped and self._is_for_training(cursor)

    def _is_for_training(self, cursor: Cursor) -> bool:
        """A sampler that only serves a validation is not stopped."""
        return cursor.is_trained_on or not any(c.is_trained_on for c in self.samplers.cursors)

    def before_pass(self, cursor: Cursor) -> None:
        self._script.before_pass(cursor)
        is_due = cursor is self.samplers.training and cursor.epoch >= cursor.first_epoch
        if self._script.is_waiting and is_due:
            self._script.load_inherited(self.rank, is_before_pass=not self._is_stepping)

    def skip_past_epochs(self) -> None:
        self.samplers.skip_past_epochs()

    def _make_share(self, key: LedgerKey, order: str, are_shards: bool) -> Share:
        if self._in_lockstep and not are_shards:
            return PlannedShare(key[0], lambda: (self.rank.rank, self._group))
        # A shard's last records may still be waiting for their step.
        return LeasedShare(self._agent, key, order, lambda: self.rank.own_steps + are_shards)

    # For the agent.

    def poll(self) -> tuple[float, int]:
        return self._last_steps or self.rank.settled_steps, self._position(counts_present=False)

    def check(self) -> None:
        if threading.get_ident() != self._thread:  # Such as one that prefetches.
            self.check_usable()
            return
        self.rank.check()
        if self._agent.state_wanted_since:
            self._offer_state()

    def serve_state(self) -> None:
        if self._stepping.acquire(blocking=False):
            try:
                self._offer_state()
            finally:
                self._stepping.release()

    def _send(self, call: Call) -> CallResult | None:
        cursor = self.samplers.training
        call.in_pass = bool(cursor and cursor.in_pass)
        call.position = self._position(counts_present=True)
        call.group.extend(self._group)
        return None if self.is_catching_up else self._agent.call(call)

    def _position(self, *, counts_present: bool) -> int:
        if self._in_lockstep:
            return self.rank.meetings
        return self.samplers.position(counts_present=counts_present)

    # For the rank.

    @property
    def description(self) -> dict[str, str]:
        return {"the names in state=": ", ".join(sorted(self._user.objects)) or "none"}

    @property
    def progress(self) -> tuple[int, ...]:
        return self._brought

    @property
    def batch_size(self) -> int:
        cursor = self.samplers.training
        return cursor.consumer.batch if cursor and cursor.consumer.batch > 1 else 0

    @property
    def wants_reports(self) -> bool:
        return self._agent.stopped and not self._is_stopped

    def on_view(self, job: Job) -> None:
        self._agent.on_view(job)

    def on_payload(self, sender: int, payload: bytes) -> None:
        self._agent.on_payload(sender, payload)

    def fetch_state(self) -> bytearray | None:
        return self._agent.fetch_state()

    def on_enter(self, state: bytes | bytearray | None) -> None:
        job = self.rank.job
        self.is_late = job.joined_late
        if state is None and job.joined_late:
            self._has_entered = False  # Nothing may be saved of weights that have no known place.
            raise ClusterError(
                "The other ranks have gone before their optimizer state and their place in the "
                "data came. Start all ranks again, and the job resumes from its checkpoint."
            )
        if self._checkpoint:
            self._checkpoint.end_load(is_used=state is None)
            self.rank.refresh_model()
        if state is None:
            self._run = self._brought[0] + 1
            if not self._has_entered:  # A saved schedule is sized for the ranks that began it.
                self.world_size = self._script.saved_world_size or len(job.ranks) * self.processes
            self._rank_steps = self._rank_steps or self._brought[-1] * self.world_size
            self.samplers.restore(self.samplers.save(), must_fit=not self._has_entered)
        else:
            self._import_state(serialization.unpack(state))
        self._has_entered = True
        if state is None and len(job.ranks) > 1 and not self._in_lockstep:
            self._offer_state()
        self._agent.set_status(has_state=True)

    def on_pause(self) -> None:
        self._brought = saved_state.progress_of(self.state_dict())
        self._save_cut_off()

    def on_finish(self) -> None:
        self.is_closed = True
        self._write(self.state_dict())

    def before_step(self) -> None:
        self._thread = threading.get_ident()
        if not self._is_stepping:
            self.rank.renew_exit_wait()
            self._stepping.acquire()
            self._is_stepping = True
            self._saved_steps = None
            if self._script.is_waiting:
                self._script.load_inherited(self.rank, is_before_pass=False)
            self._user.before_step()
            if self._agent.state_wanted_since:
                self._offer_state()

    def note_update(self) -> None:
        self._saved_steps = None
        if (cursor := self.samplers.training) and cursor.in_pass:
            cursor.share.open()

    def after_step(self) -> None:
        self._count_step()
        self.rank.exit_after_step()

    def _count_step(self) -> None:
        self.own_steps += 1
        self._is_saving = False
        self._rank_steps += len(self._group)
        self._caller.has_stepped = True
        for cursor in self.samplers.cursors:
            cursor.after_step()
        if self.is_catching_up and not self.samplers.is_behind:
            self._agent.set_status(catching_up=False)
        self._end_step()

    def export_state(self) -> bytes:
        is_fresh = not self.rank.steps
        sends_optimizers = not self._in_lockstep and not is_fresh
        # A first forward pass may be resizing buffers.
        is_safe = not is_fresh or threading.get_ident() == self._thread
        state = {
            "unmerged": np.frombuffer(self.rank.export_unmerged() if is_safe else b"", np.uint8),
            "sync": self.state_dict(self.rank.merged_steps),
            "world_size": self.world_size,
            "rank_steps": self._rank_steps,
            "saved_steps": self._saved_steps,
            "resumed_steps": self.rank.job.resumed_steps,
            "broadcasts": self._caller.export(),
            "objects": {} if is_fresh else self._script.export_objects(),
            "optimizers": self._script.export_optimizers(self.rank) if sends_optimizers else None,
            "schedules": None if is_fresh else self._script.export_schedules(),
        }
        return serialization.pack(state)

    def report(self) -> Any:
        return [self._agent.stopped, self.samplers.report()]

    def take_reports(self, reports: Mapping[int, Any]) -> None:
        self._group = sorted(reports)
        self._is_stopped |= any(stopped for stopped, _ in reports.values())
        fetched = {rank: each for rank, (_, each) in reports.items()}
        self.samplers.take_reports(fetched, stopped=self._is_stopped)

    def _end_step(self) -> None:
        if self._is_stepping:
            self._is_stepping = False
            self._stepping.release()

    def _offer_state(self) -> None:
        self._agent.offer_state(self.export_state())

    def _import_state(self, state: dict[str, Any]) -> None:
        sync = state["sync"]
        self._run, self._is_stopped = sync["run"], sync["stopped"]
        self.world_size, self._rank_steps = state["world_size"], state["rank_steps"]
        self._saved_steps = state["saved_steps"]
        if not self._in_lockstep:
            self.rank.resume(state["resumed_steps"])
        self.samplers.restore(sync["samplers"], must_fit=False)
        self._caller.restore(state["broadcasts"])
        if len(state["unmerged"]):
            self.rank.import_unmerged(state["unmerged"].tobytes())
        self._script.import_state(state, self.rank)

    def _bring(self, sync: dict[str, Any]) -> None:
        """Come to the job with weights that are of this `state_dict`."""
        self._brought, self._saved_steps = saved_state.progress_of(sync), sync["steps"]
        self._is_stopped = sync["stopped"]
        self.samplers.restore(sync["samplers"], must_fit=True)
        self._script.import_origins(sync)
        if self._is_stopped:
            log.info("The checkpoint is of a job that stop() has ended, so its samplers are empty")

    def _save_cut_off(self) -> None:
        if self._checkpoint and self.own_steps:
            with _logging_errors():
                self._write(self.state_dict(), self.rank.rank)

    def _save_failed(self) -> None:
        if not (self._checkpoint and self.own_steps):
            return
        try:
            if path := self._checkpoint.save_failed(self._collect(self.state_dict())):
                log.warning(
                    "This rank's weights are saved in %s. If they are sound and no rank trains "
                    "on, rename that to %s to resume from them",
                    *(path, self._checkpoint.path.name),
                )
        except Exception as error:  # Such as a GPU's. It must not hide the loop's own.
            log.error("This rank's weights could not be saved: %s", error)

    def _write(self, state: dict[str, Any], cut_off_rank: int | None = None) -> None:
        """A job that has taken no step since its checkpoint writes nothing."""
        if not self._checkpoint or state["steps"] == self._saved_steps:
            return
        path = self._checkpoint.save(self._collect(state), cut_off_rank)
        log.info("Saved %s, at step %d", path, state["steps"])

    def _collect(self, state: dict[str, Any]) -> dict[str, Any]:
        """All of a checkpoint but the model."""
        return {"sync": state, **self._script.export_checkpoint()}


@contextlib.contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except IBSyncError as error:
        log.error("%s", error)
