"""Finds RDMA ports in sysfs, and chooses the port, GID and partition to use."""

import ipaddress
import os
import re
import socket
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from ibsync.channels import interfaces
from ibsync.config import nccl
from ibsync.config.settings import NetworkSettings
from ibsync.errors import ChannelError, InputError
from ibsync.machine import own_cores_among

SYSFS = Path("/sys/class")

EFA_RULE = (
    "EFA needs a security group that allows all traffic to and from itself, inbound and "
    "outbound, and all machines in one Availability Zone."
)

_UNUSED_GID = ":0000:0000:0000:0000"
_LINK_LAYERS = ("InfiniBand", "EFA", "Ethernet")  # Between equals, the first is preferred.
_FULL_MEMBER, _PARTITION = 0x8000, 0x7FFF  # The two parts of a partition key.

# Those worth a place in the log, under the names that mlx5, rxe and EFA give them.
_COUNTERS = {
    "counters": (
        *("port_xmit_packets", "port_rcv_packets", "port_xmit_data", "port_rcv_data"),
        *("port_xmit_discards", "port_rcv_errors", "port_xmit_wait"),
    ),
    "hw_counters": (
        *("sent_pkts", "rcvd_pkts", "send_err", "out_of_buffer", "np_cnp_sent", "rp_cnp_handled"),
        *("packet_seq_err", "out_of_sequence", "local_ack_timeout_err", "rnr_nak_retry_err"),
        *("tx_pkts", "rx_pkts", "rx_drops"),
    ),
}


@dataclass(frozen=True)
class Gid:
    """One entry of a port's GID table."""

    index: int
    value: ipaddress.IPv6Address
    kind: str
    interface: str


class Addressing(NamedTuple):
    """Where a queue pair sends from, and how it marks packets: `Addressing` in verbs/device.h."""

    device: str
    port: int
    gid_index: int
    sl: int
    traffic_class: int
    pkey_index: int


