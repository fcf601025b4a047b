"""A member's part in the rendezvous: it admits ranks to a running job, and looks for lost ones.

A rank that comes to a running job asks twice. The `Welcome` to its first request tells it how to
open its data path, and to which members it must prove that path. Its second request has the path's
endpoint. So nobody waits for it.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ibsync.cluster.control_pb2 import Address, Envelope, JobInfo, JoinRequest, Presence, Welcome
from ibsync.cluster.membership.node import Node
from ibsync.cluster.rendezvous.duplicates import DuplicateCheck
from ibsync.cluster.rendezvous.formation import digest_of, with_joiners
from ibsync.cluster.rendezvous.memory import Memory
from ibsync.cluster.rendezvous.presence import keep_calling
from ibsync.cluster.rendezvous.requests import (
    TransientError,
    check_request,
    host_of,
    make_member,
    refuse,
)
from ibsync.cluster.tcp.connection import Connection, is_loopback
from ibsync.cluster.tcp.key import Key
from ibsync.errors import ClusterError, IBSyncError

log = logging.getLogger("ibsync")

_MAX_QUEUE = 8192  # Twice the most ranks of a job.
_MAX_WITNESSES = 32
_MAX_PATH_CHECKS = 16  # At once.
_POLL_S = 0.02


@dataclass(frozen=True)
class JoinTerms:
    """What a running job's data path asks of a rank that joins."""

    path_config: bytes
    check_endpoint: Callable[[bytes, str], None]  # Raises at one, of this host, that is of no use.
    # Takes part in a newcomer's test of the path, given its connection, its endpoint and its host.
    witness: Callable[[Connection, bytes, str], Awaitable[None]] | None = None


class RendezvousServer:
    """Answers all who call a member. Only the leader takes requests to join."""

    def __init__(
        self, own: JoinRequest, job: JobInfo, node: Node, key: Key, memory: Memory | None
    ) -> None:
        self._own, self._job, self._node, self._key, self._memory = own, job, node, key, memory
        self._digest = digest_of(own)
        self._queue: asyncio.Queue[tuple[Connection, JoinRequest]] = asyncio.Queue(_MAX_QUEUE)
        self._path_checks = asyncio.Semaphore(_MAX_PATH_CHECKS)
        self._terms: JoinTerms | str | None = None
        self._duplicates = DuplicateCheck()
        node.spawn(self._serve_requests())
        node.spawn(self._follow_views())

    def answer(self, connection: Connection, first: Envelope) -> None:
        kind = first.WhichOneof("body")
        if kind == "greeting":
            self._node.answer(connection, first)
        elif kind == "join_request" and not self._queue.full():
            self._queue.put_nowait((connection, first.join_request))
        elif kind == "path_check":
            self._node.spawn(self._witness(connection, first.path_check))
        else:
            if kind == "presence" and not self._node.has_halted:
                connection.send(Envelope(presence=self._presence()))
                self._on_presence(first.presence, connection.remote_host)
            connection.close()

    def set_terms(self, terms: JoinTerms | str) -> None:
        """Admit ranks on these terms, or refuse them for this reason. Until then they wait."""
        self._terms = terms

    def close(self) -> None:
        while not self._queue.empty():
            self._queue.get_nowait()[0].close()

    def _presence(self) -> Presence:
        view = self._node.view
        is_leader = view.members[0].rank == self._node.rank
        host, port = self._node.address_of(view.members[0])
        return Presence(
            process=self._own.process,
            description_digest=self._digest,
            port=self._own.port,
            generation=view.generation,
            epoch=view.epoch,
            referral=None if is_leader else Address(host=host, port=port),
            command_digest=view.command_digest,
            founded_at=view.founded_at,
            is_steady=self._node.admits and isinstance(self._terms, JoinTerms),
        )

    def _on_presence(self, other: Presence, host: str) -> None:
        if self._duplicates.must_give_way(self._presence(), other, time.monotonic()):
            self._node.give_way(Address(host=host, port=other.port))

    async def _follow_views(self) -> None:
        """Remember each view, and as its leader call the addresses that it has lost."""
        node = self._node
        while True:
            node.view_changed.clear()
            view = node.view
            lost = view.lost if view.members[0].rank == node.rank else []
            calls = [
                asyncio.create_task(
                    keep_calling(address, self._presence, self._on_presence, self._key, len(lost))
                )
                for address in [(each.host, each.port) for each in lost]
            ]
            try:
                if self._memory:
                    await self._memory.write(with_joiners(view, node.accepted))
                await node.view_changed.wait()
            finally:
                for call in calls:
                    call.cancel()

    async def _serve_requests(self) -> None:
        while True:
            connection, request = await self._queue.get()
            host = request.host or connection.remote_host
            try:
                check_request(self._own, request, host)
                self._take_request(connection, request, host, await self._await_turn(request))
            except IBSyncError as error:
                if not isinstance(error, TransientError):
                    log.warning("Turned away a rank from %s: %s", host, error)
                refuse(connection, error)
            except asyncio.CancelledError:
                connection.close()
                raise

    async def _await_turn(self, request: JoinRequest) -> JoinTerms:
        """Wait until the view is settled, and no longer has the rank that asks."""
        node = self._node
        while not isinstance(self._terms, str):
            if node.view.members[0].rank != node.rank:
                raise TransientError("The job has another leader.")
            earlier = [each.rank for each in node.view.members if each.process == request.process]
            if earlier:
                node.give_up(earlier[0], "it had lost the job, and asks to join again.")
            elif self._terms and node.admits:
                return self._terms
            await asyncio.sleep(_POLL_S)
        raise ClusterError(self._terms)

    def _take_request(
        self, connection: Connection, request: JoinRequest, host: str, terms: JoinTerms
    ) -> None:
        view, job = self._node.view, self._job
        free = set(range(job.slots)) - {member.slot for member in view.members}
        if not free:
            raise ClusterError(f"The job is full: it has room for {job.slots} ranks.")
        host = host_of(host, view.members[0].host)
        if not request.HasField("job"):
            welcome = Welcome(job=job, host=host, path_config=terms.path_config)
            own = view.members[0].host
            welcome.at_own_address = is_loopback(own) or own == connection.local_host
            if terms.witness:
                count = min(_MAX_WITNESSES, len(view.members))
                welcome.witnesses.extend(random.sample(list(view.members), count))
            for each in welcome.witnesses:
                each.host = connection.local_host if is_loopback(each.host) else each.host
            connection.send(Envelope(welcome=welcome))
            connection.close()
            return
        if request.job != job.id:
            raise TransientError("The job has been formed anew.")
        terms.check_endpoint(request.endpoint, host)
        if not is_loopback(host):
            # Ranks that have so far been on one machine now need the address it is known by.
            for each in view.members:
                each.host = connection.local_host if is_loopback(each.host) else each.host
        self._node.admit(make_member(view.next_rank, min(free), host, request), connection)

    async def _witness(self, connection: Connection, request: JoinRequest) -> None:
        try:
            check_request(self._own, request, request.host)
            while (terms := self._terms) is None:
                await asyncio.sleep(_POLL_S)
            if isinstance(terms, str):
                raise ClusterError(terms)
            if request.job == self._job.id and terms.witness:
                terms.check_endpoint(request.endpoint, request.host)
                async with self._path_checks:
                    await terms.witness(connection, request.endpoint, request.host)
        except IBSyncError as error:
            log.warning("Turned away a rank from %s: %s", connection.remote_host, error)
            refuse(connection, error)
        finally:
            connection.close()
