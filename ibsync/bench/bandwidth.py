"""Measures RC writes and bare datagrams from rank 0 to each other rank, and prints the tables."""

import dataclasses
import functools
import json
import logging
import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from ibsync.channels import adapters
from ibsync.channels.channel import OpenChannel
from ibsync.channels.probe import Probe
from ibsync.channels.sealed import SealedChannel
from ibsync.channels.udp import UdpChannel
from ibsync.collectives.group import Group, all_gather_json, communicator_of
from ibsync.collectives.transport.rdma import RdmaPort, open_ports
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import GroupSettings
from ibsync.engine._probe import Traffic
from ibsync.errors import ChannelError
from ibsync.text import say

log = logging.getLogger("ibsync")

_PEAK_POINTS = 256

_JSON_VERSION = 1
_RULE = "-" * 87
_ROW = " {:<11}{:<15}{:<19}{:<22}{}"

# Sends a number of messages of a size. Returns when each was posted and when it was completed, in
# ns, and the share of datagrams that arrived.
_Send = Callable[[int, int], tuple[list[int], list[int], float]]


@dataclass(frozen=True)
class Sweep:
    """The sizes and connection types to measure."""

    sizes: tuple[int, ...]
    iterations: tuple[int, ...]  # Messages of each size.
    depth: int  # Writes under way.
    window: int | None  # Datagrams under way; None is half of what the receiver holds.
    connection: str | None  # RC or UD; None is all that there are.


@dataclass(frozen=True)
class Row:
    """The rates at one message size."""

    bytes: int
    iterations: int
    peak_bytes_per_s: float  # All rates count only what arrived.
    average_bytes_per_s: float
    messages_per_s: float
    lost: float  # The share of datagrams.


@dataclass(frozen=True)
class Table:
    """The rows for one connection type between two ranks."""

    connection: str  # RC, UD or UDP.
    device: str
    sender: str
    receiver: str
    rows: Iterator[Row]  # Reading them measures them, so every rank must.


def measure(
    group: Group, sweep: Sweep, settings: GroupSettings, launch: LaunchConfig
) -> Iterator[Table]:
    """Yield a table for each other rank and each connection type. Every rank must call this."""
    host = communicator_of(group).peer_table.addresses[group.rank].host
    port, has_rc = _open_port(group, sweep, settings, host)
    for peer in range(1, group.size):
        pair = _Pair(group, peer, sweep)
        if port and has_rc and sweep.connection != "UD":
            yield pair.table("RC", str(port), pair.connect_writes(port))
        if sweep.connection != "RC":
            with ExitStack() as held:
                only_host = launch.loopback_only or bool(settings.network.interface)
                udp = functools.partial(UdpChannel, host, 0, only_host=only_host, route_known=True)
                channel = held.enter_context(closing(port.open_channel() if port else udp()))
                send = pair.connect_datagrams(channel, held)
                yield pair.table("UD" if port else "UDP", channel.description, send)


def _open_port(
    group: Group, sweep: Sweep, settings: GroupSettings, host: str
) -> tuple[RdmaPort | None, bool]:
    """The RDMA port if every rank has one, and whether they all have reliable connections."""
    port, transport, problem = None, settings.network.transport, "It was told not to."
    if transport != "udp":
        try:
            port, problem = open_ports(settings.network, host)[0], ""
        except ChannelError as error:
            problem = str(error)
    problem = (
        problem
        and f"{communicator_of(group).peer_table.names[group.rank]} cannot use verbs. {problem}"
    )
    ranks = all_gather_json(group, [problem, bool(port and port.has_rc)])
    problem = next((each for each, _ in ranks if each), "")
    has_rc = all(each for _, each in ranks)
    if problem and (transport not in ("auto", "udp") or sweep.connection == "RC"):
        raise ChannelError(f"RDMA is to be measured, but {problem}")
    if sweep.connection == "RC" and not has_rc:
        raise ChannelError("RC is to be measured, but EFA and pyverbs have none. Use -c UD.")
    if problem and transport == "auto" and adapters.all_ports():
        log.warning("An RDMA device goes unused, and UDP is measured: %s", problem)
    return None if problem else port, has_rc


