"""`Cluster`: a rank's handle on the other ranks of its job. It knows no data path.

`rendezvous` returns it. The first ranks can then share values with `all_gather`, to open whatever
data path they like. `start` publishes each rank's endpoint and begins the membership protocol.
A rank that loses the job calls `suspend`, and takes what that returns to the next `rendezvous`.
"""

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

from ibsync.cluster.control_pb2 import Admission, Envelope, JobInfo, JoinRequest, Member, View
from ibsync.cluster.event_loop import within
from ibsync.cluster.membership.node import Node, Observer
from ibsync.cluster.rendezvous.client import RendezvousClient
from ibsync.cluster.rendezvous.forwarding import FIRST_MESSAGES, Forwarder
from ibsync.cluster.rendezvous.requests import TransientError, from_failure, refuse
from ibsync.cluster.rendezvous.server import JoinTerms, RendezvousServer
from ibsync.cluster.tcp.connection import Connection, ConnectionLostError
from ibsync.cluster.tcp.inner import Gateway
from ibsync.config.launch import LaunchConfig
from ibsync.errors import ClusterError

_OPENING_TIMEOUT_S = 30.0  # For a rank to open its data path.

MakeCluster = Callable[[JoinRequest, float, float], "Cluster"]


async def rendezvous(
    launch: LaunchConfig,
    request: JoinRequest,
    timeout_s: float,
    peer_timeout_s: float = 0,
    make: MakeCluster | None = None,
) -> "Cluster":
    """Form a job, or find one that runs. A rank that is alone opens no port.

    Ranks that are to `start` give their `peer_timeout_s`. Only they look for an earlier job.
    """
    cluster = (make or Cluster)(request, timeout_s, peer_timeout_s)
    try:
        await cluster._meet(launch)
    except BaseException as error:
        cluster.abort(error)
        raise
    return cluster


