"""Finds a group's ranks at a server's port or through a launcher, as a training job does."""

import asyncio
import contextlib
from collections.abc import Mapping

from ibsync.channels.interfaces import address_of
from ibsync.cluster.cluster import rendezvous
from ibsync.cluster.control_pb2 import JoinRequest
from ibsync.cluster.event_loop import BackgroundLoop
from ibsync.collectives.transport.connector import Connector
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import GroupSettings


def meet(
    launch: LaunchConfig, settings: GroupSettings, description: Mapping[str, str]
) -> tuple[Connector, int, list[bytes]]:
    """Return this process's connector, its rank and all addresses. Descriptions must be equal."""
    interface = settings.network.interface
    request = JoinRequest(
        description={"the program": "a group for collectives", **description},
        host=address_of(interface) if interface and not launch.alone else "",
    )

    async def exchange() -> tuple[Connector, int, list[bytes]]:
        async with await rendezvous(launch, request, settings.join_timeout) as cluster:
            connector = await asyncio.to_thread(Connector, cluster.host, settings)
            on_failure.callback(connector.close)
            addresses = await cluster.all_gather(connector.address.decode())
            return connector, cluster.rank, [each.encode() for each in addresses]

    with contextlib.ExitStack() as on_failure, contextlib.closing(BackgroundLoop()) as loop:
        result = loop.run(exchange())
        on_failure.pop_all()
    return result
