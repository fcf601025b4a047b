"""The way into a job from any place."""

import logging

from ibsync.cluster.control_pb2 import Application
from ibsync.cluster.rendezvous.client import Applying
from ibsync.cluster.rendezvous.server import Entry, Fabric, Founding
from ibsync.cluster.tcp.key import Key
from ibsync.cluster.tcp.listener import Door
from ibsync.config.launch import Place

log = logging.getLogger("ibsync")


async def enter(
    place: Place, key: Key, application: Application, fabric: Fabric, timeout_s: float
) -> Entry:
    """Found the job or apply to it, and return once this rank is a member."""
    application.description["launch"] = place.launch
    if place.rank is not None:
        application.rank = place.rank
    if place.clients is None:
        log.info("Waiting for other boxes")
        return await Applying(place, key, application, timeout_s).run(fabric)
    if place.listener:
        door = Door(place.listener, key)
    else:
        door = Door.on_port(place.port, place.bind_host, key)
    try:
        await door.open()
        application.port = door.port
        if place.clients:
            log.info("Waiting for other boxes")
        return await Founding(door, application, place.clients, timeout_s).run(fabric)
    except BaseException:
        door.close()
        raise
