"""The rendezvous's server, which admits ranks: first to form a job, and then while it runs.

A rank that comes to a running job asks twice. The `Welcome` to its first request tells it how to
open its data path, and its second request has that path's endpoint. So nobody waits for it.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from ibsync.cluster.control_pb2 import (
    Admission,
    Envelope,
    JobInfo,
    JoinRequest,
    Member,
    Redirect,
    View,
    Welcome,
)
from ibsync.cluster.event_loop import within
from ibsync.cluster.membership.node import Node
from ibsync.cluster.rendezvous.requests import check_families, check_request, to_failure
from ibsync.cluster.tcp.connection import Connection, is_loopback
from ibsync.cluster.tcp.listener import Listener, reject
from ibsync.errors import ClusterError, IBSyncError, InputError

log = logging.getLogger("ibsync")

_MAX_QUEUE = 8192  # Twice the most ranks of a job.


@dataclass(frozen=True)
class JoinTerms:
    """What a running job's data path asks of a rank that joins."""

    path_config: bytes
    check_endpoint: Callable[[bytes, str], None]  # Raises at one, of this host, that is of no use.


@dataclass(eq=False)
class PendingRank:
    """A client that has asked to join."""

    connection: Connection
    request: JoinRequest

    @property
    def host(self) -> str:
        return self.request.host or self.connection.remote_host

    def refuse(self, error: Exception) -> None:
        self.connection.send(Envelope(refusal=to_failure(error)))
        self.connection.close()


