"""The user's loop in one process of a host. What it reads of the job, the first process decides."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ibsync.library import saved_state
from ibsync.library.checkpoint import Checkpoint
from ibsync.library.coordination.calls import combine
from ibsync.library.coordination.leases import LedgerKey
from ibsync.library.data.cursor import Cursor
from ibsync.library.data.shares import Share
from ibsync.library.host.member import HostMember
from ibsync.library.host.processes import Host
from ibsync.library.host.samples import HostSamples, ProcessShare
from ibsync.library.host.sharded_state import holds_shards, with_shards, without_shards
from ibsync.library.library_pb2 import Call, CallResult
from ibsync.library.loop import TrainingLoop
from ibsync.library.model import serialization
from ibsync.library.user_state import UserState
from ibsync.sync.job.job import Job
from ibsync.sync.job.spans import Spans

_PAUSE_S = 0.05


class _Decision(NamedTuple):
    """What all processes of a host take for true from one meeting to the next."""

    leads: bool = False
    training_ranks: int = 1
    is_catching_up: bool = False


class HostLoop(TrainingLoop):
    """A process's loop. With `is_sharded`, its optimizers hold only its own part of the state."""

    rank: HostMember
    _is_sync_mode = False

    def __init__(
        self,
        host: Host,
        make_rank: Callable[[Any], HostMember],
        user: UserState,
        checkpoint: Checkpoint | None,
        resume: object,
        *,
        is_sharded: bool,
    ) -> None:
        self.processes = host.size
        self._host, self._is_sharded = host, is_sharded
        self._decision = _Decision()
        self._was_told_it_leads = False  # Since the last meeting.
        self._samples = HostSamples(host, self)
        resume = None if resume is None else saved_state.read_state(resume)
        resume = host.meet("IBSync()", resume, lambda states: states[0])
        super().__init__(make_rank, user, checkpoint, resume, in_lockstep=self._is_sync_mode)

    # What the user asks.

    @property
    def is_leader(self) -> bool:
        self._was_told_it_leads = self._decision.leads and self._host.is_first
        return self._was_told_it_leads

    @property
    def is_leading_host(self) -> bool:
        return self._decision.leads

    @property
    def stopped(self) -> bool:
        return self._is_stopped

    def load_state_dict(self, given: object) -> None:
        self.rank.meet("load_state_dict()")  # No process is still taking samples.
        super().load_state_dict(given)
        self.rank.meet("load_state_dict()")

    def save(self) -> None:
        if self._was_told_it_leads:
            self.rank.refuse_lone_save()
        self.rank.meet("save()")
        self._save_if_leading(self.rank.before_save if self._in_lockstep else self.rank.flush)

    def close(self) -> None:
        for cursor in self.samplers.cursors:
            cursor.end_pass()
        self.rank.meet("close()")
        self._samples.release()
        super().close()
        self.is_closed = True
        self.rank.meet("close()")

    # For the samplers and the schedulers.

    @property
    def job(self) -> Job:
        return self.rank.job

    @property
    def training_ranks(self) -> int:
        return self._decision.training_ranks * self.processes

    @property
    def is_catching_up(self) -> bool:
        return self._decision.is_catching_up

    def own_part(self, numbers: range) -> Iterable[int]:
        """Padded, so that all processes make equally many forward passes."""
        padded = len(numbers) + -len(numbers) % self.processes
        return (numbers[n % len(numbers)] for n in range(self._host.index, padded, self.processes))

    def recover(self) -> None:
        if threading.get_ident() == self._thread:
            self.rank.recover()
        else:  # Such as one that prefetches. The loop's own thread rejoins at its next step.
            self.check_usable()
            time.sleep(_PAUSE_S)

    def note_stop(self) -> None:
        self._is_stopped |= threading.get_ident() == self._thread

    def _make_share(self, key: LedgerKey, order: str, are_shards: bool) -> Share:
        make_leased = super()._make_share
        return self._samples.make_share(key, lambda: make_leased(key, order, are_shards))

    # For the agent.

    def check(self) -> None:
        if self._samples.is_leasing:
            self.check_usable()
            self.job.check()
        else:
            super().check()

    def _send(self, call: Call) -> CallResult | None:
        """Make one call of all processes' calls, which the first makes among the hosts."""

        def join(encoded: list[Any]) -> Any:
            calls = dict(enumerate(Call.FromString(each.tobytes()) for each in encoded))
            result = combine(calls, is_whole=True, caller="process")
            return _as_array(result), sum(each.weight for each in calls.values())

        point = call.key.partition(" at ")[0]
        joined, call.weight = self.rank.meet(point, _as_array(call), join)
        own = CallResult.FromString(joined.tobytes())
        if own.error:
            return own
        call.value = own.value
        result = super()._send(call) if self._host.is_first else None
        chosen = self.rank.meet(point, result and _as_array(result), lambda all_of: all_of[0])
        return None if chosen is None else CallResult.FromString(chosen.tobytes())

    # For the rank.

    def tell(self) -> list[int]:
        return [self._agent.stopped, self.rank.settled_steps]

    def decide(self, news: list[Any]) -> list[Any]:
        stops, settled_steps = zip(*news, strict=True)
        if any(stops) and not self._agent.stopped:
            self._agent.set_status(stop=True)
        decision = super().is_leader, super().training_ranks, super().is_catching_up
        ledgers = self._samples.export_ledgers(self.rank.own_steps, min(settled_steps))
        return [decision, any(stops), self.world_size, ledgers]

    def follow_decision(self, decision: Any) -> None:
        fields, is_stopped, self.world_size, ledgers = decision
        self._decision, self._was_told_it_leads = _Decision(*fields), False
        self._is_stopped |= is_stopped and (self.is_closed or not self._in_lockstep)
        self._samples.import_ledgers(ledgers)

    def _log_shortfall(self) -> None:
        """Only the first process has the ledgers, and hears of the other hosts' `stop`."""
        if self._host.is_first:
            super()._log_shortfall()

    def _save_failed(self) -> None:
        """One process's shards are of no use, and the others may never write theirs."""
        if not self._is_sharded:
            super()._save_failed()

    def _write(self, state: dict[str, Any], cut_off_rank: int | None = None) -> None:
        if self._is_sharded or self._host.is_first:
            super()._write(state, cut_off_rank)


