"""Any process of a host but the first: its cluster is the first's, at second hand."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from ibsync.cluster.cluster import Cluster
from ibsync.cluster.control_pb2 import Admission, JoinRequest, View
from ibsync.cluster.membership.node import Observer
from ibsync.cluster.relay.link import Message, RelayLink, decode_error, encode_error, view_of_share
from ibsync.cluster.rendezvous.server import JoinTerms
from ibsync.cluster.tcp.inner import Gateway
from ibsync.cluster.tcp.session import KeyedSocket
from ibsync.config.launch import LaunchConfig
from ibsync.errors import ClusterError, IBSyncError

_ID_STRIDE = 0x9E3779B97F4A7C15  # Odd, and of many bits, so that all of a job's id changes.
_GONE = "Process 0 of this host is gone. Restart the whole host."


class Spoke:
    """A process's link to the first, from job to job. It is for the job's thread."""

    def __init__(self, connected: KeyedSocket, index: int) -> None:
        self.link, self.index = RelayLink(connected, self._on_message), index
        self._attempt = 0
        self._inboxes: dict[int, asyncio.Queue[Message]] = defaultdict(asyncio.Queue)  # By attempt.
        self._is_lost = False

    def make_cluster(
        self, request: JoinRequest, timeout_s: float, peer_timeout_s: float
    ) -> Cluster:
        return SpokeCluster(self, request)

    def next_attempt(self) -> "tuple[int, asyncio.Queue[Message]]":
        """Return its number, and where the first process's messages for it arrive."""
        self._inboxes.pop(self._attempt, None)
        self._attempt += 1
        inbox = self._inboxes[self._attempt]
        if self._is_lost:
            inbox.put_nowait(Message("lost", 0))
        return self._attempt, inbox

    async def close(self) -> None:
        self.link.send(Message("closed", self._attempt))
        self.link.close()

    def _on_message(self, message: Message) -> None:
        self._is_lost |= message.kind == "lost"
        if self._is_lost or message.attempt >= self._attempt:
            self._inboxes[max(message.attempt, self._attempt)].put_nowait(message)


class SpokeCluster(Cluster):
    """A share's cluster, with a job id and so a multicast group of its own.

    Its waits have the first process's deadlines, since that one tells it of each failure.
    """

    def __init__(self, spoke: Spoke, request: JoinRequest) -> None:
        super().__init__(request, 0, 0)
        self._spoke = spoke
        self._attempt, self._inbox = spoke.next_attempt()
        self._follower: asyncio.Task[None] | None = None
        self._is_settled = True
        self._retries = self._has_heard_failure = False
        self._terms: JoinTerms | str | None = None

    @property
    def is_alone(self) -> bool:
        return False

    @property
    def settled(self) -> bool:
        return self._is_settled

    @property
    def gateway(self) -> Gateway:
        return Gateway(self.rank, *self._port)

    async def all_reduce(
        self, value: object, combine: Callable[[list[Any]], object], timeout_s: float | None = None
    ) -> Any:
        self._send("gather", value)
        return json.loads(json.dumps(combine((await self._next()).value)))

    async def start(self, endpoint: str, observer: Observer) -> None:
        self._send("endpoint", endpoint)
        self._take_admission(await self._next())
        self._take_view(self.view)
        self._follower = asyncio.create_task(self._follow(observer))

    def set_join_terms(self, terms: JoinTerms | str) -> None:
        if isinstance(terms, JoinTerms):
            self._send("terms", body=terms.path_config)
        elif terms != self._terms:
            self._send("terms", terms)
        self._terms = terms

    def send(self, rank: int, payload: bytes) -> None:
        self._send("send", rank, payload)

    def tick(self, silent_s: Mapping[int, float] | None) -> None:
        self._send("silence", list((silent_s or {}).items()))

    def stop_deciding(self, error: BaseException | None = None) -> None:
        if error and not self._has_heard_failure:
            self._send("failed", encode_error(error))

    def may_retry(self, error: BaseException) -> bool:
        return self._retries

    def abort(self, error: BaseException) -> None:
        if not self._has_heard_failure:
            self._send("aborted", encode_error(error))

    async def suspend(self, error: BaseException, has_trained: bool) -> LaunchConfig:
        await self.close()
        return self._launch

    async def close(self, reason: str = "it left.", *, job_has_ended: bool = False) -> None:
        if self._follower:
            self._follower.cancel()

    async def _meet(self, launch: LaunchConfig) -> None:
        self._launch = launch
        await self._spoke.link.open()
        while True:
            try:
                message = await self._next()
                break
            except IBSyncError:
                if not self._retries:
                    raise
                # The first process failed to open its own data path, and begins again.
                self._attempt, self._inbox = self._spoke.next_attempt()
                self._retries = self._has_heard_failure = False
        self._take_admission(message)
        self.host, config, self._port = message.value
        self.path_config = None if config is None else config.encode()

    async def _follow(self, observer: Observer) -> None:
        try:
            while True:
                match await self._next():
                    case Message("message", _, sender, body):
                        observer.on_message(sender, body)
                    case Message("view", _, _, body):
                        self._take_view(View.FromString(body))
                        observer.on_view(self.view)
                    case Message("settled", _, is_settled):
                        self._is_settled = is_settled
        except Exception as error:
            observer.fail(error)

    async def _next(self) -> Message:
        """The first process's next message. Raises at its failure."""
        message = await self._inbox.get()
        if message.kind not in ("failed", "lost"):
            return message
        self._has_heard_failure = True
        if message.kind == "lost":
            raise ClusterError(_GONE)
        error, self._retries = message.value
        raise decode_error(error)

    def _take_admission(self, message: Message) -> None:
        self._admission = Admission.FromString(message.body)
        self.job.id = (self.job.id + self._spoke.index * _ID_STRIDE) % 2**64

    def _take_view(self, view: View) -> None:
        """The job keeps the last view, to compare the next with."""
        own = view_of_share(view, self._spoke.index)
        self._admission = Admission(job=self.job, rank=self.rank, view=own)

    def _send(self, kind: str, value: object = None, body: bytes = b"") -> None:
        self._spoke.link.send(Message(kind, self._attempt, value, body))