class Cluster:
    """The job's members. As a context manager it serves ranks that only share some values."""

    def __init__(self, request: JoinRequest, timeout_s: float, peer_timeout_s: float) -> None:
        self.host = "127.0.0.1"  # This rank's address: that of --interface, or else as it is seen.
        # Set on a rank that has found a running job, and is a member only once `start` returns.
        self.path_config: bytes | None = None
        self.witnesses: Sequence[Member] = ()  # To whom such a rank is to prove its data path.
        self._request, self._timeout_s, self._peer_timeout_s = request, timeout_s, peer_timeout_s
        alone = Member(host=self.host, solvers=request.solvers, cores=request.cores)
        self._admission = Admission(view=View(epoch=1, members=[alone]))
        self._connections: dict[int, Connection] = {}  # Until the node takes them over.
        self._client: RendezvousClient | None = None
        self._server: RendezvousServer | None = None
        self._node: Node | None = None
        self._forwarder: Forwarder | None = None
        self._dialled: tuple[str, int] | None = None  # The leader, if that is its view's address.
        self._mapped: dict[int, tuple[str, int]] = {}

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
        return self._client is None

    @property
    def settled(self) -> bool:
        """Whether the view is current, as far as this rank knows."""
        return self._node is None or self._node.settled

    @property
    def has_port(self) -> bool:
        """Whether the rank's port is this process's own."""
        return self._client is not None

    @property
    def gateway(self) -> Gateway:
        """Where this rank listens. Until a newcomer has started, its rank is not known."""
        assert self._client
        return Gateway(self.rank, self._client.listener.host, self._client.listener.port)

    def address_of(self, member: Member) -> tuple[str, int]:
        """The address by which this rank reaches a member, which may be a port mapping's."""
        return self._mapped.get(member.rank, (member.host, member.port))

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

    async def call_witness(self, member: Member, endpoint: str) -> tuple[bytes, Connection]:
        """Before `start`: have a member's `JoinTerms.witness` called. Return its first payload."""
        assert self._client
        first = Envelope(path_check=self._second_request(endpoint))
        answer, connection = await self._client.ask(first, (member.host, member.port))
        return answer.payload, connection

    async def start(self, endpoint: str, observer: Observer) -> None:
        """Return with a view that has every member's endpoint. The observer gets later views."""
        if self._client and self.path_config is not None:
            first = Envelope(join_request=self._second_request(endpoint))
            answer, connection = await self._client.ask(first)
            self._admission = answer.admission
            self._connections = {self.members[0].rank: connection}
            self._note_mapping()
        else:
            for member, each in zip(self.members, await self.all_gather(endpoint), strict=True):
                member.endpoint = each.encode()
        if not (client := self._client):
            return
        connections, self._connections = self._connections, {}
        self._node = Node(self._admission, connections, client.key, self._peer_timeout_s, observer)
        self._server = RendezvousServer(client.own, self.job, self._node, client.key, client.memory)
        self._node.mapped = self._mapped
        self._forwarder = Forwarder(self._node, self.gateway, client.key, self._peer_timeout_s)
        asyncio.get_running_loop().call_soon(client.listener.serve, self._answer)

    def stop_listening(self) -> None:
        """For ranks that never `start`: free the port. They can still share values."""
        if self._client:
            self._client.close()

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

    def stop_deciding(self, error: BaseException | None = None) -> None:
        """The job is over, well or by this error. Ranks that go from now on are not missed."""
        if self._node:
            self._node.stop_deciding()

    def may_retry(self, error: BaseException) -> bool:
        """Whether a start that has failed so should be followed by `suspend` and another."""
        return self._client is not None and self._client.may_retry(error)

    def abort(self, error: BaseException) -> None:
        """Before `start` has returned: tell the other first ranks why the job cannot start."""
        is_last_word = isinstance(error, TransientError) and self.rank == 0
        self._tell_first_ranks(ClusterError(error) if is_last_word else error)
        if self._client:
            self._client.close()

    async def suspend(self, error: BaseException, has_trained: bool) -> LaunchConfig:
        """Leave after an error, but keep the port and the vote. Return the next launch."""
        assert self._client
        self._tell_first_ranks(TransientError(error))
        views = [self.view] if self.view.generation else []
        launch = self._client.suspend(
            views + (self._node.accepted if self._node else []),
            has_trained,
            self._node.older_job if self._node else None,
        )
        if self._server and self._node and self._forwarder:
            self._server.close()
            self._forwarder.close()
            await self._node.close(None)
        return launch

    async def close(self, reason: str = "it left.", *, job_has_ended: bool = False) -> None:
        """Leave at once. `reason` ends a sentence in the others' logs."""
        if self._client:
            self._client.close()
        if self._client and self._server and self._node and self._forwarder:
            self._server.close()
            await self._node.close(reason)
            self._forwarder.close()
            if self._client.memory and (job_has_ended or len(self.members) == 1):
                self._client.memory.forget()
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
        self._client = RendezvousClient(
            launch, self._request, self._timeout_s, self._peer_timeout_s
        )
        answer, connections = await self._client.find_job()
        if answer.welcome.at_own_address or answer.admission.at_own_address:
            self._dialled = connections[0].remote_host, connections[0].remote_port
        if answer.HasField("welcome"):
            welcome = answer.welcome
            self._admission.job.CopyFrom(welcome.job)
            self.host, self.path_config = welcome.host, welcome.path_config
            self.witnesses = welcome.witnesses
            connections[0].close()
        else:
            self._admission, self._connections = answer.admission, connections
            self.host = self.member.host
            self._note_mapping()
        self._seen_host = self.host
        if launch.advertised_host:
            self.host = launch.interface_host or self.host

    def _note_mapping(self) -> None:
        leader = self.members[0]
        if self._dialled and self._dialled != (leader.host, leader.port):
            self._mapped[leader.rank] = self._dialled

    def _answer(self, connection: Connection, first: Envelope) -> None:
        is_forwarded = first.WhichOneof("body") in FIRST_MESSAGES
        handler = self._forwarder if is_forwarded else self._server
        assert handler
        handler.answer(connection, first)

    def _second_request(self, endpoint: str) -> JoinRequest:
        assert self._client
        request = JoinRequest()
        request.CopyFrom(self._client.own)
        request.job, request.host = self.job.id, self._seen_host
        request.endpoint = endpoint.encode()
        return request

    def _tell_first_ranks(self, error: BaseException) -> None:
        while self._connections:
            refuse(self._connections.popitem()[1], error)

    async def _receive(self, rank: int, timeout_s: float) -> Any:
        name = f"The rank on {self.members[rank].host}"
        try:
            envelope = await within(self._connections[rank].receive(), timeout_s)
        except ConnectionLostError as error:
            raise TransientError(f"{name} left while joining: {error}") from None
        except asyncio.TimeoutError:
            raise TransientError(f"{name} fell silent while joining.") from None
        if envelope.HasField("refusal"):
            if rank:
                envelope.refusal.reason = f"{name} cannot join: {envelope.refusal.reason}"
                envelope.refusal.bad_input = False
            raise from_failure(envelope.refusal)
        return json.loads(envelope.payload)
