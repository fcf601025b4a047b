"""Finds a group's ranks at a server's port or through a launcher, as a training job does."""

import asyncio
from collections.abc import Mapping

from ibsync.channels.interfaces import address_of
from ibsync.cluster.control_pb2 import Capabilities, Endpoint, JoinRequest, Member, Plan
from ibsync.cluster.event_loop import BackgroundLoop
from ibsync.cluster.rendezvous.enter import enter
from ibsync.cluster.tcp.key import load_key
from ibsync.collectives.transport.connector import Connector
from ibsync.config.group_settings import GroupSettings
from ibsync.config.launch import LaunchConfig


class _Seating:
    """The rendezvous's `Fabric`. Ranks choose their links later, from the addresses."""

    def __init__(self, settings: GroupSettings) -> None:
        self.connector: Connector | None = None
        self._settings = settings

    def choose(self, plan: Plan, abilities: Mapping[str, Capabilities], one_machine: bool) -> None:
        pass

    def check(self, plan: Plan, ability: Capabilities) -> None:
        pass

    def open(self, plan: Plan, member: Member) -> Endpoint:
        self.close()  # A client applies again if its server restarts.
        self.connector = Connector(member.host, self._settings)
        return Endpoint(addresses=[self.connector.address])

    def close(self) -> None:
        if self.connector:
            self.connector.close()


def meet(
    launch: LaunchConfig, settings: GroupSettings, description: Mapping[str, str]
) -> tuple[Connector, int, list[bytes]]:
    """Return this process's seat, its rank and all addresses. Descriptions must be the same."""
    if launch.alone:
        connector = Connector("127.0.0.1", settings)
        return connector, 0, [connector.address]
    interface = settings.network.interface
    application = JoinRequest(
        description={"the program": "a group for collectives", **description},
        host=address_of(interface) if interface else "",
    )
    seating, loop = _Seating(settings), BackgroundLoop()
    try:
        rank, addresses = loop.run(_exchange(launch, application, seating, settings.join_timeout))
    except BaseException:
        seating.close()
        raise
    finally:
        loop.close()
    assert seating.connector
    return seating.connector, rank, addresses


async def _exchange(
    launch: LaunchConfig, application: JoinRequest, seating: _Seating, timeout_s: float
) -> tuple[int, list[bytes]]:
    entry = await enter(launch, load_key(), application, seating, timeout_s)
    entry.listener.close()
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
