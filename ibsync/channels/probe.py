"""Tests an open channel: which ranks it reaches, with what size of datagram, and how fast."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ibsync.channels.channel import OpenChannel
from ibsync.engine._native import EVERYONE
from ibsync.engine._probe import Measurement, Prober, Reach, Traffic
from ibsync.errors import ChannelError

SMALL_BYTES = 64

_SERVE_NS = 20_000_000


class Probe:
    """One rank's end of a channel test. Drop it before the channel is closed or given to an engine.

    `routes` has the route to each other rank, by slot.
    """

    def __init__(self, channel: OpenChannel, job: int, slot: int, routes: Mapping[int, bytes]):
        self.reached_by: Mapping[int, Reach] = {}  # By slot. Safe to read while it serves.
        self._name = channel.name
        self._prober = Prober(channel.native(slot), job, slot)
        self._unresolved = dict(routes)
        self._resolved: list[int] = []
        self._failure: RuntimeError | None = None

    def add_route(self, slot: int, route: bytes) -> None:
        """Ping one more rank. Safe while it serves."""
        self._unresolved[slot] = route

    def resolve_next(self) -> int:
        """Resolve the route to one more rank, and return its slot. Pinging resolves them all."""
        slot, route = self._unresolved.popitem()
        self._prober.set_peer(slot, route)
        self._resolved.append(slot)
        return slot

    @contextmanager
    def serving(self, ping_sizes: Sequence[int] = (), multicast: bool = False) -> Iterator[None]:
        """Answer the others on a thread, and keep pinging them with datagrams of these sizes."""
        stop = threading.Event()
        thread = threading.Thread(target=self._run, args=(stop, ping_sizes, multicast), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        if self._failure:
            raise ChannelError(f"The channel on {self._name} failed: {self._failure}.")

    def measure(self, slot: int, traffic: Traffic) -> Measurement:
        """Send traffic to a rank that is serving. Each must have resolved the other's route."""
        try:
            return self._prober.measure(slot, traffic)
        except RuntimeError as error:
            raise ChannelError(f"The channel on {self._name} failed: {error}.") from None

    def _run(self, stop: threading.Event, sizes: Sequence[int], multicast: bool) -> None:
        try:
            while not stop.is_set():
                # On RoCE each rank that does not answer ARP takes a second, so this may be cut.
                while sizes and self._unresolved and not stop.is_set():
                    self._ping([self.resolve_next()], sizes)
                self._ping(self._resolved + [EVERYONE] * multicast, sizes)
                # With many ranks, ping less often, so that the pings fit the receive queues.
                self._prober.serve(_SERVE_NS * (1 + bool(sizes) * len(self._resolved) // 32))
                self.reached_by = self._prober.reached_by()
        except RuntimeError as error:
            self._failure = error

    def _ping(self, slots: list[int], sizes: Sequence[int]) -> None:
        for slot in slots:
            for size in sizes:
                self._prober.ping(slot, size)
