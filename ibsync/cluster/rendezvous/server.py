"""Getting into a job: the server's side, and what both sides share. `apply` is the client's.

There are two rounds. Applications tell the server enough to choose a transport, and its welcome
gives each rank its number and address. Each then opens its channels and sends their addresses.
"""

import asyncio
import ipaddress
import logging
import os
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ibsync.cluster.control_pb2 import (
    Admission,
    Capabilities,
    Endpoint,
    Envelope,
    Failure,
    JoinRequest,
    Member,
    Plan,
    View,
    Welcome,
)
from ibsync.cluster.event_loop import within
from ibsync.cluster.tcp.connection import Connection, ConnectionLostError, is_loopback
from ibsync.cluster.tcp.listener import Listener
from ibsync.errors import ClusterError, IBSyncError, InputError

log = logging.getLogger("ibsync")

_MAX_DIFFERENCES_SHOWN = 3
_OPENING_TIMEOUT_S = 30.0
_MAX_SOLVERS = 2**16

MALFORMED = "Its address makes no sense. Install the same ibsync on every machine."


class Fabric(Protocol):
    """The data path, of which the rendezvous knows only this much."""

    def choose(self, plan: Plan, abilities: Mapping[str, Capabilities], one_machine: bool) -> None:
        """Fill in the plan's transport and rails, to suit the ranks with these names."""

    def check(self, plan: Plan, ability: Capabilities) -> None:
        """Raise if a rank with this ability cannot join a running job."""

    def open(self, plan: Plan, member: Member) -> Endpoint:
        """Open this rank's channels. May block."""


@dataclass
class Entry:
    """All that a rank has once it is in."""

    rank: int
    plan: Plan
    view: View
    listener: Listener
    connections: dict[int, Connection]


@dataclass
class PendingRank:
    connection: Connection
    application: JoinRequest
    reply: asyncio.Task[Envelope]  # Its next message. If this ends early, it has gone.

    @classmethod
    def of(cls, connection: Connection, application: JoinRequest) -> "PendingRank":
        reply = asyncio.create_task(connection.receive())
        reply.add_done_callback(lambda task: task.cancelled() or task.exception())
        return cls(connection, application, reply)

    @property
    def host(self) -> str:
        return self.application.host or self.connection.remote_host

    async def endpoint(self, timeout_s: float = _OPENING_TIMEOUT_S) -> Endpoint:
        try:
            reply = await within(self.reply, min(timeout_s, _OPENING_TIMEOUT_S))
        except asyncio.TimeoutError:
            raise ClusterError(f"The rank on {self.host} fell silent while joining.") from None
        except ConnectionLostError as error:
            raise ClusterError(f"The rank on {self.host} left while joining: {error}") from None
        if not reply.HasField("endpoint"):
            raise ClusterError(f"The rank on {self.host} cannot join: {reply.refusal.reason}")
        return reply.endpoint

    def check_form(self) -> None:
        try:
            ipaddress.ip_address(self.host)
            if self.application.port < 2**16 and self.application.solvers <= _MAX_SOLVERS:
                return
        except ValueError:
            pass
        raise ClusterError(MALFORMED)

    def refuse(self, error: Exception) -> None:
        self.connection.send(Envelope(refusal=to_failure(error)))
        self.connection.close()


def to_failure(error: Exception) -> Failure:
    return Failure(reason=str(error), bad_input=isinstance(error, InputError))


def from_failure(failure: Failure) -> IBSyncError:
    return (InputError if failure.bad_input else ClusterError)(failure.reason)


def check_description(ours: JoinRequest, theirs: JoinRequest, host: str) -> None:
    """Refuse a rank whose net or settings differ from the leader's, naming what differs."""
    here, there = ours.description, theirs.description
    names = sorted(name for name in {*here, *there} if here.get(name) != there.get(name))
    if names:
        shown = [
            f"{name} is {_contrast(there.get(name), here.get(name))} there but "
            f"{_contrast(here.get(name), there.get(name))} on the server"
            for name in names[:_MAX_DIFFERENCES_SHOWN]
        ]
        if len(names) > len(shown):
            shown.append(f"{len(names) - len(shown)} more things differ")
        raise InputError(
            f"The rank on {host} has a different net or settings: {'; '.join(shown)}. "
            "Give every rank the same model and options."
        )


def _contrast(value: str | None, other: str | None) -> str:
    """The value, or of a long one the part around its first difference from the other."""
    if value is None:
        return "missing"
    if len(value) <= 60:
        return value
    same = len(os.path.commonprefix([value, other or ""]))  # noqa: RUF071
    start = value.rfind(" ", 0, max(0, same - 25)) + 1
    return f'"{"..." if start else ""}{value[start : start + 60]}..."'


def check_families(hosts: Iterable[str]) -> None:
    if len({":" in host for host in hosts}) > 1:
        raise InputError(
            "Some ranks use IPv4 and others IPv6. Give every client the same server address."
        )


def make_member(rank: int, slot: int, host: str, application: JoinRequest) -> Member:
    return Member(
        rank=rank,
        slot=slot,
        incarnation=secrets.randbits(32),
        host=host,
        port=application.port,
        solvers=application.solvers,
        cores=application.cores,
    )


