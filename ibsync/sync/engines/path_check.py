"""Proves that datagrams pass between a newcomer and the members, before it is let in.

Members that could not reach it afterwards would wait for it. The engines keep their channels, so
each member opens spare ones for the moment. Both ends ping with datagrams of the job's size, and
the member says over TCP when it has heard the newcomer on every rail. After a third of the time
one rail will do, as the engines carry a dead rail's datagrams over the others.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ibsync.channels.channel import OpenChannel
from ibsync.channels.probe import Probe
from ibsync.cluster.cluster import Cluster
from ibsync.cluster.control_pb2 import Envelope, JobInfo, Member
from ibsync.cluster.rendezvous.requests import TransientError
from ibsync.cluster.tcp.connection import Connection

_LOOK_S = 0.005

Routes = Mapping[int, tuple[str, Sequence[bytes]]]  # By slot: a host, and an address for each rail.


@dataclass(frozen=True)
class PathCheck:
    """Both ends of the test, for one job."""

    job: JobInfo  # The newcomer uses the slot after the job's last.
    datagram_bytes: int
    timeout_s: float

    async def find_unreached(
        self, cluster: Cluster, channels: Sequence[OpenChannel], endpoint: str
    ) -> tuple[Member, bool] | None:
        """On the newcomer: return a member that fails the test, and whether it was heard here."""
        routes: dict[int, tuple[str, list[bytes]]] = {}
        reports: dict[int, asyncio.Task[Envelope]] = {}
        with contextlib.ExitStack() as stack:
            # One at a time and in one order, as a member serves only a few newcomers at once.
            for member in sorted(cluster.witnesses, key=lambda each: each.rank):
                addresses, connection = await cluster.call_witness(member, endpoint)
                stack.callback(connection.close)
                if addresses:
                    routes[member.slot] = (
                        member.host,
                        [*map(bytes.fromhex, addresses.decode().split())],
                    )
                    reports[member.slot] = stack.enter_context(_receiving(connection))
            has_heard = stack.enter_context(self._pinging(channels, self.job.slots, routes))
            deadline = time.monotonic() + self.timeout_s
            for member in (each for each in cluster.witnesses if each.slot in routes):
                report = reports[member.slot]
                while not (report.done() and (report.exception() or has_heard(member.slot))):
                    if time.monotonic() > deadline:
                        return member, has_heard(member.slot)
                    await asyncio.sleep(_LOOK_S)
                if report.exception():
                    raise TransientError(f"The rank on {member.host} left while this one joined.")
        return None

    async def witness(
        self,
        connection: Connection,
        spares: Sequence[OpenChannel],
        slot: int,
        newcomer: tuple[str, Sequence[bytes]],
    ) -> None:
        """On a member: ping the newcomer until it hangs up. With no spares it is taken on trust."""
        addresses = " ".join(channel.address.hex() for channel in spares)
        connection.send(Envelope(payload=addresses.encode()))
        deadline, has_reported = time.monotonic() + 4 * self.timeout_s, False
        routes = {self.job.slots: newcomer}
        with _receiving(connection) as hung_up, self._pinging(spares, slot, routes) as has_heard:
            while not hung_up.done() and time.monotonic() < deadline:
                if not has_reported and has_heard(self.job.slots):
                    connection.send(Envelope(heartbeat=True))
                    has_reported = True
                await asyncio.sleep(_LOOK_S)

    @contextlib.contextmanager
    def _pinging(
        self, channels: Sequence[OpenChannel], slot: int, routes: Routes
    ) -> Iterator[Callable[[int], bool]]:
        """Yield a function that says whether a slot has been heard on enough rails."""
        probes = [
            Probe(
                channel,
                self.job.id ^ rail,
                slot,
                {each: channel.route(host, ports[rail]) for each, (host, ports) in routes.items()},
            )
            for rail, channel in enumerate(channels)
        ]
        with contextlib.ExitStack() as stack:
            stack.callback(probes.clear)
            for probe in probes:
                stack.enter_context(probe.serving([self.datagram_bytes]))
            patient_until = time.monotonic() + self.timeout_s / 3

            def has_heard(other: int) -> bool:
                heard = [other in probe.reached_by for probe in probes]
                return all(heard) or (any(heard) and time.monotonic() > patient_until)

            yield has_heard


@contextlib.contextmanager
def _receiving(connection: Connection) -> Iterator["asyncio.Task[Envelope]"]:
    task = asyncio.create_task(connection.receive())
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Marks it seen.
    try:
        yield task
    finally:
        task.cancel()
