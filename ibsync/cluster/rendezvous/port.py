"""Chooses the address and the port on which a rank listens."""

import asyncio
import contextlib
import logging
import socket

from ibsync import forks
from ibsync.cluster.event_loop import within
from ibsync.cluster.tcp.connection import resolve
from ibsync.cluster.tcp.key import Key
from ibsync.cluster.tcp.listener import Listener
from ibsync.config.launch import LaunchConfig
from ibsync.errors import ClusterError

log = logging.getLogger("ibsync")

_LOOKUP_TIMEOUT_S = 2.0


async def choose_host(launch: LaunchConfig) -> str | None:
    """Return the address to listen on. None means every one."""
    if launch.loopback_only:
        return "127.0.0.1"
    if not (interface_host := launch.interface_host):
        return None
    names = list({launch.known_as, *(host for host, _ in launch.peers)} - {""})
    found = dict(zip(names, await asyncio.gather(*map(_local_addresses, names)), strict=True))
    own = [name for name, addresses in found.items() if addresses != []]
    if not own or any(interface_host in (each or ()) for each in found.values()):
        return interface_host
    log.info("Listening on every address: %s is not that of --interface", own[0])
    return None


async def choose_port(launch: LaunchConfig, host: str | None, key: Key) -> tuple[Listener, bool]:
    """Return a listener, and whether a restarted process would have the same port."""
    if launch.clients is not None:
        return Listener.on_port(launch.port, host, key), True
    for port in await (_ports_of_peer(launch) if launch.peers else _ports_of_client(launch)):
        with contextlib.suppress(ClusterError):
            return Listener.on_port(port, host, key), True
    if launch.peers:
        log.warning(
            "No port that the list of peers has for this machine is free. This rank can join a "
            "job, but is none of the listed peers"
        )
    return Listener.on_port(0, host, key), False


async def _ports_of_peer(launch: LaunchConfig) -> list[int]:
    ports = {port for _, port in launch.peers}
    if len(ports) == 1:
        return list(ports)
    are_local = await asyncio.gather(*(_is_local(host) for host, _ in launch.peers))
    own = [port for (_, port), local in zip(launch.peers, are_local, strict=True) if local]
    return sorted(own, key=lambda port: port != launch.port) or [launch.port]


async def _ports_of_client(launch: LaunchConfig) -> list[int]:
    """The job's port, so that later ranks can find this one, unless the server may need it."""
    assert launch.server
    is_local = await _is_local(launch.server)
    return [] if is_local or (is_local is None and launch.rank is not None) else [launch.port]


async def _is_local(host: str) -> bool | None:
    """Whether a host is this machine. None if its name does not resolve."""
    addresses = await _local_addresses(host)
    return None if addresses is None else bool(addresses)


async def _local_addresses(host: str) -> list[str] | None:
    """Those of a host's addresses that this machine has. None if its name does not resolve."""
    try:
        found = await within(resolve(host, 0), _LOOKUP_TIMEOUT_S)
    except (OSError, asyncio.TimeoutError):
        return None
    local = []
    for family, address in found:
        with contextlib.suppress(OSError), forks.Socket(family, socket.SOCK_DGRAM) as trial:
            trial.bind(address)
            local.append(address[0])
    return local
