"""A rank that waits for a job: carries out what `formation.Search` decides, over TCP."""

import asyncio
import logging
import secrets
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

from ibsync.cluster.control_pb2 import Address, Admission, Envelope, JobInfo, JoinRequest, Presence
from ibsync.cluster.membership.node import reject
from ibsync.cluster.rendezvous import formation, presence
from ibsync.cluster.rendezvous.formation import HostPort, NoAnswer, Search, has_vote
from ibsync.cluster.rendezvous.requests import (
    TransientError,
    check_request,
    from_failure,
    host_of,
    make_member,
    refuse,
)
from ibsync.cluster.tcp.connection import (
    Connection,
    ConnectionLostError,
    describe_os_error,
    dial,
    format_address,
    is_loopback,
)
from ibsync.cluster.tcp.key import Key
from ibsync.cluster.tcp.listener import Listener
from ibsync.config.launch import MAX_RANKS, LaunchConfig
from ibsync.errors import ClusterError, IBSyncError, InputError

log = logging.getLogger("ibsync")

_T = TypeVar("_T")

_INTERIM = ("notice", "heartbeat")  # What may come before an answer.
_TICK_S = 0.1
_MAX_INQUIRIES = 128  # At once.
_QUIET_S = 1.0  # The log says what is awaited after this long, and then at most this often.
# A pod's name appears only once it runs, but under no launcher an unknown name is a typing error.
_UNKNOWN_NAME_PATIENCE_S = 5.0


class ServerPortTakenError(Exception):
    """A client has found that the server's address leads to its own port."""


@dataclass(frozen=True)
class Found:
    """A `Welcome` to a running job, or an `Admission` to one that forms."""

    answer: Envelope
    connections: dict[int, Connection]  # To rank 0, or on rank 0 to the others.
    leader: HostPort | None = None


async def ask(
    address: HostPort, first: Envelope, key: Key, silence_s: float
) -> tuple[Envelope, Connection]:
    """Send a request, and return the answer and its connection. A refusal is raised."""
    try:
        connection = await dial(*address, key, silence_s)
        try:
            connection.keep_alive(silence_s)
            connection.send(first)
            while (answer := await connection.receive()).WhichOneof("body") in _INTERIM:
                if answer.notice:
                    log.info("%s", answer.notice)
            if answer.HasField("refusal"):
                raise from_failure(answer.refusal)
            if answer.WhichOneof("body") in ("departure", "expulsion"):
                raise ConnectionLostError("it has not let this rank in.")
        except BaseException:
            connection.close()
            raise
    except (OSError, ConnectionLostError) as error:
        problem = f"{describe_os_error(error)}." if isinstance(error, OSError) else error
        raise TransientError(f"The rank at {format_address(*address)} is gone: {problem}") from None
    return answer, connection