class AsyncHostLoop(HostLoop):
    """A process's loop in async mode. The first process fetches all but the shards of the state."""

    _own_state: Mapping[str, Any] = {}  # As fetched, until its shards have been taken.

    def is_stopped(self, cursor: Cursor) -> bool:
        """It may be true in one process first. All then read the same end of the pass."""
        is_known = self._is_stopped or self._agent.stopped
        return is_known and self._is_for_training(cursor)

    def state_for_checkpoint(self) -> dict[str, Any]:
        """One process may take it alone, and can then bring no more work to the weights."""
        state = super().state_for_checkpoint()
        for place, cursor in zip(state["samplers"], self.samplers.cursors, strict=False):
            if isinstance(cursor.share, ProcessShare) and not self._has_finished:
                (done := Spans(range(*each) for each in place["done"])).remove(cursor.share.recent)
                place["done"] = [[each.start, each.stop] for each in done]
        return state

    def flush(self) -> None:
        """It also brings all the work that the host has heard of."""
        self._is_saving = self.rank.meet("flush()", self._is_saving, any)
        self._is_saving |= self._samples.clear_recent()
        super().flush()

    def export_state(self) -> bytes:
        if self._host.is_first:
            return super().export_state()
        if not self._is_sharded or not self.rank.steps:
            return serialization.pack({"optimizers": None, "objects": {}})
        objects = {k: v for k, v in self._script.export_objects().items() if holds_shards(v)}
        optimizers = self._script.export_optimizers(self.rank)
        return serialization.pack({"optimizers": optimizers, "objects": objects})

    def on_enter(self, state: bytes | bytearray | None) -> None:
        """Each process takes its shards from its own state, and all else from the first's.

        The leader's processes may have exported theirs a step apart, and counters must not differ.
        """
        if self._is_sharded:
            self._own_state = own = serialization.unpack(state) if state else {}
            if state and self._host.is_first:
                optimizers = own["optimizers"] and own["optimizers"][0]
                state = serialization.pack(without_shards(own | {"optimizers": optimizers}))
        super().on_enter(self._host.share("IBSync()", state or b"") or None)

    def _import_state(self, state: dict[str, Any]) -> None:
        own, self._own_state = self._own_state, {}
        if self._is_sharded:
            if exported := state["optimizers"] and own.get("optimizers"):
                exported = with_shards(state["optimizers"], exported[0]), exported[1]
            shards = own.get("objects", {})
            objects = {k: with_shards(v, shards.get(k)) for k, v in state["objects"].items()}
            objects = {name: each for name, each in objects.items() if each is not None}
            state |= {"optimizers": exported, "objects": objects}
        super()._import_state(state)


def _as_array(message: Call | CallResult) -> Any:
    return np.frombuffer(message.SerializeToString(), np.uint8)
