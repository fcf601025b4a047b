"""UDP and IP multicast, for machines with no RDMA."""

import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from ibsync import forks
from ibsync.channels import interfaces
from ibsync.channels.channel import ipv4_group
from ibsync.engine import _native
from ibsync.errors import ChannelError

_SOCKET_BUFFER_BYTES = 4 << 20
_SO_SNDBUFFORCE, _SO_RCVBUFFORCE = 32, 33  # Linux's; they pass the system's limit, if allowed.
_MAX_MTU = 9000  # Loopback's is larger, but batches of datagrams gain as much.
_USUAL_MTU = 1500
_IP_MULTICAST_ALL, _IPV6_MULTICAST_ALL = 49, 29
_IP_MTU_DISCOVER, _IPV6_MTU_DISCOVER, _PMTUDISC_PROBE = 10, 23, 3

# Those of common clouds, tunnels and links.
USUAL_MTUS = (8500, 4200, 2044, 1500, 1492, 1460, 1450, 1420, 1400, 1380, 1340, 1280, 1000, 576)
RANKS_PORT = b"0"  # The address of a channel that has the number of its rank's TCP port.


class UdpChannel:
    """An `OpenChannel` on UDP sockets."""

    def __init__(
        self, host: str, port: int, *, only_host: bool, route_known: bool, ranks_port: int = 0
    ) -> None:
        """`host` is this rank's address, and `port` the job's, which multicast uses.

        It listens on `ranks_port` if that is free, and with `only_host` on no other address.
        Without `route_known`, the job has no second rank yet, and one may come by any interface.
        """
        self._family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._interface = interfaces.interface_with(host) if route_known else None
        self._host, self._port = host, port
        self._group = ""
        self.near_cores: set[int] = set()
        self._mcast: socket.socket | None = None
        self._ucast = self._open_socket()
        self.address = self._bind(host if only_host else "", ranks_port)
        self.header_bytes = 48 if self._family == socket.AF_INET6 else 28

        mtu = min(interfaces.mtu_of(self._interface), _MAX_MTU) if self._interface else _USUAL_MTU
        self.name = self._interface or "udp"
        self.datagram_bytes = mtu - self.header_bytes
        self.description = f"UDP on {self._interface or 'every interface'}, MTU {mtu}"
        # The kernel charges a datagram the power of two that holds it, and its bookkeeping.
        charge_bytes = (1 << (mtu + 400).bit_length()) + 512
        buffer_bytes = self._ucast.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        self.receive_capacity = buffer_bytes // charge_bytes

    def _bind(self, host: str, ranks_port: int) -> bytes:
        """Return the channel's address."""
        if ranks_port:
            # Multicast sockets have the same port, and keep their datagrams to themselves.
            self._ucast.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                self._ucast.setsockopt(*self._option(_IP_MULTICAST_ALL, _IPV6_MULTICAST_ALL), 0)
                self._ucast.bind((host, ranks_port))
                return RANKS_PORT
            except OSError:
                self._ucast.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        self._ucast.bind((host, 0))
        return str(self._ucast.getsockname()[1]).encode()

    def _option(self, of_ipv4: int, of_ipv6: int) -> tuple[int, int]:
        is_ipv4 = self._family == socket.AF_INET
        return (socket.IPPROTO_IP, of_ipv4) if is_ipv4 else (socket.IPPROTO_IPV6, of_ipv6)

    @contextmanager
    def unfragmented(self) -> Iterator[None]:
        """Meanwhile, a datagram that is too large for its path is lost, whatever ICMP has said."""
        option = self._option(_IP_MTU_DISCOVER, _IPV6_MTU_DISCOVER)
        before = self._ucast.getsockopt(*option)
        self._ucast.setsockopt(*option, _PMTUDISC_PROBE)
        try:
            yield
        finally:
            self._ucast.setsockopt(*option, before)

    def _open_socket(self) -> socket.socket:
        opened = forks.Socket(self._family, socket.SOCK_DGRAM)
        for plain, forced in (
            (socket.SO_RCVBUF, _SO_RCVBUFFORCE),
            (socket.SO_SNDBUF, _SO_SNDBUFFORCE),
        ):
            opened.setsockopt(socket.SOL_SOCKET, plain, _SOCKET_BUFFER_BYTES)
            with suppress(OSError):
                opened.setsockopt(socket.SOL_SOCKET, forced, _SOCKET_BUFFER_BYTES)
        return opened

    def join(self, group: int) -> None:
        if self._interface is None:
            raise ChannelError("it is not known which interface leads to the other ranks")
        index = socket.if_nametoindex(self._interface)
        mcast = self._open_socket()
        try:
            mcast.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # For ranks on one machine.
            # Naming the interface keeps multicast on the link that the job uses; the default
            # hop limit of 1 keeps it off any other.
            if self._family == socket.AF_INET:
                address = ipv4_group(group)
                request = socket.inet_aton(address) + bytes(4) + struct.pack("i", index)
                mcast.bind((address, self._port))
                mcast.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
                self._ucast.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, request)
            else:
                address = f"ff15::1b5:{(group >> 16) % 0x10000:x}:{group % 0x10000:x}"
                request = socket.inet_pton(socket.AF_INET6, address) + struct.pack("i", index)
                mcast.bind((address, self._port))
                mcast.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)
                self._ucast.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_IF, index)
        except OSError as error:
            mcast.close()
            raise ChannelError(
                f"joining a group on {self._interface}, UDP port {self._port}, failed "
                f"({error.strerror})"
            ) from None
        self._mcast, self._group = mcast, f"{address} {self._port}"
        self._loop_multicast_back(self._interface == "lo")

    def _loop_multicast_back(self, wanted: bool) -> None:
        """It costs the kernel a copy of each, and only ranks on this machine need it."""
        if self._family == socket.AF_INET:
            self._ucast.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_LOOP, wanted)
        else:
            self._ucast.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_LOOP, wanted)

    def route(self, host: str, address: bytes) -> bytes:
        if host == self._host:
            self._loop_multicast_back(True)
        if host.startswith("fe80:") and self._interface:
            host = f"{host}%{self._interface}"
        return f"{host} ".encode() + address

    def native(self, slot: int) -> _native.Channel:
        mcast_fd = self._mcast.fileno() if self._mcast else -1
        return _native.UdpChannel(self._ucast.fileno(), mcast_fd, self._group, slot)

    def counters(self) -> dict[str, int]:
        found = psutil.net_io_counters(pernic=True).get(self.name)
        if found is None:
            return {}
        return {
            "tx_packets": found.packets_sent,
            "rx_packets": found.packets_recv,
            "tx_dropped": found.dropout,
            "rx_dropped": found.dropin,
            "rx_errors": found.errin,
        }

    def close(self) -> None:
        self._ucast.close()
        if self._mcast:
            self._mcast.close()


class UdpOrTcpChannel(UdpChannel):
    """A UDP channel whose latest native end, `fallback`, can be given TCP streams."""

    fallback: _native.TcpFallback | None = None

    def native(self, slot: int) -> _native.Channel:
        self.fallback = _native.TcpFallback(super().native(slot))
        return self.fallback

    def close(self) -> None:
        self.fallback = None
        super().close()
