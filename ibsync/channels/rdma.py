"""An RDMA port as a channel, through the native `IBChannel` or through pyverbs."""

import errno
import importlib
import logging
from typing import Protocol

from ibsync import forks
from ibsync.channels import memlock
from ibsync.channels.adapters import Port, choose_ports
from ibsync.channels.channel import RDMA_ROUTE, ipv4_group
from ibsync.config.settings import NetworkSettings, Transport
from ibsync.engine import _native
from ibsync.errors import ChannelError, IBSyncError
from ibsync.machine import running_on

log = logging.getLogger("ibsync")

_RECEIVE_DEPTHS = (2048, 1024, 512, 256, 128, 64)  # Tried in turn, as locked memory allows.
_PYVERBS_DEPTH = 256  # Each of its multicast slots is a registration, and it is too slow for more.
_LARGEST_SLOT_BYTES = 4096 + 64
_JOIN_TIMEOUT_NS = 10 * 10**9


def ring_bytes(depth: int = _RECEIVE_DEPTHS[0]) -> int:
    """Return the memory that a channel locks for its two queues, by default at their full depth."""
    return 2 * (depth + _send_depth(depth)) * _LARGEST_SLOT_BYTES


def _send_depth(receive_depth: int) -> int:
    return max(receive_depth // 8, 16)


class _Queues(Protocol):
    """What `IBChannel` and `PyverbsChannel` have in common."""

    @property
    def qp_number(self) -> int: ...
    @property
    def mtu_bytes(self) -> int: ...
    def join(self, local_ip: str, group_ip: str, timeout_ns: int) -> None: ...
    def count_incidents(self) -> dict[str, int]: ...
    def take_log_lines(self) -> list[str]: ...


def choose_library(transport: Transport) -> Transport:
    """Return "verbs" or "pyverbs", or raise with what is missing."""
    problems = []
    if transport != "pyverbs":
        try:
            importlib.import_module("ibsync.engine._verbs")
            return "verbs"
        except ModuleNotFoundError:
            problems.append(
                "ibsync was built without the verbs headers. Install libibverbs-dev and "
                "librdmacm-dev (rdma-core 35 or later), then install ibsync again."
            )
        except ImportError as error:
            problems.append(
                f"Verbs cannot be loaded ({error}). Install libibverbs1 and librdmacm1."
            )
    if transport != "verbs":
        try:
            importlib.import_module("ibsync.channels.pyverbs")
            return "pyverbs"
        except ImportError as error:
            problems.append(
                f"pyverbs cannot be imported ({error}). Install your distribution's "
                "python3-pyverbs, and run ibsync with the Python that it is for."
            )
    raise ChannelError(" Also, ".join(problems))


def working_ports(settings: NetworkSettings, host: str | None) -> dict[Port, str]:
    """Return the ports that can be opened, best first, each with its network."""
    found, errors = {}, []
    for port in choose_ports(settings, host):
        try:
            channel = RdmaChannel(port, settings, host, shallow=True)
        except IBSyncError as error:  # As in a container that was given only some of the devices.
            errors.append(error)
        else:
            found[port] = channel.network
            channel.close()
    if errors and (settings.adapter or not found):
        raise errors[0]
    return found


class RdmaChannel:
    """An `OpenChannel` on an RDMA port."""

    def __init__(
        self,
        port: Port,
        settings: NetworkSettings,
        host: str | None,
        *,
        shallow: bool = False,
        among: int = 1,
    ) -> None:
        """A `shallow` one has the shortest queues, and is quick to open.

        It is one `among` so many that share this process's locked memory.
        """
        library = choose_library(settings.transport)
        self._port = port
        self._settings = settings
        self._gid = port.choose_gid(settings.gid_index, host)
        self._addressing = port.addressing(settings, self._gid)
        self.near_cores = port.near_cores
        with running_on(self.near_cores):
            self._queues, self.receive_capacity = self._open(library, shallow, among)
        forks.disown_in_child(self)
        self.name = port.device if port.number == 1 else str(port)
        self.datagram_bytes = self._queues.mtu_bytes
        self.address = RDMA_ROUTE.pack(
            self._gid.value.packed, self._queues.qp_number, port.lid, False
        )
        self.fabric = port.fabric
        self.network = port.network(self._gid)
        where = self._gid.kind if port.is_roce else port.link_layer
        where += f", LID {port.lid}" if port.is_infiniband else ""
        where += f", GID {self._gid.index}"
        if traffic_class := self._addressing.traffic_class:
            where += f", traffic class {traffic_class}"
        self.description = f"{library} on {port} ({where}), MTU {self.datagram_bytes}"

    def _open(self, library: Transport, shallow: bool, among: int) -> tuple[_Queues, int]:
        if library == "verbs":
            from ibsync.engine._verbs import IBChannel as Queues
        else:
            from ibsync.channels.pyverbs import PyverbsChannel as Queues  # type: ignore[assignment]
        port, where = self._port, self._addressing
        limit_bytes = memlock.limit_bytes()
        depths = _RECEIVE_DEPTHS[-1:] if shallow else _RECEIVE_DEPTHS
        for depth in (d for d in depths if library == "verbs" or d <= _PYVERBS_DEPTH):
            needed_bytes = among * ring_bytes(depth)
            if not memlock.fits(needed_bytes) and depth > _RECEIVE_DEPTHS[-1]:
                continue
            try:
                with forks.marking_verbs():
                    return Queues(*where, depth, _send_depth(depth), port.is_efa), depth
            except OSError as error:
                if error.errno not in (errno.ENOMEM, errno.EPERM) or limit_bytes is None:
                    raise ChannelError(
                        f"Cannot open {port}: {error.strerror}. Check that its provider is "
                        "installed (ibverbs-providers) and that /dev/infiniband can be used."
                    ) from None
        raise ChannelError(
            f"{port} needs at least {needed_bytes} bytes of locked memory, and the limit is "
            f"{limit_bytes}. {memlock.HOW_TO_RAISE}"
        )

    def join(self, group: int) -> None:
        if self._port.is_efa:
            raise ChannelError("EFA has no multicast")
        local_ip = self._port.ipv4_address(self._gid, self._settings.pkey)
        if local_ip is None:
            kind = "IPoIB interface" if self._port.is_infiniband else "interface"
            raise ChannelError(f"{self._port} has no {kind} with an IPv4 address to join from")
        try:
            with forks.marking_verbs(), running_on(self.near_cores):
                self._queues.join(local_ip, ipv4_group(group), _JOIN_TIMEOUT_NS)
        except OSError as error:
            raise ChannelError(
                f"joining a group on {self._port} failed ({error.strerror})"
            ) from None

    def route(self, host: str, address: bytes) -> bytes:
        gid, qp_number, lid, _ = RDMA_ROUTE.unpack(address)
        # InfiniBand goes by LID within a subnet. RoCE and EFA always need the routing header.
        routed = not self._port.is_infiniband or gid[:8] != self._gid.value.packed[:8]
        return RDMA_ROUTE.pack(gid, qp_number, lid, routed)

    def native(self, slot: int) -> _native.Channel:
        if isinstance(self._queues, _native.Channel):
            return self._queues
        return _native.PythonChannel(self._queues)  # type: ignore[arg-type]

    def counters(self) -> dict[str, int]:
        self._log_incidents()
        return self._port.counters() | self._queues.count_incidents()

    def _log_incidents(self) -> None:
        for line in self._queues.take_log_lines():
            log.warning("The RDMA port %s %s", self._port, line)

    def close(self) -> None:
        self._log_incidents()
        if close := getattr(self._queues, "close", None):
            close()
        del self._queues
