"""The first process of a host: the job's member, and the way there for the host's other shares."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from ibsync.cluster.cluster import Cluster
from ibsync.cluster.control_pb2 import Envelope, JoinRequest, Member, View
from ibsync.cluster.event_loop import within
from ibsync.cluster.membership.node import Observer
from ibsync.cluster.relay.link import Message, RelayLink, decode_error, encode_error, view_of_share
from ibsync.cluster.rendezvous.requests import MALFORMED
from ibsync.cluster.rendezvous.server import JoinTerms
from ibsync.cluster.tcp.connection import Connection
from ibsync.cluster.tcp.session import KeyedSocket
from ibsync.config.launch import LaunchConfig
from ibsync.errors import ClusterError

_T = TypeVar("_T")

_HAND_OVER_S = 1.0  # The processes of a host that is ended may wait this long for each other.


class Hub:
    """The first process's links to the others, from job to job. It is for the job's thread."""

    def __init__(self, sockets: Sequence[KeyedSocket]) -> None:
        self.links = {
            index: RelayLink(each, partial(self._on_message, index))
            for index, each in enumerate(sockets, 1)
        }
        self.error: Exception | None = None  # Set once the host cannot go on in any job.
        self.attempt = 0
        self._cluster: HubCluster | None = None
        self._closed: set[int] = set()
        self._has_failed, self._all_closed = asyncio.Event(), asyncio.Event()

    def make_cluster(
        self, request: JoinRequest, timeout_s: float, peer_timeout_s: float
    ) -> Cluster:
        self.attempt += 1
        self._cluster = HubCluster(self, request, timeout_s, peer_timeout_s)
        return self._cluster

    async def guard(self, work: Awaitable[_T]) -> _T:
        """Wait for work, but no longer than the other processes can go on."""
        task, failing = asyncio.ensure_future(work), asyncio.create_task(self._has_failed.wait())
        try:
            await asyncio.wait([task, failing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            failing.cancel()
            if task.cancel():
                await asyncio.wait([task])
        if task.cancelled() and self.error:
            raise self.error
        return task.result()

    async def linger(self) -> None:
        """Stay a member for a moment, while the other processes hand their shares over."""
        with contextlib.suppress(asyncio.TimeoutError):
            await within(self._all_closed.wait(), _HAND_OVER_S * bool(self.links))

    async def close(self) -> None:
        for link in self.links.values():
            link.close()

    def _on_message(self, index: int, message: Message) -> None:
        if message.kind == "closed":
            self._closed.add(index)
            if self._closed == self.links.keys():
                self._all_closed.set()
        elif message.kind == "lost":
            error = ClusterError(f"Process {index} of this host is gone. Restart the whole host.")
            delay_s = _HAND_OVER_S * (index in self._closed)
            asyncio.get_running_loop().call_later(delay_s, self._fail, error, index)
        elif message.kind == "aborted":
            self._fail(decode_error(message.value), index)
        elif self._cluster and message.attempt == self.attempt:
            self._cluster.on_relayed(index, message)

    def _fail(self, error: Exception, index: int) -> None:
        self.error = self.error or error
        self._has_failed.set()
        if self._cluster:
            self._cluster.end(self.error, f"its process {index} is gone.")


class HubCluster(Cluster):
    """The first share's cluster. To the other hosts it stands for all of this host's shares."""

    def __init__(
        self, hub: Hub, request: JoinRequest, timeout_s: float, peer_timeout_s: float
    ) -> None:
        super().__init__(request, timeout_s, peer_timeout_s)
        self._hub, self._attempt = hub, hub.attempt
        self._observer: Observer | None = None  # Once it has started.
        self._own_view: View | None = None
        self._openings: dict[int, asyncio.Queue[Message]] = {i: asyncio.Queue() for i in hub.links}
        self._terms: dict[int, JoinTerms | str] = {}
        self._silences: dict[int, dict[int, float]] = {}
        self._was_settled = True
        self._is_over = False
        self._leaving: asyncio.Future[None] | None = None

    @property
    def view(self) -> View:
        return self._own_view or super().view

    async def call_witness(self, member: Member, endpoint: str) -> tuple[bytes, Connection]:
        """Only the first share proves its path."""
        return await super().call_witness(member, "\n".join([endpoint] * self._shares))

    async def start(self, endpoint: str, observer: Observer) -> None:
        others = await self._hub.guard(self._open_shares())
        await super().start("\n".join([endpoint, *others]), self)
        self._observer = observer
        self._tell_all("started", body=self._admission.SerializeToString())
        self._own_view = view_of_share(self.view, 0)

    def set_join_terms(self, terms: JoinTerms | str) -> None:
        self._take_terms(0, terms)

    def send(self, rank: int, payload: bytes) -> None:
        self._send_for(0, rank, payload)

    def tick(self, silent_s: Mapping[int, float] | None) -> None:
        """A host is as silent as the most silent of its shares."""
        super().tick(
            silent_s
            and {
                rank: max([own, *(each.get(rank, 0) for each in self._silences.values())])
                for rank, own in silent_s.items()
            }
        )
        self._tell_if_settled()

    def stop_deciding(self, error: BaseException | None = None) -> None:
        super().stop_deciding()
        if error:
            self._tell_failure(error)
        self._is_over |= error is None

    def may_retry(self, error: BaseException) -> bool:
        return self._hub.error is None and super().may_retry(error)

    def abort(self, error: BaseException) -> None:
        self._tell_failure(error)
        super().abort(error)

    async def suspend(self, error: BaseException, has_trained: bool) -> LaunchConfig:
        self._tell_failure(error, retries=True)
        self._observer = self._own_view = None
        return await super().suspend(error, has_trained)

    async def close(self, reason: str = "it left.", *, job_has_ended: bool = False) -> None:
        self._observer = None
        await (self._leaving or super().close(reason, job_has_ended=job_has_ended))

    # For the hub.

    def end(self, error: Exception, reason: str) -> None:
        """Leave at once, as the loop may be waiting in a collective that will never end."""
        if (observer := self._observer) and not self._is_over:
            self._observer = None
            observer.fail(error)
            self._leaving = asyncio.ensure_future(super().close(reason))

    def on_relayed(self, index: int, message: Message) -> None:
        match message.kind:
            case "gather" | "endpoint":
                self._openings[index].put_nowait(message)
            case "send":
                self._send_for(index, message.value, message.body)
            case "silence":
                self._silences[index] = dict(message.value)
            case "terms":
                self._take_terms(index, message.value or JoinTerms(message.body, self._check))
            case "failed":
                self.fail(decode_error(message.value))

    # For the node, whose observer this is.

    def on_view(self, view: View) -> None:
        if self._observer:
            self._tell_all("view", body=view.SerializeToString())
            self._tell_if_settled()
            self._own_view = view_of_share(view, 0)
            self._observer.on_view(self._own_view)

    def on_message(self, sender: int, payload: bytes) -> None:
        index, body = int.from_bytes(payload[:2], "big"), payload[2:]
        if index in self._hub.links:
            self._hub.links[index].send(Message("message", self._attempt, sender, body))
        elif self._observer:
            self._observer.on_message(sender, body)

    def fail(self, error: BaseException) -> None:
        if self._observer:
            self._observer.fail(error)

    @property
    def _shares(self) -> int:
        return 1 + len(self._hub.links)

    async def _meet(self, launch: LaunchConfig) -> None:
        for link in self._hub.links.values():
            await link.open()
        await self._hub.guard(super()._meet(launch))
        self._configs = [None] * self._shares
        if self.path_config is not None:
            self._configs = json.loads(self.path_config)
            self.path_config = str(self._configs[0]).encode()

    async def _open_shares(self) -> list[str]:
        """Have the other processes open their data paths. Return their endpoints."""
        links, admission = self._hub.links, self._admission.SerializeToString()
        for index, link in links.items():
            value = [self.host, self._configs[index], self.gateway[1:]]
            link.send(Message("open", self._attempt, value, admission))
        endpoints: dict[int, str] = {}
        while True:
            values: dict[int, object] = {}
            for index in sorted(links.keys() - endpoints.keys()):
                try:
                    message = await within(self._openings[index].get(), self._timeout_s)
                except asyncio.TimeoutError:
                    raise ClusterError(
                        f"Process {index} of this host has not opened its channels in "
                        f"{self._timeout_s:g} s. See its log."
                    ) from None
                (endpoints if message.kind == "endpoint" else values)[index] = message.value
            if not values:
                return [endpoints[index] for index in links]
            hosts = await self.all_gather(values)
            for index in values:
                gathered = [each[str(index)] for each in hosts]
                links[index].send(Message("gathered", self._attempt, gathered))

    def _take_terms(self, index: int, terms: JoinTerms | str) -> None:
        self._terms[index] = terms
        offers = [each for _, each in sorted(self._terms.items()) if isinstance(each, JoinTerms)]
        if isinstance(terms, str):
            super().set_join_terms(terms)
        elif len(offers) == self._shares:
            self._own_terms = offers[0]
            configs = json.dumps([each.path_config.decode() for each in offers]).encode()
            witness = self._witness if offers[0].witness else None
            super().set_join_terms(JoinTerms(configs, self._check, witness))

    def _check(self, endpoint: bytes, host: str) -> None:
        if len(lines := endpoint.split(b"\n")) != self._shares:
            raise ClusterError(MALFORMED)
        for line in lines:
            self._own_terms.check_endpoint(line, host)

    async def _witness(self, connection: Connection, endpoint: bytes, host: str) -> None:
        assert self._own_terms.witness
        await self._own_terms.witness(connection, endpoint.partition(b"\n")[0], host)

    def _send_for(self, index: int, rank: int, payload: bytes) -> None:
        if self._node:
            self._node.send(rank, Envelope(payload=index.to_bytes(2, "big") + payload))

    def _tell_if_settled(self) -> None:
        if self._was_settled != self.settled:
            self._was_settled = self.settled
            self._tell_all("settled", self.settled)

    def _tell_failure(self, error: BaseException, *, retries: bool = False) -> None:
        self._tell_all("failed", [encode_error(error), retries])

    def _tell_all(self, kind: str, value: object = None, body: bytes = b"") -> None:
        for link in self._hub.links.values():
            link.send(Message(kind, self._attempt, value, body))
