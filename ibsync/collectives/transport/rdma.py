"""A rank's RDMA ports, and reliable connections on those that have them."""

import errno
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ibsync import forks
from ibsync.channels import adapters, memlock, nearest
from ibsync.channels.channel import OpenChannel
from ibsync.channels.rdma import RdmaChannel, choose_library
from ibsync.channels.sealed import SealedChannel
from ibsync.collectives.transport.lanes import PortOffer
from ibsync.collectives.transport.peer_table import PeerTable
from ibsync.config.settings import NetworkSettings
from ibsync.engine import _collective
from ibsync.errors import ChannelError, IBSyncError
from ibsync.machine import running_on

if TYPE_CHECKING:
    from ibsync.engine._collective_verbs import RcLink, Writer


def open_ports(settings: NetworkSettings, host: str) -> list["RdmaPort"]:
    """Open the ports that the user named, or else all that can be opened, best first."""
    opened, errors = [], []
    for port in adapters.choose_ports(settings, host):
        try:
            opened.append(RdmaPort(port, settings, host))
        except IBSyncError as error:  # As in a container that was given only some of the devices.
            errors.append(error)
    if errors and (settings.adapter or not opened):
        raise errors[0]
    return opened


def _find_gpu_address() -> str | None:
    """Return the PCI address of torch's current GPU, if this process has begun to use one."""
    cuda = sys.modules.get("torch.cuda")
    if not (cuda and cuda.is_initialized()):
        return None
    return nearest.pci_address(cuda.get_device_properties(cuda.current_device()))


class RdmaPort:
    """An open RDMA port. Without `has_rc`, as on EFA or through pyverbs, it has only datagrams."""

    def __init__(self, port: adapters.Port, settings: NetworkSettings, host: str) -> None:
        self._port, self._settings, self._host = port, settings, host
        gid = port.choose_gid(settings.gid_index, host)
        distance = nearest.distance_to(port, _find_gpu_address())
        self.offer = PortOffer(port.network(gid), port.rate_gbit, distance)
        self.has_rc = False
        if choose_library(settings.transport) == "verbs" and not port.is_efa:
            from ibsync.engine._collective_verbs import Port

            with self._as_channel_error(4096):
                self._device = Port(*port.addressing(settings, gid))
                self.has_rc = self._device.has_reliable_connections()

    def __str__(self) -> str:
        return str(self._port)

    def open_link(self, slot_bytes: int) -> "RcLink":
        from ibsync.engine._collective_verbs import RcLink

        with self._as_channel_error(RcLink.memory_bytes(slot_bytes)):
            return RcLink(self._device, slot_bytes)

    def open_writer(self, largest_bytes: int, depth: int) -> "Writer":
        from ibsync.engine._collective_verbs import Writer

        with self._as_channel_error(largest_bytes):
            return Writer(self._device, largest_bytes, depth)

    def open_channel(self, shallow: bool = False, among: int = 1) -> OpenChannel:
        return RdmaChannel(self._port, self._settings, self._host, shallow=shallow, among=among)

    @contextmanager
    def _as_channel_error(self, needed_bytes: int) -> Iterator[None]:
        try:
            with forks.marking_verbs():
                yield
        except OSError as error:
            limit_bytes = memlock.limit_bytes()
            if error.errno in (errno.ENOMEM, errno.EPERM) and limit_bytes is not None:
                raise ChannelError(
                    f"Each connection on {self} needs {needed_bytes} bytes of locked memory, and "
                    f"the limit for all of them is {limit_bytes}. {memlock.HOW_TO_RAISE}"
                ) from None
            raise ChannelError(
                f"Cannot make connections on {self}: {error.strerror}. Check that its provider is "
                "installed (ibverbs-providers) and that /dev/infiniband can be used."
            ) from None


class DatagramLinks:
    """Reliable links over one datagram channel, which it owns.

    Two ranks link by each giving the other's `endpoint` to `open_link`.
    """

    def __init__(self, bare: OpenChannel, peer_table: PeerTable, rank: int) -> None:
        self._channel = channel = SealedChannel(bare, peer_table.job, 0, peer_table.encrypt)
        self._peer_table, timeout_ns = peer_table, round(peer_table.peer_timeout * 1e9)
        with running_on(channel.near_cores):
            self._mux = _collective.DatagramMux(
                channel.native(rank), peer_table.job, rank, timeout_ns
            )
        self.endpoint = json.dumps(
            [channel.address.hex(), channel.datagram_bytes, channel.receive_capacity]
        )

    def open_link(self, peer: int, endpoint: str) -> _collective.Link:
        address, datagram_bytes, capacity = json.loads(endpoint)
        route = self._channel.route(self._peer_table.addresses[peer].host, bytes.fromhex(address))
        datagram_bytes = min(datagram_bytes, self._channel.datagram_bytes)
        return self._mux.open_link(peer, route, datagram_bytes, capacity)

    def close(self) -> None:
        self._mux.stop()
        del self._mux
        self._channel.close()
