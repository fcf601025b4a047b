"""`Job`: one rank's life in a job, from joining it to agreeing on the last weights.

Both front ends stand on it, in both modes. It runs on one asyncio loop; the solvers' own work on
the data path needs neither the loop nor this process.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from ibsync import forks
from ibsync.channels import interfaces
from ibsync.cluster.cluster import Cluster, MakeCluster, rendezvous
from ibsync.cluster.control_pb2 import Failure, JoinRequest, Member, View
from ibsync.cluster.rendezvous.client import find_memory, is_rejoining
from ibsync.cluster.rendezvous.requests import from_failure, to_failure
from ibsync.cluster.tcp.connection import format_address
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import UNENCRYPTED, Settings
from ibsync.errors import ClosedError, ClusterError, CutOffError, IBSyncError
from ibsync.sync.job.data_path import DataPath
from ibsync.sync.job.delivery import DeliveryBarrier
from ibsync.sync.job.load_fence import LoadFence
from ibsync.sync.job.result import LoadedStateTransfer, ResultTransfer
from ibsync.sync.job.stages import Stages
from ibsync.sync.job.status import StatusAggregator, mask_bytes
from ibsync.sync.job_pb2 import FLUSHED, HASHED, READY, JobMessage, Load, Report, Summary

log = logging.getLogger("ibsync")

_T = TypeVar("_T")

_TICK_S = 0.1
_RETRY_PAUSE_S = 0.1
_EAGER_TICK_S = 0.004  # While the job waits for this rank's data path.


class Program(Protocol):
    """What runs on a job. Its payloads are lost when the view changes, so it must then resend."""

    @property
    def own_steps(self) -> int:
        """How many steps this rank's solvers have taken."""

    @property
    def solvers(self) -> int:
        """How many of them are alive."""

    def on_view(self, view: View) -> None: ...
    def on_payload(self, sender: int, payload: bytes) -> None: ...


