"""Tries out an open channel: who is heard on it, with what size of datagram, and how fast."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from ibsync.channels.channel import OpenChannel
from ibsync.engine._native import EVERYONE
from ibsync.engine._probe import Heard, Measurement, Prober
from ibsync.errors import ChannelError

SMALL_BYTES = 64

_TURN_NS = 20_000_000


class Probe:
    """Let go of it before its channel is closed or given to an engine."""

    def __init__(self, channel: OpenChannel, job: int, slot: int, routes: Mapping[int, bytes]):
        """`routes` has each other rank's, by slot."""
        self.heard: Mapping[int, Heard] = {}  # By slot. Safe to read while it answers.
        self._name = channel.name
        self._prober = Prober(channel.native(slot), job, slot)
        self._unknown = dict(routes)
        self._known: list[int] = []
        self._failure: RuntimeError | None = None

    @contextmanager
    def answering(self, greetings: Sequence[int] = (), multicast: bool = False) -> Iterator[None]:
        """Answer the others on a thread, and keep greeting them with datagrams of these sizes."""
        stop = threading.Event()
        thread = threading.Thread(target=self._run, args=(stop, greetings, multicast), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        if self._failure:
            raise ChannelError(f"The channel on {self._name} failed: {self._failure}.")

    def stream(self, slot: int, size_bytes: int, window: int, duration_s: float) -> Measurement:
        """To a rank that is answering, and that this one has greeted."""
        try:
            return self._prober.stream(slot, size_bytes, window, round(duration_s * 1e9))
        except RuntimeError as error:
            raise ChannelError(f"The channel on {self._name} failed: {error}.") from None

    def _run(self, stop: threading.Event, sizes: Sequence[int], multicast: bool) -> None:
        prober = self._prober
        try:
            while not stop.is_set():
                # On RoCE each rank that does not answer ARP takes a second, so this may be cut.
                while sizes and self._unknown and not stop.is_set():
                    slot, route = self._unknown.popitem()
                    prober.set_peer(slot, route)
                    self._known.append(slot)
                    self._greet([slot], sizes)
                self._greet(self._known + [EVERYONE] * multicast, sizes)
                # With many ranks, greet less often, so that the greetings fit the receive queues.
                prober.serve(_TURN_NS * (1 + bool(sizes) * len(self._known) // 32))
                self.heard = prober.heard()
        except RuntimeError as error:
            self._failure = error

    def _greet(self, slots: list[int], sizes: Sequence[int]) -> None:
        for slot in slots:
            for size in sizes:
                self._prober.greet(slot, size)
