"""The way into a job from any place."""

import logging

from ibsync.cluster.control_pb2 import JoinRequest
from ibsync.cluster.rendezvous.client import RendezvousClient
from ibsync.cluster.rendezvous.server import Entry, Fabric, RendezvousServer
from ibsync.cluster.tcp.key import Key
from ibsync.cluster.tcp.listener import Listener
from ibsync.config.launch import LaunchConfig

log = logging.getLogger("ibsync")


async def enter(
    launch: LaunchConfig, key: Key, application: JoinRequest, fabric: Fabric, timeout_s: float
) -> Entry:
    """Found the job or apply to it, and return once this rank is a member."""
    application.description["launch"] = launch.launch_id
    if launch.rank is not None:
        application.rank = launch.rank
    if launch.clients is None:
        log.info("Waiting for other boxes")
        return await RendezvousClient(launch, key, application, timeout_s).run(fabric)
    if launch.listener:
        listener = Listener(launch.listener, key)
    else:
        listener = Listener.on_port(launch.port, launch.bind_host, key)
    try:
        await listener.open()
        application.port = listener.port
        if launch.clients:
            log.info("Waiting for other boxes")
        return await RendezvousServer(listener, application, launch.clients, timeout_s).run(fabric)
    except BaseException:
        listener.close()
        raise
