"""Long, slow links as `tests/tools/delay-hosts` makes them, with solvers and a TCP stream."""

from collections import Counter, deque
from dataclasses import dataclass
from random import Random

import numpy as np

from ibsync.engine import _native
from simulator.network import MS, SECOND, Weather
from simulator.world import Shape, World

FRAMING_BYTES = 48 + 28 + 14  # The channel's envelope, UDP and IP, and Ethernet.


@dataclass(frozen=True)
class Link:
    mbit_per_s: float
    round_trip_ms: float
    jitter_ms: float = 0  # Each way. Drawn anew every 10 ms, and packets keep their order.
    loss: float = 0
    burst_bytes: int = 256 << 10  # What an idle link lets through at once.
    queue_bytes: int = 256 << 10  # Beyond the 20 ms that it always holds.

    @property
    def ns_per_byte(self):
        return 8000 / self.mbit_per_s


class Bottleneck:
    """A token bucket with a queue that drops at its tail."""

    def __init__(self):
        self._paid_until = -SECOND * 1e3

    def leaves_at(self, link, now, size):
        """None if the packet is dropped."""
        credit_ns = link.burst_bytes * link.ns_per_byte
        paid_until = max(self._paid_until, now - credit_ns) + size * link.ns_per_byte
        if paid_until - now > 20 * MS + link.queue_bytes * link.ns_per_byte:
            return None
        self._paid_until = paid_until
        return max(now, paid_until)


class LongLinks:
    """Stands in for a world's `Datagrams`. Each rank has a link of its own to one switch."""

    def __init__(self, clock, link, ranks):
        self.link, self.cuts, self.deaf = link, set(), set()
        self._clock, self._random = clock, Random(0)
        self._up, self._down = ([Bottleneck() for _ in range(ranks)] for _ in range(2))
        self._last_arrival, self._jitter = Counter(), {}

    def send(self, sender, receivers, datagram):
        ends = [(each.rank, each.receive_datagram) for each in receivers]
        self.carry(sender.rank, ends, len(datagram) + FRAMING_BYTES, datagram)

    def carry(self, source, ends, size, packet):
        link = self.link
        if (left := self._up[source].leaves_at(link, self._clock.now, size)) is None:
            return
        if self._jitter.get(source, [None])[0] != left // (10 * MS):
            self._jitter[source] = left // (10 * MS), self._random.random() * link.jitter_ms * MS
        arrival = left + link.round_trip_ms * MS / 2 + self._jitter[source][1]
        arrival = self._last_arrival[source] = max(self._last_arrival[source], arrival)
        for end in ends:
            self._clock.at(arrival, self._come_down, *end, size, packet)

    def _come_down(self, target, deliver, size, packet):
        left = self._down[target].leaves_at(self.link, self._clock.now, size)
        if left is not None and self._random.random() >= self.link.loss:
            self._clock.at(left, deliver, packet)


class Cubic:
    """A TCP stream from rank 0's host to rank 1's, with the window of RFC 9438 and no end."""

    def __init__(self, clock, links, packet_bytes):
        self.delivered_bytes = 0
        self._clock, self._links, self._bytes = clock, links, packet_bytes
        self._window = self._reno = 10.0
        self._peak, self._cut_at, self._sent, self._confirmed, self._recovered = None, 0, 0, 0, 0
        self._fill()
        self._time_out(0)

    def _fill(self):
        while self._sent - self._confirmed < self._window:
            self._sent += 1
            self._links.carry(0, [(1, self._arrive)], self._bytes, self._sent)

    def _arrive(self, number):
        self.delivered_bytes += self._bytes
        self._links.carry(1, [(0, self._confirm)], 66, (number, self.delivered_bytes))

    def _confirm(self, acknowledgement):
        number, delivered_bytes = acknowledgement
        lost = number - delivered_bytes // self._bytes
        if lost > getattr(self, "_lost", 0) and number > self._recovered:
            self._peak, self._cut_at, self._recovered = self._window, self._clock.now, self._sent
            self._window = self._reno = max(2, 0.7 * self._window)
        elif self._peak is None:
            self._window += 1
        else:
            past_s = (self._clock.now - self._cut_at) / SECOND - (0.75 * self._peak) ** (1 / 3)
            self._reno += 0.53 / self._window
            wanted = max(self._reno, self._peak + 0.4 * past_s**3)
            self._window += min(0.5, max(0, wanted - self._window) / self._window)
        self._lost, self._confirmed = lost, max(self._confirmed, number)
        self._fill()

    def _time_out(self, confirmed):
        if 0 < confirmed == self._confirmed:
            self._confirmed, self._window = self._sent, 2
            self._fill()
        self._clock.after(2 * SECOND, self._time_out, self._confirmed)


