"""`IBChannel` again in pure pyverbs, for installs that were built without the verbs headers.

It only moves datagrams, for the same native protocol core. Every call holds the GIL, so it is
slow, and it polls: pyverbs can wait for a completion only by blocking the whole interpreter.
"""

import errno
import ipaddress
import select
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pyverbs.addr import AH, GID, AHAttr, GlobalRoute
from pyverbs.cmid import CMID, AddrInfo, CMEvent, CMEventChannel, UDParam
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.pyverbs_error import PyverbsError
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

from ibsync.channels.channel import RDMA_ROUTE
from ibsync.engine._native import EVERYONE

# The kernel's numbers. pyverbs has moved its names for them between versions.
_QPT_UD, _ACCESS_LOCAL_WRITE, _GRH_REQUIRED = 4, 1, 1
_LINK_INFINIBAND, _WC_FLUSH_ERROR = 1, 5
_PS_UDP, _RAI_PASSIVE, _EVENT_MULTICAST_JOIN = 0x111, 1, 12
_QKEY = 0x01234567
_GRH_BYTES = 40

_BATCH = 64
_SEND_TIMEOUT_S = 0.1
_ROUTE_PAUSE_S = 3.0  # Between the tries for a route. Each may take a second.
_SHORTEST_SLEEP_S, _LONGEST_SLEEP_S = 0.0002, 0.01


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except PyverbsError as error:
        raise OSError(getattr(error, "error_code", None) or errno.EIO, str(error)) from None


