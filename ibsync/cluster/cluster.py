"""`Cluster`: a rank's handle on the other ranks of its job. It knows no data path.

`rendezvous` returns it. The first ranks can then share values with `all_gather`, to open whatever
data path they like. `start` publishes each rank's endpoint and begins the membership protocol.
"""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

from ibsync.cluster.control_pb2 import Admission, Envelope, JobInfo, JoinRequest, Member, View
from ibsync.cluster.event_loop import within
from ibsync.cluster.membership.node import Node, Observer
from ibsync.cluster.rendezvous.client import RendezvousClient
from ibsync.cluster.rendezvous.requests import from_failure, to_failure
from ibsync.cluster.rendezvous.server import JoinTerms, RendezvousServer, as_known
from ibsync.cluster.tcp.connection import Connection, ConnectionLostError
from ibsync.cluster.tcp.key import Key, load_key
from ibsync.cluster.tcp.listener import Listener
from ibsync.config.launch import LaunchConfig
from ibsync.errors import ClusterError

log = logging.getLogger("ibsync")

_OPENING_TIMEOUT_S = 30.0  # For a rank to open its data path.


async def rendezvous(launch: LaunchConfig, request: JoinRequest, timeout_s: float) -> "Cluster":
    """Form a job, or find one that runs. A rank that is alone opens no port."""
    cluster = Cluster(request, timeout_s)
    try:
        await cluster._meet(launch)
    except BaseException as error:
        cluster.abort(error)
        raise
    return cluster