@dataclass(frozen=True)
class Port:
    """One port of an RDMA adapter, as sysfs shows it."""

    device: str
    number: int
    path: Path

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"

    @property
    def state(self) -> str:
        return read_attribute(self.path / "state").partition(": ")[2]

    @property
    def physical_state(self) -> str:
        return read_attribute(self.path / "phys_state").partition(": ")[2]

    @property
    def link_layer(self) -> str:
        """Return the link layer. The kernel leaves EFA's out, so that is known by its driver."""
        driver = (self.path.parent.parent / "device" / "driver").resolve().name
        return "EFA" if driver == "efa" else read_attribute(self.path / "link_layer")

    @property
    def is_infiniband(self) -> bool:
        return self.link_layer == "InfiniBand"

    @property
    def is_efa(self) -> bool:
        """Whether this is EFA, which has no reliable connections, rdma_cm or multicast."""
        return self.link_layer == "EFA"

    @property
    def is_roce(self) -> bool:
        return self.link_layer == "Ethernet"

    @property
    def fabric(self) -> str:
        return "RoCE" if self.is_roce else self.link_layer

    @property
    def usable(self) -> bool:
        return self.state == "ACTIVE" and self.link_layer in _LINK_LAYERS

    @property
    def rate_gbit(self) -> float:
        """The link's rate, or 0 if the port does not say."""
        found = re.match(r"\d+(\.\d+)?", read_attribute(self.path / "rate"))
        return float(found[0]) if found else 0.0

    @property
    def near_cores(self) -> set[int]:
        """This thread's cores on the adapter's NUMA node. There may be none."""
        return own_cores_among(read_attribute(self.path.parent.parent / "device" / "local_cpulist"))

    @property
    def lid(self) -> int:
        return int(read_attribute(self.path / "lid") or "0", 0)

    @cached_property
    def gids(self) -> list[Gid]:
        """The entries in use. In a container, those of other namespaces cannot be read."""
        found = []
        for index, text in _table(self.path / "gids"):
            if not text.endswith(_UNUSED_GID):
                kind = read_attribute(self.path / "gid_attrs" / "types" / str(index))
                interface = read_attribute(self.path / "gid_attrs" / "ndevs" / str(index))
                if kind or not self.is_roce:
                    found.append(Gid(index, ipaddress.IPv6Address(text), kind, interface))
        return found

    @property
    def hosts(self) -> list[str]:
        """The routable IP addresses among the GIDs. Only RoCE has any."""
        return [_host_of(gid) for gid in self.gids if self.is_roce and not gid.value.is_link_local]

    def is_among(self, names: nccl.NameList) -> bool:
        """Whether NCCL_IB_HCA admits it. NCCL reaches EFA through a plugin, which ignores that."""
        return self.is_efa or names.admits(self.device, self.number)

    def addressing(self, settings: NetworkSettings, gid: Gid) -> Addressing:
        marks = choose_mark("sl", settings), choose_mark("traffic_class", settings)
        return Addressing(
            self.device, self.number, gid.index, *marks, self.pkey_index(settings.pkey)
        )

    def choose_gid(self, wanted_index: int | None, host: str | None) -> Gid:
        """Return the GID to use.

        On RoCE: version 2, routable, IPv4, and best of all the address that the job uses.
        """
        gids, is_given = list(self.gids), wanted_index is not None
        if not is_given and self.is_roce:  # NCCL too ignores its variable elsewhere.
            wanted_index = nccl.read_number("gid_index")
        if wanted_index is not None:
            for gid in gids:
                if gid.index == wanted_index:
                    return gid
            choices = "; ".join(f"{gid.index} ({gid.kind} {gid.value})" for gid in gids)
            lack = f"{self} has no GID {wanted_index}"
            if is_given:
                raise InputError(f"{lack}. Its --gid-index can be: {choices}.")
            nccl.warn_of_ignored(f"{lack}, which NCCL_IB_GID_INDEX names.")
        if self.is_roce:
            gids = [gid for gid in gids if gid.kind == "RoCE v2" and not gid.value.is_link_local]
            gids.sort(key=lambda gid: (not gid.value.ipv4_mapped, _host_of(gid) != host))
        if not gids:
            raise ChannelError(
                f"{self} has no routable RoCE v2 GID. Give its network interface an IP address, "
                "or choose an entry with --gid-index."
            )
        return gids[0]

    def network(self, gid: Gid) -> str:
        """A name that is the same for ports on one subnet, on whatever machine."""
        if self.is_roce:
            return interfaces.subnet_of(_host_of(gid)) or _host_of(gid)
        prefix = gid.value.packed[:8].hex()
        return f"{self.link_layer} {prefix} {read_attribute(self.path / 'sm_lid')}"

    def pkey_index(self, pkey: int | None) -> int:
        """Return the place of this partition's key, or of any partition's.

        Two limited members cannot talk to each other, so a full membership comes first.
        """
        table = [(index, int(text, 0)) for index, text in _table(self.path / "pkeys")]
        table = [(index, value) for index, value in table if value & _PARTITION]
        for index, value in sorted(table, key=lambda entry: not entry[1] & _FULL_MEMBER):
            if pkey is None or _same_partition(value, pkey):
                return index
        if pkey is None:
            return 0
        choices = ", ".join(f"{value:#06x}" for _, value in table)
        raise InputError(f"{self} is not in partition {pkey:#06x}. Its --pkey can be: {choices}.")

    def ipv4_address(self, gid: Gid, pkey: int | None) -> str | None:
        """The address from which rdma_cm can join a group: the GID's, or an IPoIB interface's."""
        if not self.is_infiniband:
            names = [] if gid.value.ipv4_mapped else [gid.interface]
        else:
            names = [path.name for path in self._ipoib_interfaces(pkey)]
        found = [each for name in names for each in interfaces.addresses_of(name, socket.AF_INET)]
        return next(iter(found), _host_of(gid) if gid.value.ipv4_mapped else None)

    def _ipoib_interfaces(self, pkey: int | None) -> list[Path]:
        # An IPoIB hardware address ends with its port's GUID, as the port's first GID does.
        guid = self.gids[0].value.packed[8:].hex(":")
        found = [
            p for p in sorted(SYSFS.glob("net/*")) if read_attribute(p / "address").endswith(guid)
        ]
        if pkey is None:
            return found
        return [
            p for p in found if _same_partition(int(read_attribute(p / "pkey") or "0", 0), pkey)
        ]

    def counters(self) -> dict[str, int]:
        found = {}
        for folder, names in _COUNTERS.items():
            for name in names:
                if (text := read_attribute(self.path / folder / name)).isdecimal():
                    words = name.endswith("_data")  # These count four bytes at a time.
                    found[name.replace("_data", "_bytes")] = int(text) * (4 if words else 1)
        return found