class PyverbsChannel:
    """An unreliable-datagram queue pair and its multicast group, driven from Python."""

    def __init__(
        self,
        device: str,
        port: int,
        gid_index: int,
        sl: int,
        traffic_class: int,
        pkey_index: int,
        receive_depth: int,
        send_depth: int,
        signals_all: bool,
    ) -> None:
        """It signals every send, whatever `signals_all` says."""
        self._port, self._gid_index, self._sl, self._depth = port, gid_index, sl, receive_depth
        self._traffic_class = traffic_class
        self._destinations: dict[int, tuple[Any, int, int]] = {}
        self._handles: dict[tuple[bytes, int], Any] = {}
        self._unrouted: dict[int, tuple[bytes, float]] = {}  # The address, and when to try again.
        self._incidents = Counter[str]()
        self._log_lines: deque[str] = deque(maxlen=16)
        self._group: Any = None
        self._active_at = 0.0
        with _as_os_error():
            self._context = Context(name=device)
            attributes = self._context.query_port(port)
            self.mtu_bytes: int = 128 << attributes.active_mtu
            self._grh_required = bool(attributes.flags & _GRH_REQUIRED)
            self._is_infiniband = attributes.link_layer == _LINK_INFINIBAND
            self._slot_bytes = _GRH_BYTES + self.mtu_bytes
            self._domain = PD(self._context)
            ring_bytes = (receive_depth + send_depth) * self._slot_bytes
            self._ring = MR(self._domain, ring_bytes, _ACCESS_LOCAL_WRITE)
            self._receives = CQ(self._context, receive_depth)
            self._sends = CQ(self._context, send_depth)
            shape = QPCap(max_send_wr=send_depth, max_recv_wr=receive_depth)
            wanted = QPInitAttr(qp_type=_QPT_UD, scq=self._sends, rcq=self._receives, cap=shape)
            state = QPAttr(port_num=port)
            state.qkey, state.pkey_index = _QKEY, pkey_index
            self._queue_pair = QP(self._domain, wanted, state)
            self.qp_number: int = self._queue_pair.qp_num
            # Requests leak in pyverbs, so each slot has one that is used again and again.
            self._receive_requests = [
                RecvWR(slot, 1, [self._part(slot)]) for slot in range(receive_depth)
            ]
            self._send_requests: dict[tuple[int, int], Any] = {}
            self._free_slots = list(range(receive_depth, receive_depth + send_depth))
            for request in self._receive_requests:
                self._queue_pair.post_recv(request)

    def _part(self, slot: int, size: int | None = None) -> Any:
        start = self._ring.buf + slot * self._slot_bytes
        return SGE(start, size or self._slot_bytes, self._ring.lkey)

    def join(self, local_ip: str, group_ip: str, timeout_ns: int) -> None:
        """Join a multicast group, on rdma_cm's own queue pair, as ours cannot be attached.

        pyverbs cannot put a deadline on the join; the kernel has one.
        """
        with _as_os_error():
            self._group_events = CMEventChannel()
            group = CMID(creator=self._group_events, port_space=_PS_UDP)
            group.bind_addr(AddrInfo(src=local_ip, port_space=_PS_UDP, flags=_RAI_PASSIVE))
            self._group_receives = queue = CQ(group.context, self._depth + 1)
            shape = QPCap(max_send_wr=1, max_recv_wr=self._depth)
            group.create_qp(QPInitAttr(qp_type=_QPT_UD, scq=queue, rcq=queue, cap=shape))
            # It takes no offset and no id, so each slot is a region, and they complete in order.
            self._group_slots = [group.reg_msgs(self._slot_bytes) for _ in range(self._depth)]
            self._next_group_slot = 0
            for region in self._group_slots:
                group.post_recv(region)
            self._group_address = AddrInfo(src=group_ip, port_space=_PS_UDP, flags=_RAI_PASSIVE)
            group.join_multicast(self._group_address)
            event = CMEvent(self._group_events)
            if event.event_type != _EVENT_MULTICAST_JOIN:
                event.ack_cm_event()
                raise OSError(errno.ECONNRESET, "the group was refused")
            joined = UDParam(event)
            handle = AH(self._domain, attr=self._mark_group_route(joined.ah_attr))
            self._destinations[EVERYONE] = handle, joined.qp_num, joined.qkey
            event.ack_cm_event()
            self._group = group

    def _mark_group_route(self, route: Any) -> Any:
        """As `IBChannel::mark_group_route` does."""
        if not self._is_infiniband:
            route.static_rate = 0
        if not self._is_infiniband or self._sl:
            route.sl = self._sl
        if not self._is_infiniband or self._traffic_class:
            route.traffic_class = self._traffic_class
        return route

    def count_incidents(self) -> dict[str, int]:
        return dict(self._incidents)

    def take_log_lines(self) -> list[str]:
        return [self._log_lines.popleft() for _ in range(len(self._log_lines))]

    def set_peer(self, slot: int, address: bytes) -> None:
        is_retry = self._unrouted.pop(slot, None)
        gid, qp_number, lid, routed = RDMA_ROUTE.unpack(address)
        self._destinations.pop(slot, None)
        if (gid, lid) not in self._handles:
            destination = GID(ipaddress.IPv6Address(gid).exploded)
            route = GlobalRoute(dgid=destination, sgid_index=self._gid_index, hop_limit=255)
            route.traffic_class = self._traffic_class
            is_global = int(routed or self._grh_required)
            where = AHAttr(
                dlid=lid, sl=self._sl, is_global=is_global, port_num=self._port, gr=route
            )
            try:
                self._handles[gid, lid] = AH(self._domain, attr=where)
            except PyverbsError as error:  # As when the peer does not answer ARP.
                self._incidents["route_failures"] += 1
                self._unrouted[slot] = address, time.monotonic() + _ROUTE_PAUSE_S
                if not is_retry:
                    self._log_lines.append(f"has no route to {ipaddress.ip_address(gid)} ({error})")
                return
        self._destinations[slot] = self._handles[gid, lid], qp_number, _QKEY

    def send(self, datagrams: list[tuple[int, bytes]]) -> None:
        self._active_at = time.monotonic()
        for to, datagram in datagrams:
            if to in self._unrouted and self._unrouted[to][1] < time.monotonic():
                self.set_peer(to, self._unrouted[to][0])
            give_up_at = time.monotonic() + _SEND_TIMEOUT_S
            while not self._free_slots:
                self._free_slots += [each.wr_id for each in self._sends.poll(_BATCH)[1]]
                if not self._free_slots and time.monotonic() > give_up_at:
                    return
            if to in self._destinations:
                slot, size = self._free_slots.pop(), len(datagram)
                self._ring.write(datagram, size, slot * self._slot_bytes)
                if (slot, size) not in self._send_requests:  # There are only a few sizes.
                    parts = [self._part(slot, size)]
                    self._send_requests[slot, size] = SendWR(slot, num_sge=1, sg=parts)
                request = self._send_requests[slot, size]
                request.set_wr_ud(*self._destinations[to])
                self._queue_pair.post_send(request)

    def receive(self) -> list[bytes]:
        datagrams = []
        for completion in self._receives.poll(_BATCH)[1]:
            datagrams += self._read(completion, self._ring, completion.wr_id * self._slot_bytes)
            self._queue_pair.post_recv(self._receive_requests[completion.wr_id])
        for completion in self._group_receives.poll(_BATCH)[1] if self._group else []:
            region = self._group_slots[self._next_group_slot]
            self._next_group_slot = (self._next_group_slot + 1) % len(self._group_slots)
            datagrams += self._read(completion, region, 0)
            self._group.post_recv(region)
        if datagrams:
            self._active_at = time.monotonic()
        return datagrams

    def _read(self, completion: Any, region: Any, offset: int) -> list[bytes]:
        if completion.status == _WC_FLUSH_ERROR:
            raise OSError("its queue pair has stopped, which only --transport verbs can repair")
        if completion.status:
            self._incidents["receive_errors"] += 1
            return []
        size = completion.byte_len - _GRH_BYTES
        return [bytes(region.read(size, offset + _GRH_BYTES))] if size > 0 else []

    def wait(self, doorbell_fd: int, timeout_s: float) -> None:
        sleep_s = min(
            max((time.monotonic() - self._active_at) / 4, _SHORTEST_SLEEP_S), _LONGEST_SLEEP_S
        )
        select.select([doorbell_fd], [], [], min(timeout_s, sleep_s))

    def close(self) -> None:
        if self._group:
            with suppress(PyverbsError):  # An attached queue pair cannot be destroyed.
                self._group.leave_multicast(self._group_address)
            self._group.close()  # Before its completion queue.
            self._group = None
        self._context.close()
