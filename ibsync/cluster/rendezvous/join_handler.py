"""Lets ranks into a running job, one at a time."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from ibsync.cluster.control_pb2 import (
    Admission,
    Envelope,
    JoinRequest,
    Member,
    Plan,
    Redirect,
    View,
    Welcome,
)
from ibsync.cluster.membership.protocol import Membership
from ibsync.cluster.rendezvous.server import (
    MALFORMED,
    Fabric,
    PendingRank,
    check_description,
    check_families,
    make_member,
)
from ibsync.cluster.tcp.connection import Connection, is_loopback
from ibsync.errors import ClusterError, IBSyncError, InputError

log = logging.getLogger("ibsync")

_MAX_QUEUE = 256


class JoinHandler:
    def __init__(
        self,
        plan: Plan,
        application: JoinRequest,
        fabric: Fabric,
        membership: Membership,
        admit: Callable[[Member, Connection], None],
    ) -> None:
        self.started = False  # Applicants wait until the first ranks are under way.
        self.refusal = ""  # Once set, why they are refused.
        self._plan = plan
        self._application = application
        self._fabric = fabric
        self._membership = membership
        self._admit = admit
        self._queue: asyncio.Queue[PendingRank] = asyncio.Queue(_MAX_QUEUE)
        self._admitted: dict[int, Connection] = {}

    def add(self, connection: Connection, application: JoinRequest) -> None:
        if self._queue.full():
            connection.close()  # It tries again.
        else:
            self._queue.put_nowait(PendingRank.of(connection, application))

    def on_view(self, view: View) -> None:
        while self._admitted:
            rank, connection = self._admitted.popitem()
            if any(member.rank == rank for member in view.members):
                connection.send(Envelope(admission=Admission(plan=self._plan, view=view)))

    def close(self) -> None:
        while not self._queue.empty():
            self._queue.get_nowait().connection.close()

    async def run(self) -> None:
        while True:
            applicant = await self._queue.get()
            try:
                await self._consider(applicant)
            except IBSyncError as error:
                log.warning("Turned away a rank from %s: %s", applicant.host, error)
                applicant.refuse(error)
            except asyncio.CancelledError:
                applicant.connection.close()
                raise

    async def _consider(self, applicant: PendingRank) -> None:
        view = await self._calm_view()
        leader = view.members[0]
        if leader.rank != self._membership.rank:
            host = applicant.connection.local_host if is_loopback(leader.host) else leader.host
            applicant.connection.send(Envelope(redirect=Redirect(host=host, port=leader.port)))
            applicant.connection.close()
            return
        applicant.check_form()
        check_description(self._application, applicant.application, applicant.host)
        self._fabric.check(self._plan, applicant.application.ability)
        member = self._make_member(view, applicant)
        applicant.connection.send(Envelope(welcome=Welcome(plan=self._plan, member=member)))
        endpoint = await applicant.endpoint()
        if not _is_like(endpoint.addresses, leader.endpoint.addresses, self._plan.rdma):
            raise ClusterError(MALFORMED)
        if endpoint.datagram_bytes < self._plan.datagram_bytes:
            raise InputError(
                f"The job sends datagrams of {self._plan.datagram_bytes} bytes, but the link of "
                f"{member.host} takes only {endpoint.datagram_bytes}. Raise its MTU."
            )
        member.endpoint.CopyFrom(endpoint)
        view = await self._calm_view()
        if not is_loopback(member.host):
            # Ranks that have so far been on one machine now need the address it is known by.
            for each in view.members:
                each.host = applicant.connection.local_host if is_loopback(each.host) else each.host
        self._admitted[member.rank] = applicant.connection
        self._admit(member, applicant.connection)

    async def _calm_view(self) -> View:
        while not (self.started and self._membership.settled):
            await asyncio.sleep(0.02)
        if self.refusal:
            raise ClusterError(self.refusal)
        return self._membership.view

    def _make_member(self, view: View, applicant: PendingRank) -> Member:
        free = set(range(self._plan.slots)) - {member.slot for member in view.members}
        if not free:
            raise ClusterError(f"The job is full: it has room for {self._plan.slots} ranks.")
        host = view.members[0].host if is_loopback(applicant.host) else applicant.host
        check_families([host, view.members[0].host])
        return make_member(view.next_rank, min(free), host, applicant.application)


def _is_like(theirs: Sequence[bytes], ours: Sequence[bytes], rdma: bool) -> bool:
    """An address that the channels cannot read would end every rank of the job."""
    if rdma:
        return [len(each) for each in theirs] == [len(each) for each in ours]
    return len(theirs) == len(ours) and all(each.isdigit() and len(each) <= 5 for each in theirs)
