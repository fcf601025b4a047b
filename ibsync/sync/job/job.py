"""One rank's part in a job, from joining it to agreeing on the last weights.

`IBSync` and `ib-train` both stand on this. It runs on one asyncio loop; the solvers' own work
with the buffer (`exchange`) needs neither the loop nor this process.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from ibsync import forks
from ibsync.channels import interfaces
from ibsync.cluster import control_pb2 as control
from ibsync.cluster.control_pb2 import Envelope, JoinRequest, Load, Member, Report, View
from ibsync.cluster.membership.node import Node
from ibsync.cluster.rendezvous.enter import enter
from ibsync.cluster.rendezvous.server import from_failure, to_failure
from ibsync.cluster.tcp.key import load_key
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import Settings
from ibsync.engine import _native
from ibsync.errors import ClosedError, ClusterError, IBSyncError
from ibsync.sync.engines.rails import Rails
from ibsync.sync.engines.readiness import ReadinessCheck
from ibsync.sync.job.load_fence import LoadFence
from ibsync.sync.job.result import ResultTransfer
from ibsync.sync.job.status import StatusAggregator
from ibsync.sync.merge.context import Weights

log = logging.getLogger("ibsync")

_T = TypeVar("_T")

_TICK_S = 0.1
_EAGER_TICK_S = 0.004  # While the job waits for this rank's engines.
_SOLO_CHUNK_FLOATS = 1024
_HASHED_FLOATS = 1 << 16  # At a time.


@dataclass(frozen=True)
class Model:
    floats: int
    solvers: int  # On this rank.
    description: Mapping[str, str]  # Ranks whose descriptions differ do not start.
    first_weights: Weights | None  # Used on rank 0 only.
    cores: bytes = b""  # The same for ranks that compete for the same cores.


class Program(Protocol):
    """What runs on a job. Its payloads are lost when the view changes, so it must then resend."""

    def on_view(self, view: View) -> None: ...
    def on_payload(self, sender: int, payload: bytes) -> None: ...


class Job:
    def __init__(self, launch: LaunchConfig, settings: Settings) -> None:
        """Checks the network settings at once. Make it on the loop that is to run it."""
        self.settings = settings
        self.rails = Rails(settings.network, launch.loopback_only)
        self.rank = 0
        self.view = View()
        self.joined_late = False
        self.error: BaseException | None = None
        self.program: Program | None = None
        self.buffer: _native.Buffer
        self.count_steps: Callable[[], int] = lambda: 0  # This rank's.
        self.other_steps = 0
        self.resumed_steps = 0  # Those of the checkpoint from which the job started.
        self.loads = LoadFence()
        self.solvers = 0  # This rank's; the owner lowers it if one dies.
        self._launch = launch
        self._host = interfaces.address_of(name) if (name := settings.network.interface) else ""
        self._key = None if launch.alone else load_key()
        self._node: Node | None = None
        self._ticker: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._urgent = asyncio.Event()
        self._readiness = ReadinessCheck(self.rails, settings)
        self._aggregator: StatusAggregator | None = None
        self._report: Report | None = None  # The last one sent in this view.
        self._stage = self._job_stage = control.STARTING
        self._digest = b""
        self._started = self._converging = self._agreed = False
        self._result = ResultTransfer(self._send)
        self._finished = False
        forks.disown_in_child(self, Job._disown)

    @property
    def leader(self) -> int:
        return self.view.members[0].rank

    @property
    def member(self) -> Member:
        return next(member for member in self.view.members if member.rank == self.rank)

    @property
    def is_leader(self) -> bool:
        return self.leader == self.rank and self.error is None

    @property
    def steps(self) -> int:
        """Over the whole job. Other ranks' steps are known a moment late."""
        return self.other_steps + self.count_steps()

    async def start(self, model: Model) -> None:
        """Return when this rank holds the job's weights and the first ranks are all ready."""
        self.solvers = model.solvers
        if self._key is None:
            self.buffer = _native.Buffer(model.floats, _SOLO_CHUNK_FLOATS, 1)
            assert model.first_weights is not None
            self.buffer.load(model.first_weights)
            view = View(
                epoch=1,
                members=[Member(host="127.0.0.1", solvers=model.solvers, cores=model.cores)],
            )
        else:
            view = await self._enter(model)
        self.on_view(view)
        self._ticker = asyncio.create_task(self._tick_forever())
        await self.until(lambda: self._started)

    async def _enter(self, model: Model) -> View:
        assert self._key is not None
        application = JoinRequest(
            description={**model.description, **self.settings.describe()},
            solvers=model.solvers,
            cores=model.cores,
            host=self._host,
            ability=self.rails.ability,
        )
        timeout_s = self.settings.join_timeout
        entry = await enter(self._launch, self._key, application, self.rails, timeout_s)
        self.rank, self.joined_late = entry.rank, entry.view.epoch > 1
        await self.rails.try_out(entry, self.settings.peer_timeout, timeout_s)
        self._node = Node(
            entry, self._key, application, self.rails, self.settings.peer_timeout, self
        )
        if self.settings.mode == "sync":
            self.refuse_joiners("A job in sync mode takes no more ranks once it has started.")
        member = next(each for each in entry.view.members if each.rank == self.rank)
        first_weights = None if self.rank else model.first_weights
        self.buffer = self.rails.start(entry.plan, member, model.floats, first_weights)
        log.info("Rank %d of %d, on port %d", self.rank, len(entry.view.members), member.port)
        for index, channel in enumerate(self.rails.channels):
            log.info("Channel %d: %s", index, channel.description)
        return entry.view

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a condition, which is tested after every event. Raise if the job fails."""
        while True:
            self.check()
            if condition():
                return
            self._changed.clear()
            await self._changed.wait()

    async def guard(self, work: Awaitable[_T]) -> _T:
        """Wait for other work, but no longer than the job lives."""
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Marks it seen.
        task.add_done_callback(lambda _: self.notify())
        try:
            await self.until(task.done)
        finally:
            task.cancel()
        return task.result()

    def check(self) -> None:
        """Raise if the job has failed. Safe on any thread."""
        if self.error:
            raise self.error

    def _disown(self) -> None:
        self.error = ClosedError("An IBSync cannot be used after a fork. Make one in this process.")

    def refuse_joiners(self, reason: str) -> None:
        if self._node:
            self._node.reception.refusal = reason

    def notify(self) -> None:
        """Have `until` test its conditions again."""
        self._changed.set()

    def send(self, rank: int, payload: bytes) -> None:
        """Send to the leader's program, or from it."""
        self._send(rank, Envelope(payload=payload))

    async def converge(self) -> None:
        """Call after the last merge. Return when all ranks have, and hold the same bits."""
        self._converging = True
        self._urgent.set()
        await self.until(lambda: self._agreed)

    async def conclude(self, last_work: Callable[[], Awaitable[bytes]] | None = None) -> bytes:
        """End a job that has converged. The leader first does `last_work`, and all get its result.

        If the leader dies at it, the next one starts it again.
        """
        await self.until(lambda: self._finished or self.is_leader)
        if not self._finished:
            self._result.offer(await last_work() if last_work else b"", self.view)
            await self.until(lambda: self._result.is_delivered)
            self._finished = True
            self._tell_all(Envelope(finish=True))
        return self._result.content

    async def begin_load(self, spans: Sequence[Load.Span]) -> None:
        """Return when no other rank is loading, and all earlier deltas have reached their owners.

        `end_load` must follow.
        """
        self.loads.request(self.rank, spans)
        self._urgent.set()
        await self.until(lambda: self.loads.is_granted)

    async def end_load(self) -> None:
        self.loads.release()
        self._urgent.set()

    async def hand_over(self) -> None:
        """Before leaving a job that goes on: pass on all that only this rank holds."""
        deadline = time.monotonic() + self.settings.peer_timeout
        try:
            for done in (self._is_settled, self._is_drained):
                while not done() and time.monotonic() < deadline:
                    self.check()
                    await asyncio.sleep(_EAGER_TICK_S)
                self.rails.retire()
        except IBSyncError:
            return
        if not (self._is_settled() and self._is_drained()):
            log.warning("Leaving before the other ranks have confirmed this rank's last changes")

    def abort(self, error: IBSyncError) -> None:
        """End the job on every rank."""
        if self.error is None and self.view.members:
            failure = to_failure(error)
            failure.reason = f"Rank {self.rank} ended the job: {failure.reason}"
            if self.is_leader:
                self._tell_all(Envelope(abort=failure))
            else:
                self._send(self.leader, Envelope(abort=failure))
        self.fail(error)

    async def close(self, farewell: str = "it left.") -> None:
        """Leave at once, and free everything. `farewell` ends a sentence in the others' logs."""
        if self._ticker:
            self._ticker.cancel()
        if node := self._node:
            self._node = None
            await node.close(farewell)
        self.rails.close()

    def fail(self, error: BaseException) -> None:
        if self.error is None and not self._finished:
            self.error = error
        if self._node:
            self._node.stop_deciding()
        self.notify()

    def on_view(self, view: View) -> None:
        self._log_change(view)
        self.view = view
        self.rails.begin_epoch(view)
        self.buffer.alone = len(view.members) == 1
        self.buffer.solvers = sum(member.solvers for member in view.members)
        self._aggregator = StatusAggregator(view, self.steps) if self.is_leader else None
        self._report, self._job_stage = None, control.STARTING
        self._stage = min(self._stage, control.FLUSHED)
        self._urgent.set()
        self._result.on_view(view)
        if self.program:
            self.program.on_view(view)
        self.notify()

    def _log_change(self, view: View) -> None:
        before = {member.rank: member.host for member in self.view.members}
        after = {member.rank: member.host for member in view.members}
        for rank in sorted(before.keys() - after.keys()):
            reason = view.departures.get(rank, "it could not be reached.")
            log.warning(
                "Rank %d on %s is gone: %s Its chunks are taken over", rank, before[rank], reason
            )
        for rank in sorted(after.keys() - before.keys()) if before else []:
            log.info("Rank %d on %s has joined", rank, after[rank])
        if before and min(before) != min(after):
            log.info("Rank %d now leads the job", min(after))

    def on_message(self, sender: int, envelope: Envelope) -> None:
        kind = envelope.WhichOneof("body")
        if kind == "abort":
            if self.is_leader:
                self._tell_all(envelope)
            self.fail(from_failure(envelope.abort))
        elif kind == "finish":
            if not self._agreed:
                self.fail(ClusterError("The job finished just as this rank joined it."))
            self._finished = True
            if self._node:
                self._node.stop_deciding()
        elif kind in ("result_piece", "result_bytes"):
            self._result.on_message(sender, envelope)
        elif envelope.epoch != self.view.epoch or self.error:
            return
        elif kind == "payload" and self.program:
            self.program.on_payload(sender, envelope.payload)
        elif (
            kind == "report" and self._aggregator and self._aggregator.add(sender, envelope.report)
        ):
            self._urgent.set()
        elif kind == "summary":
            self._take_summary(envelope.summary)
        self.notify()

    def _take_summary(self, summary: control.Summary) -> None:
        self.other_steps = max(self.other_steps, summary.other_steps)
        self.resumed_steps = max(self.resumed_steps, summary.resumed_steps)
        if self.loads.take_summary(summary):
            self._urgent.set()
        if self.buffer.solvers != summary.solvers:
            self.buffer.solvers = summary.solvers
        if summary.stage != self._job_stage:
            self._job_stage = summary.stage
            self._urgent.set()
        self._started |= summary.stage >= control.READY
        self._agreed |= summary.stage == control.HASHED
        if summary.stage >= control.FLUSHED:
            self.refuse_joiners("The job is finishing, and takes no more ranks.")
        if self._node:
            self._node.reception.started = self._started

    def _send(self, rank: int, envelope: Envelope) -> None:
        envelope.epoch = self.view.epoch
        if rank == self.rank:
            asyncio.get_running_loop().call_soon(self._deliver_to_self, envelope)
        elif self._node:
            self._node.send(rank, envelope)

    def _deliver_to_self(self, envelope: Envelope) -> None:
        try:
            self.on_message(self.rank, envelope)
        except Exception as error:
            self.fail(error)

    def _tell_all(self, envelope: Envelope) -> None:
        """Tell the others that the job is over, well or badly."""
        for member in self.view.members:
            if member.rank != self.rank:
                self._send(member.rank, envelope)
        if self._node:
            self._node.stop_deciding()

    async def _tick_forever(self) -> None:
        try:
            while self.error is None:
                self._urgent.clear()
                eager = await self._tick()
                self.notify()
                timer = asyncio.get_running_loop().call_later(
                    _EAGER_TICK_S if eager else _TICK_S, self._urgent.set
                )
                await self._urgent.wait()
                timer.cancel()
        except IBSyncError as error:
            # A job starts whole or not at all. Later, one rank's trouble is its own.
            (self.fail if self._started or self.joined_late else self.abort)(error)
        except Exception as error:
            self.fail(error)

    async def _tick(self) -> bool:
        """Return whether this rank's next stage is only a matter of time."""
        if self._node:
            proved = self._stage >= control.READY  # Until then, the proof judges silence.
            links = self.rails.links(self.rails.statuses()) if proved else {}
            self._node.tick({rank: link.silent_s for rank, link in links.items()})
        eager = await self._advance_stage()
        eager |= await self.loads.advance(self.buffer)
        report = Report(
            stage=self._stage,
            steps=self.count_steps(),
            digest=self._digest,
            solvers=self.solvers,
            resumed_steps=self.resumed_steps,
            load=self.loads.wanted,
            fenced=self.loads.fenced,
        )
        if report != self._report:
            self._report = report
            self._send(self.leader, Envelope(report=report))
        if self._aggregator and (self._node is None or self._node.settled):
            try:
                news = self._aggregator.news()
            except ClusterError as error:
                self.abort(error)
                return False
            for rank, summary in news.items():
                self._send(rank, Envelope(summary=summary))
        return eager

    async def _advance_stage(self) -> bool:
        if self._stage == control.STARTING:
            if not self._readiness.holds(self.view):
                return True
            self._stage = control.READY
        if self._stage == control.READY and self._converging:
            if not self._is_settled():
                return True
            self._stage = control.FLUSHED
        if self._stage == self._job_stage == control.FLUSHED:
            if not self._is_drained():
                return True
            self._stage = control.DRAINED
        if self._stage == self._job_stage == control.DRAINED:
            epoch = self.view.epoch
            if len(self.view.members) > 1:
                self._digest = await asyncio.to_thread(self._hash_weights)
            if epoch == self.view.epoch:
                self._stage = control.HASHED
        return False

    def _is_settled(self) -> bool:
        return self.buffer.settled >= self.buffer.tickets

    def _is_drained(self) -> bool:
        return all(status.drained for status in self.rails.statuses())

    def _hash_weights(self) -> bytes:
        digest, room = hashlib.sha256(), np.empty(_HASHED_FLOATS, np.float32)
        for start in range(0, self.buffer.floats, room.size):
            part = room[: self.buffer.floats - start]
            self.buffer.read_part(part, start)
            digest.update(part.data)
        return digest.digest()
