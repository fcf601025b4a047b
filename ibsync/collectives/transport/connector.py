"""Listens on a rank's port, and makes the links to the peers that it needs.

Links are made on first use, so a rank of a large group has only a few. The higher rank of a pair
dials the lower, and each connection's key exchange gives its link the keys to seal with.
"""

import asyncio
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Any, NamedTuple, TypeVar

from ibsync import forks
from ibsync.channels import adapters, memlock
from ibsync.cluster.control_pb2 import Envelope
from ibsync.cluster.event_loop import BackgroundLoop
from ibsync.cluster.tcp.connection import (
    Connection,
    ConnectionLostError,
    StrangerError,
    describe_os_error,
    dial,
    is_loopback,
)
from ibsync.cluster.tcp.inner import Gateway, InnerDialer, InnerListener
from ibsync.cluster.tcp.key import load_key
from ibsync.cluster.tcp.listener import Listener
from ibsync.cluster.tcp.session import KeyedSocket
from ibsync.collectives.transport import shm
from ibsync.collectives.transport.peer_table import Address, PeerTable, this_machine
from ibsync.collectives.transport.rdma import RdmaPort, open_ports
from ibsync.collectives.transport.rdma_links import RdmaLinks, native_records
from ibsync.config.settings import GroupSettings
from ibsync.engine import _collective
from ibsync.errors import ChannelError, ClusterError, InputError

log = logging.getLogger("ibsync")

_CHECK_INTERVAL_S = 0.1
_PROBE_INTERVAL_S = 1.0
_DIRECT_TIMEOUT_S = 0.5  # To connect to a peer's own port, if there is another way to it.
_GO = b"!"
_STREAM = "messages"  # The purpose of a connection that one rank makes by itself.

_T = TypeVar("_T")
_Incoming = tuple[Connection, str]  # An authenticated connection, and its endpoint.


class Place(NamedTuple):
    """Where a solver's connectors listen."""

    host: str
    gateway: Gateway | None = None