def all_ports() -> list[Port]:
    """Return this machine's RDMA ports, whatever their state."""
    paths = SYSFS.glob("infiniband/*/ports/*")
    ports = [Port(path.parent.parent.name, int(path.name), path) for path in paths]
    return sorted(ports, key=lambda port: (port.device, port.number))


def choose_ports(settings: NetworkSettings, host: str | None) -> list[Port]:
    """The ports that the user named, or else all active ones that NCCL_IB_HCA admits, best first.

    The fabric whose ports together are the fastest comes first, and within it the fastest port.
    The others stay in the list, as only a trial shows which ports lead to other machines.
    """
    ports = all_ports()
    listing = ", ".join(f"{port} ({port.link_layer}, {port.state})" for port in ports)
    if not ports:
        raise ChannelError(
            "This machine has no RDMA device in /sys/class/infiniband. Load the adapter's "
            "driver, or use --transport udp."
        )
    if settings.adapter:
        return [_named_port(name.strip(), ports, listing) for name in settings.adapter.split(",")]
    usable = [port for port in ports if port.usable]
    if not usable:
        raise ChannelError(
            f"No RDMA port is active: {listing}. Check the cable and, on InfiniBand, that a "
            "subnet manager runs; or use --transport udp."
        )
    if names := nccl.read_names("adapter"):
        usable = [port for port in usable if port.is_among(names)]
        if not usable:
            raise ChannelError(
                f"{names} leaves none of the active RDMA ports: {listing}. Correct it, or name "
                "the ports with --adapter."
            )
    return _best_first(usable, host)


def choose_mark(option: Literal["sl", "traffic_class"], settings: NetworkSettings) -> int:
    """Return the option's value, or else that of NCCL's variable for it, or else 0."""
    given: int | None = getattr(settings, option)
    return (nccl.read_number(option) or 0) if given is None else given


def fastest_ports(ports: Sequence[Port]) -> list[Port]:
    """Of ports that come best first, those on the first one's fabric and as fast as it."""
    return [
        port
        for port in ports
        if port.link_layer == ports[0].link_layer and port.rate_gbit >= ports[0].rate_gbit
    ]


def _best_first(ports: Sequence[Port], host: str | None) -> list[Port]:
    addressed = [port for port in ports if port.hosts or not port.is_roce]
    total_gbit: dict[str, float] = defaultdict(float)
    for port in addressed:
        total_gbit[port.link_layer] += port.rate_gbit

    def drawbacks(port: Port) -> tuple[float, ...]:
        fabric = -total_gbit[port.link_layer], _LINK_LAYERS.index(port.link_layer)
        return port not in addressed, *fabric, -port.rate_gbit, host not in port.hosts

    return sorted(ports, key=drawbacks)


def _named_port(name: str, ports: list[Port], listing: str) -> Port:
    matching = [port for port in ports if name in (port.device, str(port))]
    if not matching:
        raise InputError(f"There is no RDMA adapter {name!r}. This machine has: {listing}.")
    for port in matching:
        if port.usable:
            return port
    raise ChannelError(f"The RDMA adapter {name} has no active port. This machine has: {listing}.")


def _same_partition(pkey: int, other: int) -> bool:
    return pkey & _PARTITION == other & _PARTITION


def _host_of(gid: Gid) -> str:
    return str(gid.value.ipv4_mapped or gid.value)


def _table(folder: Path) -> list[tuple[int, str]]:
    """It may have a thousand entries, so this makes no Path for each."""
    entries = ((index, read_attribute(f"{folder}/{index}")) for index in _numbers_in(folder))
    return [entry for entry in entries if entry[1]]


def _numbers_in(folder: Path) -> list[int]:
    with suppress(OSError):
        return sorted(int(entry.name) for entry in os.scandir(folder) if entry.name.isdecimal())
    return []


def read_attribute(path: Path | str) -> str:
    """Return the text of a sysfs file, or "" if it is missing or cannot be read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError:
        return ""
