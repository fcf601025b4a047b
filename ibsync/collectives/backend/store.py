"""Forms a group through the key-value store of torch's rendezvous."""

import dataclasses
import json
import logging
import socket
from contextlib import suppress

from torch._C._distributed_c10d import Store

from ibsync import forks
from ibsync.channels.interfaces import address_of, nccl_address
from ibsync.cluster.tcp.connection import is_loopback
from ibsync.collectives.group import Group, connect_group
from ibsync.collectives.transport.connector import Connector
from ibsync.collectives.transport.peer_table import this_machine
from ibsync.config.settings import UNENCRYPTED, GroupSettings
from ibsync.errors import ClusterError

log = logging.getLogger("ibsync")

_LOOPBACK = "127.0.0.1"


def group_from_store(store: Store, rank: int, size: int, timeout_s: float) -> Group:
    """Exchange addresses through the store, and return the connected group."""
    settings = GroupSettings.read({})
    settings = dataclasses.replace(settings, call_timeout=settings.call_timeout or timeout_s)
    if settings.network.encrypt == "off":
        log.warning(UNENCRYPTED)
    turn = store.add(f"ibsync/turns/{rank}", 1)  # A store outlives the groups that use it.

    def share(what: str, value: bytes) -> list[bytes]:
        store.set(f"ibsync/{turn}/{what}/{rank}", value.decode())
        return [store.get(f"ibsync/{turn}/{what}/{each}") for each in range(size)]

    own, server = _route_to(store)
    routes = share("route", json.dumps([this_machine(), server]).encode())
    machines, servers = zip(*map(json.loads, routes), strict=True)
    if interface := settings.network.interface:
        own = address_of(interface)
    elif len(set(machines)) == 1:
        own = _LOOPBACK
    elif named := nccl_address():
        own = named
    elif is_loopback(own):  # This is the store's machine, and the others know how to reach it.
        own = min(servers, key=is_loopback)
        if is_loopback(own):
            raise ClusterError(
                f"Rank {rank} cannot tell by which address other machines reach it. Set "
                "IBSYNC_INTERFACE to a network interface, such as eth0."
            )
    connector = Connector(own, settings)
    try:
        addresses = share("address", connector.address)
    except BaseException:
        connector.close()
        raise
    return connect_group(connector, rank, addresses)


def _route_to(store: Store) -> tuple[str, str]:
    """This machine's address on the way to the store, and the store's.

    A store in a file is on no machine. Then the first is whatever this one's name stands for.
    """
    while inner := getattr(store, "underlying_store", None):
        store = inner
    host = getattr(store, "host", None)
    with suppress(OSError):
        found = socket.getaddrinfo(host or socket.gethostname(), 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        with forks.Socket(family, kind) as probe:
            probe.connect(address)  # This sends nothing.
            return probe.getsockname()[0], str(address[0]) if host else _LOOPBACK
    return _LOOPBACK, _LOOPBACK