class Connector:
    """Makes one rank's links. Gather all ranks' `address`, and give them to `connect_group`.

    `host` is an address of this machine that the others can reach. Errors call the process
    `label`, or else "rank N on HOST". With a `gateway`, peers that cannot reach its port call it
    through that of its rank.
    """

    def __init__(
        self, host: str, settings: GroupSettings, label: str = "", gateway: Gateway | None = None
    ) -> None:
        self.settings = settings
        self._ports: list[RdmaPort] = []
        self._rdma: RdmaLinks | None = None
        self._key = load_key()
        forks.disown_in_child(self)
        no_verbs = self._open_rdma(host)
        only_host = is_loopback(host) or settings.network.interface
        self._listener = Listener.on_port(0, host if only_host else None, self._key)
        self._loop = BackgroundLoop()
        self._inner = InnerListener(self._key) if gateway else None
        self._dialer = InnerDialer(gateway, self._key, settings.peer_timeout) if gateway else None
        self._indirect: set[int] = set()  # The peers whose own ports are out of reach.
        self._loop.run(self._open())
        self._incoming: defaultdict[tuple[int, str], asyncio.Future[_Incoming]] = defaultdict(
            asyncio.Future
        )
        self._streams: asyncio.Queue[int] = asyncio.Queue()
        self._linked: set[int] = set()
        self._closed = False
        self.address = Address(
            host=host,
            port=self._listener.port,
            label=label,
            machine=this_machine(),
            shm=settings.shm == "on",
            encrypt=settings.network.encrypt,
            peer_timeout=settings.peer_timeout,
            transport=settings.network.transport,
            no_verbs=no_verbs,
            has_adapter=bool(adapters.all_ports()),
            has_rc=bool(self._ports) and all(port.has_rc for port in self._ports),
            memlock_bytes=memlock.limit_bytes(),
            ports=[port.offer for port in self._ports],
            names_ports=bool(settings.network.adapter),
            rank=gateway.rank if gateway else 0,
            listener=self._inner.name if self._inner else "",
        ).encode()

    async def _open(self) -> None:
        await self._listener.open()
        if self._inner:
            self._inner.open()

    def _serve(self) -> None:
        for listener in filter(None, (self._listener, self._inner)):
            listener.serve(self._on_connection)

    def _open_rdma(self, host: str) -> str:
        """Return why verbs cannot be used, if so."""
        if self.settings.network.transport == "udp":
            return "It was told to use TCP."
        try:
            self._ports = open_ports(self.settings.network, host)
        except ChannelError as error:
            return str(error)
        return ""

    def set_ranks(self, rank: int, addresses: Sequence[bytes]) -> None:
        """Learn this rank's number and all ranks' addresses."""
        if not 0 <= rank < len(addresses) or addresses[rank] != self.address:
            raise InputError(f"Address {rank} of the {len(addresses)} given is not this process's.")
        self.rank = rank
        self.peer_table = PeerTable(addresses)
        if self.peer_table.warning and rank == 0:
            log.warning("%s", self.peer_table.warning)
        timeout_ns = round(self.peer_table.peer_timeout * 1e9)
        self.native = _collective.Communicator(rank, self.peer_table.names, timeout_ns)
        if self.peer_table.network in ("rc", "datagrams"):
            self._rdma = RdmaLinks(self._ports, self.peer_table, rank)

    def connect(self, peers: Collection[int]) -> None:
        """Make links to these peers. Each of them must call this too, and name this rank."""
        if missing := set(peers) - self._linked:
            self._loop.run(self._connect_all(missing))

    def submit(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        """Start a coroutine on this connector's loop. Closing cancels it."""
        return self._loop.submit(work)

    async def dial_stream(self, peer: int) -> KeyedSocket:
        """Return a connection to a peer, which gets it by `next_stream` and `accept_stream`."""
        return (await self._dial(peer, _STREAM, "", lambda endpoint: None))[0]

    async def next_stream(self) -> int:
        """Return the next rank that has dialled a stream."""
        self._serve()
        return await self._streams.get()

    async def accept_stream(self, peer: int) -> KeyedSocket:
        return (await self._accept(peer, _STREAM, "", lambda endpoint: None))[0]

    def abort(self, reason: str) -> None:
        """Fail all ranks' calls, or their connecting. Before `set_ranks` it does nothing."""
        if hasattr(self, "native"):
            self.native.abort(reason)

    def find_silent(self) -> int | None:
        """Return the rank whose silence has made the group fail, if any. Safe on any thread."""
        try:
            if hasattr(self, "native"):
                self.native.check()
        except _collective.GroupFailure as failure:
            name, found, _ = str(failure).partition(" has been silent for ")
            if found and name in self.peer_table.names:
                return self.peer_table.names.index(name)
        return None

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.run(self._close())
            self._loop.close()
            if self._rdma:
                self._rdma.close()
            self._rdma, self._ports = None, []

    async def _close(self) -> None:
        for listener in filter(None, (self._listener, self._inner)):
            listener.close()
        for incoming in self._incoming.values():
            if incoming.done() and not incoming.cancelled():
                incoming.result()[0].close()

    async def _connect_all(self, peers: Collection[int]) -> None:
        self._serve()
        waiting = {asyncio.create_task(self._connect(peer)): peer for peer in peers}
        try:
            for _ in range(round(self.settings.join_timeout / _CHECK_INTERVAL_S)):
                done, _pending = await asyncio.wait(waiting, timeout=_CHECK_INTERVAL_S)
                for task in done:
                    task.result()
                    self._linked.add(waiting.pop(task))
                if not waiting:
                    return
                self.native.check()
            raise ClusterError(
                f"{self.peer_table.names[min(waiting.values())]} did not connect within "
                f"{self.settings.join_timeout:g} s. Raise --join-timeout if it is slow to start."
            )
        finally:
            for task in waiting:
                task.cancel()
            try:
                await asyncio.gather(*waiting, return_exceptions=True)
            finally:
                if self._rdma:
                    self._rdma.end_trial()

    async def _connect(self, peer: int) -> None:
        try:
            link, control = await self._make_link(peer)
        except (ConnectionLostError, OSError) as error:
            cause = f"{describe_os_error(error)}." if isinstance(error, OSError) else error
            names, port = self.peer_table.names, self.peer_table.addresses[peer].port
            raise ClusterError(
                f"{names[self.rank]} cannot connect to {names[peer]} (port {port}): {cause} "
                "Either it has ended, or a firewall is in the way"
                + ("." if self._dialer else ": a group uses ports that the system chooses.")
            ) from None
        records = native_records(control.session, "heartbeats")
        self.native.add_link(peer, link, control.socket.detach(), records)

    async def _make_link(self, peer: int) -> tuple[_collective.Link, KeyedSocket]:
        encrypts = self.peer_table.encrypt == "on"
        medium = self.peer_table.medium(self.rank, peer)
        handshake = self._dial if peer < self.rank else self._accept
        if medium == "tcp":
            data, _ = await handshake(peer, "data", "", lambda endpoint: None)
            fd = data.socket.detach()
            link = (
                _collective.SealedTcpLink(fd, native_records(data.session, "data"))
                if encrypts
                else _collective.TcpLink(fd)
            )
            return link, (await handshake(peer, "control", "", lambda endpoint: None))[0]
        if medium != "shm":
            assert self._rdma
            return await self._rdma.make(peer, handshake)
        if peer > self.rank:
            control, made = await handshake(peer, "control", "", shm.send_link)
        else:
            with closing(shm.LinkReceiver()) as receiver:
                control, made = await handshake(
                    peer, "control", receiver.endpoint, lambda _: receiver.receive()
                )
        return made, control

    async def _reach(self, peer: int) -> Connection:
        """Connect to a peer's own port, or else through its rank's or the leader's."""
        own, address = (self.peer_table.addresses[each] for each in (self.rank, peer))
        if not (self._dialer and address.listener) or address.machine == own.machine:
            return await dial(address.host, address.port, self._key, self.peer_table.peer_timeout)
        if peer not in self._indirect:
            with suppress(OSError, StrangerError):
                return await dial(address.host, address.port, self._key, _DIRECT_TIMEOUT_S)
        connection = await self._dialer.dial(address.rank, address.listener)
        if peer not in self._indirect:
            self._indirect.add(peer)
            way = "the leader" if address.rank in self._dialer.relayed else "its rank's port"
            log.info("Collectives reach %s through %s", self.peer_table.names[peer], way)
        return connection

    async def _probe(self, peer: int) -> None:
        (await self._reach(peer)).close()

    # The two sides of a handshake. Each sends its endpoint, and has given the other's to `attach`
    # by the time that either returns. The last byte comes after both have stopped reading messages,
    # so nothing that is meant for the native code can be read too early.

    async def _dial(
        self, peer: int, purpose: str, endpoint: str, attach: Callable[[str], Any]
    ) -> tuple[KeyedSocket, Any]:
        link = await self._reach(peer)
        with closing(link):
            hello = [self.peer_table.tag, self.rank, purpose, endpoint]
            link.send(Envelope(payload=json.dumps(hello).encode()))
            attached = attach((await link.receive()).payload.decode())
            connection = link.detach()
        connection.socket.send(_GO)
        return connection, attached

    async def _accept(
        self, peer: int, purpose: str, endpoint: str, attach: Callable[[str], Any]
    ) -> tuple[KeyedSocket, Any]:
        incoming = self._incoming[peer, purpose]
        while not (await asyncio.wait([incoming], timeout=_PROBE_INTERVAL_S))[0]:
            # If it has died, no link is there yet to say so.
            probe = asyncio.create_task(self._probe(peer))
            probe.add_done_callback(lambda done: done.cancelled() or done.exception())  # Seen.
            try:
                either: list[asyncio.Future[Any]] = [incoming, probe]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                if not incoming.done():
                    probe.result()
            finally:
                probe.cancel()
        link, theirs = self._incoming.pop((peer, purpose)).result()
        with closing(link):
            attached = attach(theirs)
            link.send(Envelope(payload=endpoint.encode()))
            connection = link.detach()
        try:
            if await asyncio.get_running_loop().sock_recv(connection.socket, 1) != _GO:
                raise ConnectionLostError("it closed its connection.")
        except BaseException:
            connection.socket.close()
            raise
        return connection, attached

    def _on_connection(self, link: Connection, first: Envelope) -> None:
        with suppress(ValueError, TypeError, asyncio.InvalidStateError):
            tag, peer, purpose, endpoint = json.loads(first.payload)
            if tag == self.peer_table.tag:
                self._incoming[peer, purpose].set_result((link, endpoint))
                if purpose == _STREAM:
                    self._streams.put_nowait(peer)
                return
        link.close()