class Cluster:
    """The job's members. As a context manager it serves ranks that only share some values."""

    def __init__(self, request: JoinRequest, timeout_s: float) -> None:
        self.host = request.host or "127.0.0.1"  # This rank's address.
        # Set on a rank that has found a running job, and is a member only once `start` returns.
        self.path_config: bytes | None = None
        self._request, self._timeout_s = request, timeout_s
        alone = Member(host=self.host, solvers=request.solvers, cores=request.cores)
        self._admission = Admission(view=View(epoch=1, members=[alone]))
        self._connections: dict[int, Connection] = {}  # Until the node takes them over.
        self._key: Key | None = None
        self._listener: Listener | None = None
        self._client: RendezvousClient | None = None
        self._server: RendezvousServer | None = None
        self._node: Node | None = None

    async def __aenter__(self) -> "Cluster":
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error:
            self.abort(error)
        await self.close()

    @property
    def rank(self) -> int:
        return self._admission.rank

    @property
    def job(self) -> JobInfo:
        return self._admission.job

    @property
    def view(self) -> View:
        return self._node.view if self._node else self._admission.view

    @property
    def members(self) -> Sequence[Member]:
        return self.view.members

    @property
    def member(self) -> Member:
        return next(member for member in self.members if member.rank == self.rank)

    @property
    def is_alone(self) -> bool:
        """Whether no other rank can ever join."""
        return self._key is None

    @property
    def settled(self) -> bool:
        """Whether the view is current, as far as this rank knows."""
        return self._node is None or self._node.settled

    async def all_gather(self, value: object, timeout_s: float | None = None) -> list[Any]:
        """Return every rank's value. For the first ranks, before `start`; values travel as JSON."""
        values: list[Any] = await self.all_reduce(value, list, timeout_s)
        return values

    async def all_reduce(
        self, value: object, combine: Callable[[list[Any]], object], timeout_s: float | None = None
    ) -> Any:
        """As `all_gather`, but return what `combine` makes of the values on rank 0."""
        timeout_s = timeout_s or min(self._timeout_s, _OPENING_TIMEOUT_S)
        if self.rank:
            self._connections[0].send(Envelope(payload=json.dumps(value).encode()))
            # Rank 0 may know of a better cause than its own silence.
            return await self._receive(0, timeout_s + _OPENING_TIMEOUT_S)
        others = await asyncio.gather(*(self._receive(r, timeout_s) for r in self._connections))
        result = json.dumps(combine([json.loads(json.dumps(value)), *others]))
        for connection in self._connections.values():
            connection.send(Envelope(payload=result.encode()))
        return json.loads(result)

    async def start(self, endpoint: str, peer_timeout_s: float, observer: Observer) -> None:
        """Return with a view that has every member's endpoint. The observer gets later views."""
        if self._client and self.path_config is not None:
            request = self._request
            request.job, request.host, request.endpoint = self.job.id, self.host, endpoint.encode()
            self._take(*await self._client.ask())
        else:
            for member, each in zip(self.members, await self.all_gather(endpoint), strict=True):
                member.endpoint = each.encode()
        if not (self._key and self._listener and self._server):
            return
        connections, self._connections = self._connections, {}
        self._node = node = Node(self._admission, connections, self._key, peer_timeout_s, observer)
        node.spawn(self._server.serve_job(self.job, node))
        asyncio.get_running_loop().call_soon(self._listener.serve, self._answer)

    def set_join_terms(self, terms: JoinTerms | str) -> None:
        """Admit ranks on these terms, or refuse them for this reason. Until then they wait."""
        if self._server:
            self._server.set_terms(terms)

    def send(self, rank: int, payload: bytes) -> None:
        """Send to the leader, or from it. What cannot be sent is lost with the view."""
        if self._node:
            self._node.send(rank, Envelope(payload=payload))

    def tick(self, silent_s: Mapping[int, float] | None) -> None:
        """Call often, with each rank's silence on the data path, or None to use heartbeats."""
        if self._node:
            self._node.tick(silent_s)

    def stop_deciding(self) -> None:
        """The job is over, so ranks that go away from now on are not missed."""
        if self._node:
            self._node.stop_deciding()

    def abort(self, error: BaseException) -> None:
        """Before `start` has returned: tell the other first ranks why the job cannot start."""
        while self._connections:
            _, connection = self._connections.popitem()
            connection.send(Envelope(refusal=to_failure(as_known(error))))
            connection.close()
        if self._server:
            self._server.close()

    async def close(self, reason: str = "it left.") -> None:
        """Leave at once. `reason` ends a sentence in the others' logs."""
        if self._server:
            self._server.close()
        if self._node:
            await self._node.close(reason)
        connections, self._connections = self._connections.values(), {}
        try:
            if connections and self.rank == 0:  # A client hangs up once it has read everything.
                reads = asyncio.gather(*(c.receive() for c in connections), return_exceptions=True)
                await asyncio.wait([reads], timeout=self._timeout_s)
        finally:
            for connection in connections:
                connection.close()

    async def _meet(self, launch: LaunchConfig) -> None:
        if launch.alone:
            return
        self._key, request = load_key(), self._request
        request.description["launch"] = launch.launch_id
        if launch.rank is not None:
            request.rank = launch.rank
        if launch.clients != 0:
            log.info("Waiting for other boxes")
        if launch.clients is None:
            self._client = RendezvousClient(launch, self._key, request, self._timeout_s)
            self._take(*await self._client.ask())
            self._listener = listener = self._client.listener
            assert listener
            self._server = RendezvousServer(listener, request)
            return
        if launch.listener:
            self._listener = Listener(launch.listener, self._key)
        else:
            self._listener = Listener.on_port(launch.port, launch.bind_host, self._key)
        self._server = RendezvousServer(self._listener, request)
        await self._listener.open()
        request.port = self._listener.port
        self._admission, self._connections = await self._server.form_job(
            launch.clients, self._timeout_s
        )
        self.host = self.member.host

    def _take(self, answer: Envelope, connection: Connection) -> None:
        if answer.HasField("welcome"):
            self._admission.job.CopyFrom(answer.welcome.job)
            self.host, self.path_config = answer.welcome.host, answer.welcome.path_config
            connection.close()
        else:
            self._admission = answer.admission
            self._connections = {self.members[0].rank: connection}
            self.host = self.member.host

    def _answer(self, connection: Connection, first: Envelope) -> None:
        assert self._node and self._server
        (self._node.answer if first.HasField("greeting") else self._server.add)(connection, first)

    async def _receive(self, rank: int, timeout_s: float) -> Any:
        name = f"The rank on {self.members[rank].host}"
        try:
            envelope = await within(self._connections[rank].receive(), timeout_s)
        except ConnectionLostError as error:
            raise ClusterError(f"{name} left while joining: {error}") from None
        except asyncio.TimeoutError:
            raise ClusterError(f"{name} fell silent while joining.") from None
        if envelope.HasField("refusal") and rank:
            raise ClusterError(f"{name} cannot join: {envelope.refusal.reason}")
        if envelope.HasField("refusal"):
            raise from_failure(envelope.refusal)
        return json.loads(envelope.payload)