class RendezvousServer:
    """The server's side, up to the first view."""

    def __init__(
        self, listener: Listener, application: JoinRequest, clients: int, timeout_s: float
    ):
        self._listener = listener
        self._application = application
        self._clients = clients
        self._timeout_s = timeout_s
        self._callers: asyncio.Queue[tuple[Connection, Envelope]] = asyncio.Queue()
        self._applicants: list[PendingRank] = []

    async def run(self, fabric: Fabric) -> Entry:
        self._listener.serve(
            lambda connection, first: self._callers.put_nowait((connection, first))
        )
        try:
            await self._gather()
            entry = await self._exchange(fabric)
        except BaseException as error:
            known = error if isinstance(error, IBSyncError) else ClusterError("It was stopped.")
            for applicant in self._applicants:
                applicant.refuse(known)
            raise
        finally:
            self._listener.serve(None)
            while not self._callers.empty():  # They try again, and join the running job.
                self._callers.get_nowait()[0].close()
        return entry

    async def _gather(self) -> None:
        deadline = time.monotonic() + self._timeout_s
        while True:
            for applicant in [each for each in self._applicants if each.reply.done()]:
                log.warning("The client on %s went away before the start", applicant.host)
                self._applicants.remove(applicant)
                applicant.connection.close()
            if len(self._applicants) == self._clients:
                return
            if time.monotonic() > deadline:
                raise ClusterError(self._describe_shortfall())
            try:
                connection, first = await within(self._callers.get(), 0.25)
            except asyncio.TimeoutError:
                continue
            self._consider(
                PendingRank.of(connection, first.application), first.HasField("application")
            )

    def _consider(self, applicant: PendingRank, applying: bool) -> None:
        ours, theirs = self._application.description, applicant.application.description
        if not applying or ours.get("launch") != theirs.get("launch"):
            applicant.refuse(ClusterError("Another job has this port. Choose another."))
            return
        self._applicants.append(applicant)
        applicant.check_form()
        check_description(self._application, applicant.application, applicant.host)
        notice = f"{len(self._applicants)} of {self._clients} clients have joined"
        log.info("%s (%s)", notice, applicant.host)
        applicant.connection.send(Envelope(notice=notice))

    def _describe_shortfall(self) -> str:
        hosts = ", ".join(each.host for each in self._applicants)
        return (
            f"Only {len(self._applicants)} of {self._clients} clients joined within "
            f"{self._timeout_s:g} s{f' ({hosts})' if hosts else ''}. Start the others with this "
            f"machine's address and port {self._listener.port}, or raise --join-timeout. "
            f"{self._listener.last_refusal}"
        ).strip()

    async def _exchange(self, fabric: Fabric) -> Entry:
        self._number_applicants()
        members = self._members()
        plan = Plan(
            job=secrets.randbits(64),
            # Room for ranks that join later. Each slot costs a bit in every datagram.
            slots=(len(members) + max(16, len(members) // 4) + 31) // 32 * 32,
            port=self._listener.port,
            founders=len(members),
        )
        applications = [self._application, *(each.application for each in self._applicants)]
        abilities = {
            f"rank {member.rank} on {member.host}": application.ability
            for member, application in zip(members, applications, strict=True)
        }
        fabric.choose(plan, abilities, self._clients > 0 and is_loopback(members[0].host))
        for applicant, member in zip(self._applicants, members[1:], strict=True):
            applicant.connection.send(Envelope(welcome=Welcome(plan=plan, member=member)))
        members[0].endpoint.CopyFrom(await asyncio.to_thread(fabric.open, plan, members[0]))
        for applicant, member in zip(self._applicants, members[1:], strict=True):
            member.endpoint.CopyFrom(await applicant.endpoint(self._timeout_s))
        plan.datagram_bytes = min(member.endpoint.datagram_bytes for member in members)
        view = View(epoch=1, members=members, next_rank=len(members))
        for applicant in self._applicants:
            applicant.connection.send(Envelope(admission=Admission(plan=plan, view=view)))
        connections = {rank: each.connection for rank, each in enumerate(self._applicants, 1)}
        return Entry(0, plan, view, self._listener, connections)

    def _number_applicants(self) -> None:
        """Put them in the order of their ranks: as a launcher says, or else as they came."""
        wishes = [each.application.rank for each in self._applicants]
        if all(each.application.HasField("rank") for each in self._applicants):
            if sorted(wishes) != list(range(1, self._clients + 1)):
                raise InputError(
                    f"The clients say that they are ranks {sorted(wishes)}, and should be 1 to "
                    f"{self._clients}. If two jobs share this port, give each its own."
                )
            self._applicants.sort(key=lambda each: each.application.rank)

    def _members(self) -> list[Member]:
        # The server's address is the one that its clients already reach it by.
        own_host = self._application.host or _most_public(
            [each.connection.local_host for each in self._applicants]
        )
        members = [make_member(0, 0, own_host, self._application)]
        for rank, applicant in enumerate(self._applicants, 1):
            host = own_host if is_loopback(applicant.host) else applicant.host
            members.append(make_member(rank, rank, host, applicant.application))
        check_families(member.host for member in members)
        return members


def _most_public(hosts: Sequence[str]) -> str:
    return min(hosts, key=is_loopback, default="127.0.0.1")