class Job:
    """A rank's membership and stage. Only `check` and the properties are safe on other threads."""

    def __init__(
        self,
        launch: LaunchConfig,
        settings: Settings,
        path: DataPath,
        make_cluster: MakeCluster | None = None,
    ) -> None:
        self.rank = 0
        self.view = View()
        self.joined_late = False
        self.error: BaseException | None = None
        self.resumed_steps = 0  # Those of the checkpoint from which the job started.
        self.loads = LoadFence(path)
        self._delivery = DeliveryBarrier(path)
        self._launch = interfaces.with_addresses(launch, settings.network)
        self._settings, self._path = settings, path
        self._make_cluster = make_cluster
        self._cluster: Cluster | None = None
        self._program: Program
        self._other_steps = 0
        self._ticker: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._urgent = asyncio.Event()
        self._aggregator: StatusAggregator | None = None
        self._report: Report | None = None  # The last one sent in this view.
        self._stages = Stages(path)
        self._started = self._agreed = self._finished = self._aborted = False
        self._loaded = LoadedStateTransfer(self._send)
        self._result = ResultTransfer(self._send)
        forks.disown_in_child(self, Job._disown)

    @property
    def leader(self) -> int:
        return self.view.members[0].rank

    @property
    def ranks(self) -> list[int]:
        return [member.rank for member in self.view.members]

    @property
    def member(self) -> Member:
        return next(member for member in self.view.members if member.rank == self.rank)

    @property
    def is_leader(self) -> bool:
        return self.leader == self.rank and self.error is None

    @property
    def steps(self) -> int:
        """Over the whole job. Other ranks' steps are known a moment late."""
        return self._other_steps + self._program.own_steps

    async def find_memory(self, description: Mapping[str, str]) -> Path | None:
        """Before `start`: return the file that shows this rank to be a restarted one, if any."""
        return await find_memory(self._launch, {**description, **self._settings.describe()})

    async def start(
        self,
        program: Program,
        description: Mapping[str, str],
        cores: bytes = b"",
        progress: Sequence[int] = (),
    ) -> None:
        """Return when the first ranks are all ready, and this one is.

        Ranks whose descriptions differ do not start. Those with the same `cores` share cores. Of
        the ranks that form a job, the one with the highest `progress` becomes rank 0.
        """
        self._program, settings = program, self._settings
        request = JoinRequest(
            description={**description, **settings.describe()},
            solvers=program.solvers,
            cores=cores,
            progress=progress,
        )
        cluster = await self._enter(request)
        self.rank, self.joined_late = cluster.rank, cluster.path_config is not None
        if not cluster.is_alone:
            port, own = cluster.gateway.port, cluster.member
            log.info("Rank %d of %d, on port %d", self.rank, len(cluster.members), port)
            if own.port != port or not interfaces.interface_with(own.host):
                log.info("Other ranks know this one as %s", format_address(own.host, own.port))
            if settings.network.encrypt == "off":
                log.warning(UNENCRYPTED)
        self._path.start(
            cluster, lambda rank, data: self._send(rank, JobMessage(path_payload=data))
        )
        self.on_view(cluster.view)
        self._ticker = asyncio.create_task(self._tick_forever())
        await self.until(lambda: self._started)

    async def _enter(self, request: JoinRequest) -> Cluster:
        """Become a member. If a rank or the network fails meanwhile, begin again."""
        settings, launch = self._settings, self._launch
        timeout_s = settings.rejoin_timeout if is_rejoining(launch) else settings.join_timeout
        while True:
            cluster = await rendezvous(
                launch, request, timeout_s, settings.peer_timeout, self._make_cluster
            )
            self._cluster = cluster
            try:
                await cluster.start(await self._path.open(cluster), self)
                return cluster
            except BaseException as error:
                if not cluster.may_retry(error):
                    cluster.abort(error)
                    raise
                log.warning("%s Trying again", error)
                await asyncio.sleep(_RETRY_PAUSE_S)
                launch = await cluster.suspend(error, has_trained=False)
                self._path.close()

    def resume(self, steps: int) -> None:
        """Count from a checkpoint's steps, unless this rank has joined a job that has a count."""
        if not self.joined_late:
            self.resumed_steps = steps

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

    def notify(self) -> None:
        """Have `until` test its conditions again."""
        self._changed.set()

    def send(self, rank: int, payload: bytes) -> None:
        """Send to the leader's program, or from it."""
        self._send(rank, JobMessage(payload=payload))

    async def converge(self, loaded_state: bytes = b"") -> None:
        """Call after the last merge. Return when all ranks have, and hold the same bits.

        `loaded_state` is the part of a last load that the data path does not carry.
        """
        self._stages.is_converging, self._loaded.own = True, loaded_state
        self.loads.release()
        self._urgent.set()
        await self.until(lambda: self._agreed)

    async def fetch_loaded_state(self) -> bytes:
        """On the leader of a job that has converged: what a rank has given to `converge`."""

        def has_come() -> bool:
            found = self._aggregator.find_loaded_state() if self._aggregator else None
            return found is not None and self._loaded.fetch(*found)

        await self.until(has_come)
        return bytes(self._loaded.fetched)

    async def conclude(self, last_work: Callable[[], Awaitable[bytes]] | None = None) -> bytes:
        """End a job that has converged. The leader first does `last_work`, and all get its result.

        If the leader dies at it, the next one starts it again.
        """
        await self.until(lambda: self._finished or self.is_leader)
        if not self._finished:
            self._result.offer(await last_work() if last_work else b"", self.view)
            await self.until(lambda: self._result.is_delivered)
            self._finished = True
            self._tell_all(JobMessage(finish=True))
        return self._result.content

    async def begin_load(self, spans: Sequence[Load.Span], fills: Sequence[Load.Fill] = ()) -> None:
        """Return when no other rank is loading, and all earlier deltas have reached their owners.

        `end_load` must follow, unless this rank leaves. The load is then taken back.
        """
        self.loads.request(self.rank, spans, fills)
        self._urgent.set()
        await self.until(lambda: self.loads.is_granted)

    async def end_load(self, thawed: int = 0) -> None:
        """`thawed` has a bit for each tensor that was filled. Then it waits until all have them."""
        if thawed:
            await self.until(lambda: self.loads.is_filled)
            assert self.loads.wanted
            for fill in self.loads.wanted.fills if len(self.ranks) == 1 else ():
                self._path.publish_alone(fill.start, fill.end)
            self._path.thawed |= thawed
        self.loads.release()
        self._urgent.set()

    async def deliver_all(self) -> None:
        """Return once the data path holds all that any rank had merged at the call."""
        number = self._delivery.request()
        self._urgent.set()
        await self.until(lambda: self._delivery.passed >= number)

    async def hand_over(self) -> bool:
        """Before leaving: pass on all that only this rank holds. Return whether others have it."""
        deadline = time.monotonic() + self._settings.peer_timeout
        try:
            for done in (self._path.is_settled, self._path.is_drained):
                while not done() and time.monotonic() < deadline:
                    self.check()
                    await asyncio.sleep(_EAGER_TICK_S)
                self._path.retire()
            self.check()
        except IBSyncError:
            return False
        return len(self.view.members) > 1 and self._path.is_settled() and self._path.is_drained()

    def abort(self, error: IBSyncError) -> None:
        """End the job on every rank."""
        if self.error is None and self.view.members:
            self._aborted = True
            failure = to_failure(error)
            failure.reason = f"Rank {self.rank} ended the job: {failure.reason}"
            if self.is_leader:
                self._tell_all(JobMessage(abort=failure.SerializeToString()))
            else:
                self._send(self.leader, JobMessage(abort=failure.SerializeToString()))
        self.fail(error)

    async def close(self, reason: str = "it left.") -> None:
        """Leave at once. `reason` ends a sentence in the others' logs. It may be called again."""
        if self._ticker:
            self._ticker.cancel()
        if cluster := self._cluster:
            self._cluster = None
            await cluster.close(reason, job_has_ended=self._finished or self._aborted)
        self.loads.close()
        self._path.close()

    async def suspend(self) -> LaunchConfig:
        """After a `CutOffError`, in place of `close`: return the launch for the next `Job`."""
        cluster, self._cluster = self._cluster, None
        assert cluster and self.error
        try:
            return await cluster.suspend(self.error, has_trained=self._started)
        finally:
            await self.close()

    def fail(self, error: BaseException) -> None:
        if self.error is None and not self._finished:
            self.error = error
        self._stop_deciding()
        self.notify()

    def on_view(self, view: View) -> None:
        _log_change(self.view, view, self._path.takeover)
        self.view = view
        self._stages.on_view(view, has_changes=self.loads.on_view(self.ranks))
        self._path.on_view(view)
        self._delivery.on_view()
        self._aggregator = StatusAggregator(view, self.steps) if self.is_leader else None
        self._report = None
        self._loaded.on_view()
        self._urgent.set()
        self._result.on_view(view)
        self._program.on_view(view)
        self.notify()

    def on_message(self, sender: int, payload: bytes) -> None:
        message = JobMessage.FromString(payload)
        kind = message.WhichOneof("body")
        if kind == "abort":
            self._aborted = True
            if self.is_leader:
                self._tell_all(message)
            self.fail(from_failure(Failure.FromString(message.abort)))
        elif kind == "finish":
            if not self._agreed:
                self.fail(ClusterError("The job finished just as this rank joined it."))
            self._finished = True
            self._stop_deciding()
        elif kind in ("result_piece", "result_bytes"):
            self._result.on_message(sender, message)
        elif message.epoch != self.view.epoch or self.error:
            return
        elif kind == "payload":
            self._program.on_payload(sender, message.payload)
        elif kind == "path_payload":
            self._path.on_payload(sender, message.path_payload)
        elif kind in ("loaded_offset", "loaded_piece"):
            self._loaded.on_message(sender, message)
        elif kind == "report" and self._aggregator and self._aggregator.add(sender, message.report):
            self._urgent.set()
        elif kind == "summary":
            self._take_summary(message.summary)
        self.notify()

    def _take_summary(self, summary: Summary) -> None:
        self._other_steps = max(self._other_steps, summary.other_steps)
        self.resumed_steps = max(self.resumed_steps, summary.resumed_steps)
        self._path.on_solvers(summary.solvers)
        has_work = self.loads.take_summary(summary) | self._delivery.take_summary(summary.delivery)
        if has_work or summary.stage != self._stages.lowest:
            self._urgent.set()
        self._stages.lowest = summary.stage
        if self._cluster and summary.stage >= FLUSHED:
            self._cluster.set_join_terms("The job is finishing, and takes no more ranks.")
        elif self._cluster and summary.stage == READY and not self._started:
            self._cluster.set_join_terms(self._path.join_terms)
        self._started |= summary.stage >= READY
        self._agreed |= summary.stage == HASHED

    def _send(self, rank: int, message: JobMessage) -> None:
        message.epoch = self.view.epoch
        payload = message.SerializeToString()
        if rank == self.rank:
            asyncio.get_running_loop().call_soon(self._deliver_to_self, payload)
        elif self._cluster:
            self._cluster.send(rank, payload)

    def _deliver_to_self(self, payload: bytes) -> None:
        try:
            if self._cluster:
                self.on_message(self.rank, payload)
        except Exception as error:
            self.fail(error)

    def _tell_all(self, message: JobMessage) -> None:
        """Tell the others that the job is over, well or badly."""
        for member in self.view.members:
            if member.rank != self.rank:
                self._send(member.rank, message)
        self._stop_deciding()

    def _stop_deciding(self) -> None:
        if self._cluster:
            self._cluster.stop_deciding(self.error)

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
            if is_rejoining(self._launch) and not self._started and self._may_retry(error):
                self.fail(CutOffError(error))
            else:  # A job starts whole or not at all. Later, one rank's trouble is its own.
                (self.fail if self._started or self.joined_late else self.abort)(error)
        except Exception as error:
            self.fail(error)

    def _may_retry(self, error: IBSyncError) -> bool:
        return self._cluster is not None and self._cluster.may_retry(error)

    async def _tick(self) -> bool:
        """Advance the stage and report it. Return True to poll again soon."""
        cluster = self._cluster
        assert cluster
        cluster.tick(self._path.silent_s())
        eager = await self._stages.advance()
        eager |= await self.loads.advance(self.rank, self.ranks)
        eager |= self._delivery.advance()
        report = Report(
            stage=self._stages.own,
            steps=self._program.own_steps,
            digest=self._stages.digest,
            solvers=self._program.solvers,
            resumed_steps=self.resumed_steps,
            load=self.loads.wanted,
            fenced=self.loads.fenced,
            filled=self.loads.filled,
            thawed=mask_bytes(self._path.thawed),
            loaded_bytes=len(self._loaded.own),
            delivery=self._delivery.report(),
        )
        if report != self._report:
            self._report = report
            self._send(self.leader, JobMessage(report=report))
        if self._aggregator and cluster.settled:
            try:
                news = self._aggregator.news()
            except ClusterError as error:
                self.abort(error)
                return False
            for rank, summary in news.items():
                self._send(rank, JobMessage(summary=summary))
        return eager


def _log_change(old: View, new: View, takeover: str) -> None:
    before, after = ({each.rank: each.host for each in view.members} for view in (old, new))
    for rank in sorted(before.keys() - after.keys()):
        reason = new.departures.get(rank, "it could not be reached.")
        log.warning("Rank %d on %s is gone: %s%s", rank, before[rank], reason, takeover)
    for rank in sorted(after.keys() - before.keys()) if before else []:
        log.info("Rank %d on %s has joined", rank, after[rank])
    if before and min(before) != min(after):
        log.info("Rank %d now leads the job", min(after))