class Solver:
    """Takes steps of a fixed length, and waits at a staleness bound."""

    def __init__(self, rank, step_ns, bound):
        self.steps = self.waited_ns = self.staleness_sum = 0
        self.stopped = False
        self._rank, self._step_ns, self._bound = rank, step_ns, bound
        self._unsettled = deque()
        self._noise = np.random.default_rng(rank.rank).standard_normal(
            2 * rank.weights.size, np.float32
        )
        rank.buffer.step_ns = step_ns
        rank.world.clock.after(rank.world.random.random() * step_ns, self._step)

    def _step(self):
        rank, world = self._rank, self._rank.world
        if self.stopped:
            return
        while self._unsettled and self._unsettled[0] <= rank.buffer.settled:
            self._unsettled.popleft()
        if len(self._unsettled) > self._bound:
            self.waited_ns += MS
            world.clock.after(MS, self._step)
            return
        start = world.random.randrange(rank.weights.size)
        rank.weights += self._noise[start : start + rank.weights.size]
        rank.merger.merge(rank.weights, _native.Rule.SUM, 1)
        self.steps += 1
        self.staleness_sum += len(self._unsettled)
        self._unsettled.append(rank.merger.ticket)
        world.to_poll[rank] = None
        world.clock.after(self._step_ns, self._step)


class Training:
    """A job that trains over long links, from the moment when all have the weights."""

    def __init__(self, link, floats, step_ms, bound, ranks=2, mtu=1500, **shape):
        chunk_floats = (mtu - 28 - 48 - 40) // 64 * 16
        capacity = (8 << 20) // ((1 << (mtu + 400).bit_length()) + 512)  # As a UDP channel's.
        shape = {"receive_capacity": capacity, "timeout_s": 10, **shape}
        shape = Shape(ranks, floats // chunk_floats, chunk_floats, **shape)
        self.world = world = World(shape, Weather(), Random(0))
        self.links = world.datagrams = LongLinks(world.clock, link, ranks)
        self.ranks = world.running()
        world.converge()
        self.solvers = [Solver(rank, step_ms * MS, bound) for rank in self.ranks]

    def run(self, seconds):
        """Return each rank's figures for that time."""
        before = self._totals()
        self.world.run(seconds * SECOND)
        useful_bytes, steps, waited_ns, staleness = np.subtract(self._totals(), before).T
        return {
            "link used": useful_bytes * self.links.link.ns_per_byte / (seconds * SECOND),
            "steps": steps,
            "waiting": waited_ns / (seconds * SECOND),
            "staleness": staleness / np.maximum(steps, 1),
            "bits": np.array([rank.status().bits_per_weight for rank in self.ranks]),
        }

    def _totals(self):
        """Useful bytes are those of whole chunks that brought news, with their framing."""
        datagram_bytes = 4 * self.world.shape.chunk_floats + 40 + FRAMING_BYTES
        totals = []
        for rank, solver in zip(self.ranks, self.solvers, strict=True):
            counters = rank.status().counters
            chunks = counters["deltas_applied"] + counters["positions_taken"]
            totals.append(
                [chunks * datagram_bytes, solver.steps, solver.waited_ns, solver.staleness_sum]
            )
        return totals