class WaitingRank:
    """Asks the known addresses, takes other ranks' requests and sends its own, until it has a job.

    A machine that is silent for `silence_s` is taken to have withdrawn its request, or its offer.
    """

    def __init__(
        self, launch: LaunchConfig, search: Search, listener: Listener, key: Key, silence_s: float
    ) -> None:
        self._launch, self._search, self._own = launch, search, search.own
        self._listener, self._key, self._silence_s = listener, key, silence_s
        self._others: dict[Connection, JoinRequest] = {}  # The ranks that have asked this one.
        self._watchers: dict[Connection, asyncio.Task[None]] = {}
        self._inquirers: dict[HostPort, asyncio.Task[None]] = {}
        self._hosts: dict[HostPort, str] = {}  # The IP addresses that have answered.
        self._inquiries = asyncio.Semaphore(_MAX_INQUIRIES)
        self._target: HostPort | None = None
        self._asking: asyncio.Task[Found | None] | None = None
        self._changed = asyncio.Event()
        self._error: BaseException | None = None
        self._began = self._logged_at = time.monotonic()
        self._logged = ""

    async def find_job(self, deadline: float, timeout_s: float, memory: str) -> Found:
        """`timeout_s` and `memory`, the path of the remembered view, are for the error."""
        self._listener.serve(self._answer)
        try:
            while not (found := self._take_answer()):
                self._follow_search()
                now = time.monotonic()
                self._check_listed_peers(now)
                obstacle = self._search.obstacle(list(self._others.values()), now)
                if obstacle is None:
                    return await self._form_job()
                advice = obstacle.advice.replace("{memory}", memory)
                if now > deadline:
                    raise ClusterError(self._explain_timeout(obstacle.awaited, advice, timeout_s))
                self._log_wait(f"{obstacle.awaited}. {obstacle.remark}{advice}".rstrip(". "), now)
                self._changed.clear()
                timer = asyncio.get_running_loop().call_later(_TICK_S, self._changed.set)
                await self._changed.wait()
                timer.cancel()
            return found
        except IBSyncError as error:
            # The clients of a first start end with their server. Others have their own deadlines.
            if any(each.HasField("clients") for each in (self._own, *self._others.values())):
                for connection in self._others:
                    refuse(connection, error)
            raise
        finally:
            self._listener.serve(None)
            self._send_others_away()
            self._stop_asking()
            for task in self._inquirers.values():
                task.cancel()

    def _take_answer(self) -> Found | None:
        if self._error:
            raise self._error
        if not (self._asking and self._asking.done()):
            return None
        asking, self._asking, self._target = self._asking, None, None
        return asking.result()

    def _follow_search(self) -> None:
        search = self._search
        for address in search.answers.keys() - self._inquirers.keys():
            self._inquirers[address] = self._spawn(self._keep_inquiring(address))
        if search.target != self._target:
            self._stop_asking()
            self._target = search.target
            if self._target:
                self._send_others_away()  # They ask again, and are referred to the target.
                self._asking = self._spawn(self._ask(self._target))

    def _spawn(self, work: Coroutine[Any, Any, _T]) -> "asyncio.Task[_T]":
        def reap(task: "asyncio.Task[_T]") -> None:
            if not task.cancelled():
                self._error = self._error or task.exception()
                self._changed.set()

        task = asyncio.create_task(work)
        task.add_done_callback(reap)
        return task

    async def _keep_inquiring(self, address: HostPort) -> None:
        search, pause_s = self._search, 0.01
        while True:
            if not search.should_ask(address, self._others.values()):
                await asyncio.sleep(presence.PAUSE_S)
                continue
            async with self._inquiries:
                answer, host = await presence.inquire(address, search.presence(address), self._key)
            self._check_server(address, answer)
            self._hosts[address] = host or self._hosts.get(address, "")
            search.on_answer(address, answer)
            self._changed.set()
            pause_s = min(2 * pause_s, presence.pause_after(answer, len(search.answers)))
            await asyncio.sleep(pause_s)

    def _check_server(self, address: HostPort, answer: Presence | NoAnswer) -> None:
        """Raise if the server's address will never be of use."""
        launch = self._launch
        if has_vote(self._own) or address != (launch.server, launch.port):
            return
        if isinstance(answer, presence.Stranger):
            raise ClusterError(f"Cannot join {format_address(*address)}: {answer.reason}.")
        if isinstance(answer, Presence) and answer.process == self._own.process:
            raise ServerPortTakenError
        overdue = time.monotonic() > self._began + _UNKNOWN_NAME_PATIENCE_S
        is_only_hope = launch.rank is None and len(self._search.answers) == 1
        if isinstance(answer, presence.UnknownName) and is_only_hope and overdue:
            raise InputError(
                f"The host {address[0]!r} cannot be found: {answer.reason}. "
                "Check the name, or give the server's IP address."
            )

    def _check_listed_peers(self, now: float) -> None:
        """Raise if a stranger has a listed address, once no other address can have a job."""
        search = self._search
        if has_vote(self._own) or search.has_heard_of_job or now < search.earliest:
            return
        for address in self._launch.peers:
            if isinstance(answer := search.answers[address], presence.Stranger) and all(
                isinstance(each, Presence | presence.UnknownName) or (each and each.is_gone)
                for each in search.answers.values()
            ):
                raise ClusterError(f"Cannot join {format_address(*address)}: {answer.reason}.")

    async def _watch_target(self, address: HostPort) -> None:
        """Drop a rank that is frozen, which the request's own connection would never tell."""
        search = self._search
        if search.heals:
            own = search.presence(address)
            answer = await presence.until_mute(address, own, self._key, self._silence_s)
            search.on_answer(address, answer)

    async def _ask(self, address: HostPort) -> Found | None:
        leader, request = (self._hosts.get(address) or address[0], address[1]), self._own
        watching = self._spawn(self._watch_target(address))
        try:
            first = Envelope(join_request=request)
            answer, connection = await ask(leader, first, self._key, self._silence_s)
        except IBSyncError as error:
            if not isinstance(error, TransientError):
                if not has_vote(request):
                    raise
                log.warning("The rank at %s has refused this one: %s", leader[0], error)
                await asyncio.sleep(self._silence_s)
            self._search.on_answer(address, None)
            return None
        finally:
            watching.cancel()
        return Found(answer, {0: connection}, leader)

    def _stop_asking(self) -> None:
        asking, self._asking = self._asking, None
        if asking and not asking.cancel() and not asking.exception() and (found := asking.result()):
            found.connections[0].close()

    def _answer(self, connection: Connection, first: Envelope) -> None:
        try:
            if first.HasField("presence"):
                self._answer_inquiry(connection, first.presence)
            elif first.HasField("join_request"):
                self._take_request(connection, first.join_request)
            else:
                reject(connection, first, self._own.process)
        except IBSyncError as error:
            refuse(connection, error)
            self._error = self._error or error
        self._changed.set()

    def _answer_inquiry(self, connection: Connection, caller: Presence) -> None:
        self._search.on_call(caller, connection.remote_host)
        own = self._search.presence()
        if target := self._search.target:
            own.referral.CopyFrom(
                Address(host=self._hosts.get(target) or target[0], port=target[1])
            )
        connection.send(Envelope(presence=own))
        connection.close()

    def _take_request(self, connection: Connection, request: JoinRequest) -> None:
        own, search = self._own, self._search
        request.host = request.host or connection.remote_host
        if own.description.get("launch") != request.description.get("launch"):
            refuse(connection, ClusterError("Another job has this port. Choose another."))
            return
        try:
            check_request(own, request, request.host)
        except IBSyncError as error:
            # Ranks that differ at a first start end together, as neither is known to be right.
            if not (has_vote(own) or search.has_heard_of_job or self._launch.server):
                raise
            log.warning("Turned away a rank from %s: %s", request.host, error)
            refuse(connection, error)
            return
        is_full = len(self._others) + 1 >= MAX_RANKS
        if request.HasField("job") or is_full or not search.takes(request):
            connection.close()
            return
        for earlier, each in list(self._others.items()):
            if each.process == request.process:
                self._drop(earlier)
        self._others[connection] = request
        connection.keep_alive(self._silence_s)
        self._watchers[connection] = self._spawn(self._watch(connection))
        if (clients := self._clients()) is not None:
            notice = f"{len(self._others)} of {clients} clients have joined"
            log.info("%s (%s)", notice, request.host)
            connection.send(Envelope(notice=notice))
        else:
            self._logged = ""  # So that it too is told what is awaited.

    async def _watch(self, connection: Connection) -> None:
        """A waiting rank says nothing, so a read ends only when it has gone."""
        try:
            await connection.receive()
        except ConnectionLostError:
            level = logging.DEBUG if self._clients() is None else logging.WARNING
            log.log(level, "The client on %s went away before the start", connection.remote_host)
        del self._others[connection], self._watchers[connection]
        connection.close()

    def _drop(self, connection: Connection) -> None:
        del self._others[connection]
        self._watchers.pop(connection).cancel()
        connection.close()

    def _send_others_away(self) -> None:
        for connection in list(self._others):
            self._drop(connection)

    def _clients(self) -> int | None:
        """How many clients the server waits for, if it is here and has had no job."""
        group = (self._own, *self._others.values())
        return next((each.clients for each in group if each.HasField("clients")), None)

    async def _form_job(self) -> Found:
        # This rank's address is the one that the others already reach it by.
        reached_by = (connection.local_host for connection in self._others)
        own_host = self._own.host or min(reached_by, key=is_loopback, default="127.0.0.1")
        group = formation.in_order(self._own, list(self._others.values()))
        members = [
            make_member(rank, rank, host_of(each.host, own_host) if rank else own_host, each)
            for rank, each in enumerate(group)
        ]
        view = formation.first_view(group, members, time.time_ns())
        if len(group) > 1 and not self._own.HasField("clients"):
            log.info("Forming a job of %d ranks, as their rank 0", len(group))
        job = JobInfo(
            id=secrets.randbits(64),
            # Room for ranks that join later. Each slot costs a bit in every datagram.
            slots=(max(len(group), view.founders) + max(16, len(group) // 4) + 31) // 32 * 32,
            port=self._launch.port,
            first_ranks=len(group),
        )
        self._listener.serve(None)
        watchers = list(self._watchers.values())
        for watcher in watchers:
            watcher.cancel()
        await asyncio.gather(*watchers, return_exceptions=True)
        by_process = {each.process: connection for connection, each in self._others.items()}
        connections = {each.rank: by_process[each.process] for each in members[1:]}
        self._others.clear()
        for rank, connection in connections.items():
            admission = Admission(job=job, view=view, rank=rank)
            admission.at_own_address = connection.local_host == own_host
            connection.send(Envelope(admission=admission))
        return Found(Envelope(admission=Admission(job=job, view=view, rank=0)), connections)

    def _log_wait(self, text: str, now: float) -> None:
        if text != self._logged and now > self._logged_at + _QUIET_S:
            self._logged, self._logged_at = text, now
            log.info("Waiting for %s", text)
            for connection in self._others:
                connection.send(Envelope(notice=f"That rank is waiting for {text}"))

    def _explain_timeout(self, awaited: str, advice: str, timeout_s: float) -> str:
        if has_vote(self._own):
            return (
                f"This rank has not found its job again within {timeout_s:g} s. It waited for "
                f"{awaited}. If the job has not ended, restart the rank or raise --rejoin-timeout."
            )
        clients, hosts = self._clients(), ", ".join(each.host for each in self._others.values())
        if clients is not None and len(self._others) < clients and not self._target:
            return (
                f"Only {len(self._others)} of {clients} clients joined within {timeout_s:g} s"
                f"{f' ({hosts})' if hosts else ''}. Start the others with the server's address and "
                f"port {self._launch.port}, or raise --join-timeout. {self._listener.last_refusal}"
            ).strip()
        return (
            f"Could not join or form a job within {timeout_s:g} s. This rank waited for {awaited}. "
            f"{advice or 'Check the address and that every rank has been started.'} "
            f"To wait longer, raise --join-timeout. {self._listener.last_refusal}"
        ).strip()
