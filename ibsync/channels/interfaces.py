"""This machine's network interfaces and their addresses."""

import dataclasses
import ipaddress
import logging
import socket
from typing import Any

import psutil

from ibsync import forks
from ibsync.config import nccl
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import NetworkSettings
from ibsync.errors import InputError

log = logging.getLogger("ibsync")


def addresses_of(interface: str, family: socket.AddressFamily) -> list[str]:
    """The interface's addresses that other machines can use; link-local IPv6 is left out."""
    entries = _list_addresses().get(interface, [])
    return [each.address for each in entries if each.family == family and "%" not in each.address]


def address_of(interface: str) -> str:
    """The address to use on the interface that the user named."""
    known = _list_addresses()
    if interface not in known:
        raise InputError(
            f"There is no interface {interface!r} here. Set --interface to one of: "
            f"{', '.join(sorted(known))}."
        )
    found = addresses_of(interface, socket.AF_INET) + addresses_of(interface, socket.AF_INET6)
    if not found:
        raise InputError(
            f"The interface {interface} has no IP address. Give it one, or pick another."
        )
    return found[0]


def nccl_address() -> str:
    """The address on the first interface that NCCL_SOCKET_IFNAME admits, or "".

    Loopback does not count: it is named for NCCL's traffic within one machine.
    Where the list settles no choice, a rank behind NAT keeps the address at which it is seen.
    """
    if not (names := nccl.read_names("interface")):
        return ""
    up = {name for name, state in _list_states().items() if state.isup}
    found = [
        (name, address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name in _list_addresses()
        for address in addresses_of(name, family)
        if name in up and not ipaddress.ip_address(address).is_loopback
    ]
    if admitted := [each for each in found if names.admits(each[0])]:
        has_choice = len(dict(admitted if names.excludes else found)) > 1
        return admitted[0][1] if has_choice else ""
    log.warning("%s admits no interface that leads to other machines, and is ignored", names)
    return ""


def with_addresses(launch: LaunchConfig, network: NetworkSettings) -> LaunchConfig:
    """Return the launch with the addresses that --interface and --advertise stand for."""
    own = address_of(network.interface) if network.interface else ""
    host, port = network.advertise or ("", 0)
    host = launch.advertised_host or host  # A rank that rejoins may have no name server.
    if host and launch.loopback_only:
        raise InputError("These ranks share one machine and listen on loopback. Drop --advertise.")
    if not (host or own or launch.loopback_only or launch.alone):
        host = nccl_address()  # Unlike --interface, it leaves a rank listening on all addresses.
    try:
        found = socket.getaddrinfo(host, None) if host else []
    except socket.gaierror as error:
        raise InputError(
            f"The host {host!r} of --advertise cannot be found: {error.strerror}. "
            "Check the name, or give an IP address."
        ) from None
    if found:
        host = str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
    return dataclasses.replace(
        launch, interface_host=own, advertised_host=host, advertised_port=port
    )


def interface_with(host: str) -> str | None:
    """The interface that has this address, if any does: behind NAT none may."""
    wanted = ipaddress.ip_address(host)
    if wanted.is_loopback:
        return "lo"
    for name, entries in _list_addresses().items():
        if any(each.address.partition("%")[0] == str(wanted) for each in entries):
            return name.partition(":")[0]  # Without an alias's suffix.
    return None


def subnet_of(host: str) -> str | None:
    """The subnet of one of this machine's addresses, such as 10.0.0.0/24."""
    for entries in _list_addresses().values():
        for each in entries:
            if each.address == host and each.netmask:
                bits = int(ipaddress.ip_address(each.netmask)).bit_count()
                return str(ipaddress.ip_network(f"{host}/{bits}", strict=False))
    return None


def mtu_of(interface: str) -> int:
    """Return the interface's MTU in bytes."""
    return int(_list_states()[interface].mtu)


def _list_addresses() -> dict[str, list[Any]]:
    with forks.blocked():  # The query opens a socket, which another thread's fork would keep.
        return psutil.net_if_addrs()


def _list_states() -> dict[str, Any]:
    with forks.blocked():
        return psutil.net_if_stats()
