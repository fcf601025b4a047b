"""Finds a group's ranks at a server's port or through a launcher, as a training job does."""

import asyncio
from collections.abc import Mapping

from ibsync.channels.interfaces import address_of
from ibsync.cluster.control_pb2 import Ability, Application, Endpoint, Member, Plan
from ibsync.cluster.event_loop import BackgroundLoop
from ibsync.cluster.rendezvous.enter import enter
from ibsync.cluster.tcp.key import load_key
from ibsync.collectives.transport.connector import Seat
from ibsync.config.group_settings import GroupSettings
from ibsync.config.launch import Place


class _Seating:
    """The rendezvous's `Fabric`. Ranks choose their links later, from the addresses."""

    def __init__(self, settings: GroupSettings) -> None:
        self.seat: Seat | None = None
        self._settings = settings

    def choose(self, plan: Plan, abilities: Mapping[str, Ability], one_machine: bool) -> None:
        pass

    def check(self, plan: Plan, ability: Ability) -> None:
        pass

    def open(self, plan: Plan, member: Member) -> Endpoint:
        self.close()  # A client applies again if its server restarts.
        self.seat = Seat(member.host, self._settings)
        return Endpoint(addresses=[self.seat.address])

    def close(self) -> None:
        if self.seat:
            self.seat.close()


def meet(
    place: Place, settings: GroupSettings, description: Mapping[str, str]
) -> tuple[Seat, int, list[bytes]]:
    """Return this process's seat, its rank and all addresses. Descriptions must be the same."""
    if place.alone:
        seat = Seat("127.0.0.1", settings)
        return seat, 0, [seat.address]
    interface = settings.network.interface
    application = Application(
        description={"the program": "a group for collectives", **description},
        host=address_of(interface) if interface else "",
    )
    seating, loop = _Seating(settings), BackgroundLoop()
    try:
        rank, addresses = loop.run(_exchange(place, application, seating, settings.join_timeout))
    except BaseException:
        seating.close()
        raise
    finally:
        loop.close()
    assert seating.seat
    return seating.seat, rank, addresses


async def _exchange(
    place: Place, application: Application, seating: _Seating, timeout_s: float
) -> tuple[int, list[bytes]]:
    entry = await enter(place, load_key(), application, seating, timeout_s)
    entry.door.close()
    try:
        if entry.rank == 0:  # A client hangs up once it has read the addresses.
            hang_ups = [link.receive() for link in entry.links.values()]
            await asyncio.wait(
                [asyncio.gather(*hang_ups, return_exceptions=True)], timeout=timeout_s
            )
    finally:
        for link in entry.links.values():
            link.close()
    return entry.rank, [member.endpoint.addresses[0] for member in entry.view.members]