class _Pair:
    """The measurements from rank 0 to one peer. Other ranks only make the same group calls."""

    def __init__(self, group: Group, peer: int, sweep: Sweep) -> None:
        self._group, self._peer, self._sweep = group, peer, sweep
        self._peer_table = communicator_of(group).peer_table
        self._other = 0 if group.rank else peer

    def connect_writes(self, port: RdmaPort) -> _Send:
        writer = port.open_writer(max(self._sweep.sizes), self._sweep.depth)
        address = all_gather_json(self._group, writer.connection.address.hex())[self._other]
        if self._group.rank in (0, self._peer):
            try:
                writer.connection.connect(bytes.fromhex(address))
            except OSError as error:
                raise self._explain(f"{error.strerror}. Check --gid-index and --adapter") from None
        return lambda size, messages: (*writer.send(size, messages), 1.0)

    def connect_datagrams(self, bare: OpenChannel, held: ExitStack) -> _Send:
        channel = SealedChannel(bare, self._peer_table.job, 0, self._peer_table.encrypt)
        limits = channel.datagram_bytes, channel.receive_capacity
        endpoints = all_gather_json(
            self._group, [secrets.randbits(32), channel.address.hex(), *limits]
        )
        _, address, datagram_bytes, capacity = endpoints[self._other]
        route = channel.route(self._peer_table.addresses[self._other].host, bytes.fromhex(address))
        slot = min(self._group.rank, 1)
        probe = Probe(channel, endpoints[0][0], slot, {1 - slot: route})
        probe.resolve_next()
        if self._group.rank == self._peer:
            held.enter_context(probe.serving())
        datagram_bytes = min(datagram_bytes, channel.datagram_bytes)
        window = self._sweep.window or max(capacity // 2, 1)
        timeout_ns = round(self._peer_table.peer_timeout * 1e9)

        def send(size: int, messages: int) -> tuple[list[int], list[int], float]:
            pieces = math.ceil(size / datagram_bytes)
            traffic = Traffic(math.ceil(size / pieces), window, timeout_ns, 0, messages, pieces)
            result = probe.measure(1, traffic)
            if result.timed_out:
                raise ChannelError("its datagrams get no answer")
            return result.posted_ns, result.completed_ns, min(1.0, result.arrived / result.sent)

        return send

    def table(self, connection: str, device: str, send: _Send) -> Table:
        names = self._peer_table.names
        return Table(connection, device, names[0], names[self._peer], self._rows(send))

    def _rows(self, send: _Send) -> Iterator[Row]:
        group = self._group
        communicator_of(group).set_spinning(
            False
        )  # A rank that waits leaves its core to those that are measured.
        group.barrier()
        for size, messages in zip(self._sweep.sizes, self._sweep.iterations, strict=True):
            figures, problem = None, ""
            if group.rank == 0:
                try:
                    figures = _rates(size, *send(size, messages))
                except (ChannelError, RuntimeError, OSError) as error:
                    problem = str(error).rstrip(".")
            figures, problem = all_gather_json(group, [figures, problem])[0]
            if problem:
                raise self._explain(problem)
            yield Row(size, messages, *figures)

    def _explain(self, cause: str) -> ChannelError:
        names = self._peer_table.names
        return ChannelError(
            f"{names[0]} cannot send to {names[self._peer]}: {cause}. A firewall, the MTU or the "
            "fabric may be at fault; ibsync doctor tests each."
        )


def _rates(size: int, posted: list[int], completed: list[int], arrived: float) -> list[float]:
    """Return the peak and average bytes/s, the messages/s and the share that was lost.

    The peak is the best rate of any run of messages, from its first post to its last answer.
    """
    count = len(posted)
    points = np.unique(np.linspace(0, count - 1, _PEAK_POINTS).round().astype(int))
    first, last = (points[each] for each in np.triu_indices(len(points)))
    times_ns = np.array(completed)[last] - np.array(posted)[first]
    peak = ((last - first + 1) / np.maximum(times_ns, 1)).max() * arrived * 1e9
    rate = count / max(completed[-1] - posted[0], 1) * arrived * 1e9
    return [float(peak) * size, rate * size, rate, 1 - arrived]


def print_tables(tables: Iterable[Table], in_gbits: bool) -> None:
    """Print the tables as ib_write_bw does, each row as it is measured."""
    unit, unit_bytes = ("Gb/sec", 1e9 / 8) if in_gbits else ("MiB/sec", 1 << 20)
    for table in tables:
        names = f"BW peak[{unit}]", f"BW average[{unit}]", "MsgRate[Mpps]"
        head = [
            _RULE,
            f"{'':20}{'RDMA_Write' if table.connection == 'RC' else 'Datagram'} BW Test",
            f" Connection type : {table.connection}",
            f" Device          : {table.device}",
            f" From            : {table.sender}",
            f" To              : {table.receiver}",
            _RULE,
            _ROW.format("#bytes", "#iterations", *names),
        ]
        for line in head:
            say(line)
        lost = 0.0
        for row in table.rows:
            rates = row.peak_bytes_per_s, row.average_bytes_per_s
            shown = [f"{rate / unit_bytes:.2f}" for rate in rates]
            message_rate = f"{row.messages_per_s / 1e6:.6f}"
            say(_ROW.format(row.bytes, row.iterations, *shown, message_rate))
            lost = max(lost, row.lost)
        say(_RULE)
        if lost:
            say(f" Up to {lost * 100:.3g}% of datagrams were lost. The rates leave those out.")


def print_json(tables: Iterable[Table]) -> None:
    """Print the tables as one JSON object."""
    found = [
        {**vars(table), "rows": [dataclasses.asdict(row) for row in table.rows]} for table in tables
    ]
    print(json.dumps({"version": _JSON_VERSION, "tables": found}, indent=1))