class RendezvousServer:
    """Answers requests to join. Every rank has one, and all but the leader's redirect them."""

    def __init__(self, listener: Listener, own: JoinRequest) -> None:
        self._listener, self._own = listener, own
        self._queue: asyncio.Queue[PendingRank] = asyncio.Queue(_MAX_QUEUE)
        self._terms: JoinTerms | str | None = None

    def add(self, connection: Connection, first: Envelope) -> None:
        if first.HasField("join_request") and not self._queue.full():
            self._queue.put_nowait(PendingRank(connection, first.join_request))
        else:
            reject(connection, first)

    def set_terms(self, terms: JoinTerms | str) -> None:
        """Admit ranks on these terms, or refuse them for this reason. Until then they wait."""
        self._terms = terms

    def close(self) -> None:
        self._listener.close()
        while not self._queue.empty():
            self._queue.get_nowait().connection.close()

    async def form_job(
        self, clients: int, timeout_s: float
    ) -> tuple[Admission, dict[int, Connection]]:
        """Admit the first ranks. Return rank 0's admission, and the connections to the others."""
        # A waiting client says nothing, so a read ends only when it has gone.
        waiting: dict[PendingRank, asyncio.Task[Envelope]] = {}
        self._listener.serve(self.add)
        try:
            await self._wait_for_clients(waiting, clients, timeout_s)
            pending = _in_order_of_rank(list(waiting))
            # The server's address is the one that its clients already reach it by.
            reached_by = (each.connection.local_host for each in pending)
            own_host = self._own.host or min(reached_by, key=is_loopback, default="127.0.0.1")
            members = [_make_member(0, 0, own_host, self._own)]
            for rank, each in enumerate(pending, 1):
                members.append(_make_member(rank, rank, _host_of(each, own_host), each.request))
        except BaseException as error:
            for each in waiting:
                each.refuse(as_known(error))
            raise
        finally:
            self._listener.serve(None)
            for read in waiting.values():
                read.cancel()
        await asyncio.gather(*waiting.values(), return_exceptions=True)
        job = JobInfo(
            id=secrets.randbits(64),
            # Room for ranks that join later. Each slot costs a bit in every datagram.
            slots=(len(members) + max(16, len(members) // 4) + 31) // 32 * 32,
            port=self._listener.port,
            first_ranks=len(members),
        )
        view = View(epoch=1, members=members, next_rank=len(members))
        connections = {rank: each.connection for rank, each in enumerate(pending, 1)}
        for rank, connection in connections.items():
            connection.send(Envelope(admission=Admission(job=job, view=view, rank=rank)))
        return Admission(job=job, view=view, rank=0), connections

    async def serve_job(self, job: JobInfo, node: Node) -> None:
        """Answer requests to a running job, one at a time, until cancelled."""
        while True:
            pending = await self._queue.get()
            try:
                while self._terms is None or not node.settled:
                    await asyncio.sleep(0.02)
                self._answer(pending, job, node, self._terms)
            except IBSyncError as error:
                log.warning("Turned away a rank from %s: %s", pending.host, error)
                pending.refuse(error)
            except asyncio.CancelledError:
                pending.connection.close()
                raise

    async def _wait_for_clients(
        self, waiting: dict[PendingRank, asyncio.Task[Envelope]], clients: int, timeout_s: float
    ) -> None:
        deadline = time.monotonic() + timeout_s
        while True:
            for pending in [each for each, read in waiting.items() if read.done()]:
                log.warning("The client on %s went away before the start", pending.host)
                del waiting[pending]
                pending.connection.close()
            if len(waiting) == clients:
                return
            if time.monotonic() > deadline:
                hosts = ", ".join(each.host for each in waiting)
                raise ClusterError(
                    f"Only {len(waiting)} of {clients} clients joined within {timeout_s:g} s"
                    f"{f' ({hosts})' if hosts else ''}. Start the others with this machine's "
                    f"address and port {self._listener.port}, or raise --join-timeout. "
                    f"{self._listener.last_refusal}".strip()
                )
            try:
                pending = await within(self._queue.get(), 0.25)
            except asyncio.TimeoutError:
                continue
            launches = {each.description.get("launch") for each in (self._own, pending.request)}
            if len(launches) > 1 or pending.request.HasField("job"):
                pending.refuse(ClusterError("Another job has this port. Choose another."))
                continue
            waiting[pending] = read = asyncio.create_task(pending.connection.receive())
            read.add_done_callback(lambda task: task.cancelled() or task.exception())
            check_request(self._own, pending.request, pending.host)
            notice = f"{len(waiting)} of {clients} clients have joined"
            log.info("%s (%s)", notice, pending.host)
            pending.connection.send(Envelope(notice=notice))

    def _answer(
        self, pending: PendingRank, job: JobInfo, node: Node, terms: JoinTerms | str
    ) -> None:
        connection, request, view = pending.connection, pending.request, node.view
        leader = view.members[0]
        if isinstance(terms, str):
            raise ClusterError(terms)
        if leader.rank != node.rank:
            host = connection.local_host if is_loopback(leader.host) else leader.host
            connection.send(Envelope(redirect=Redirect(host=host, port=leader.port)))
            connection.close()
            return
        check_request(self._own, request, pending.host)
        free = set(range(job.slots)) - {member.slot for member in view.members}
        if not free:
            raise ClusterError(f"The job is full: it has room for {job.slots} ranks.")
        host = _host_of(pending, leader.host)
        if not request.HasField("job"):
            welcome = Welcome(job=job, host=host, path_config=terms.path_config)
            connection.send(Envelope(welcome=welcome))
            connection.close()
            return
        if request.job != job.id:
            raise ClusterError("Another job has this port. Choose another.")
        terms.check_endpoint(request.endpoint, host)
        if not is_loopback(host):
            # Ranks that have so far been on one machine now need the address it is known by.
            for each in view.members:
                each.host = connection.local_host if is_loopback(each.host) else each.host
        node.admit(_make_member(view.next_rank, min(free), host, request), connection)


def as_known(error: BaseException) -> IBSyncError:
    """What to tell other ranks of an error."""
    return error if isinstance(error, IBSyncError) else ClusterError("It was stopped.")


def _host_of(pending: PendingRank, leader_host: str) -> str:
    host = leader_host if is_loopback(pending.host) else pending.host
    check_families([host, leader_host])
    return host


def _in_order_of_rank(pending: list[PendingRank]) -> list[PendingRank]:
    """As a launcher says, or else as they came."""
    if not all(each.request.HasField("rank") for each in pending):
        return pending
    wishes = sorted(each.request.rank for each in pending)
    if wishes != list(range(1, len(pending) + 1)):
        raise InputError(
            f"The clients say that they are ranks {wishes}, and should be 1 to {len(pending)}. "
            "If two jobs share this port, give each its own."
        )
    return sorted(pending, key=lambda each: each.request.rank)


def _make_member(rank: int, slot: int, host: str, request: JoinRequest) -> Member:
    return Member(
        rank=rank,
        slot=slot,
        incarnation=secrets.randbits(32),
        host=host,
        port=request.port,
        solvers=request.solvers,
        endpoint=request.endpoint,
        cores=request.cores,
    )
