"""The clock, and the two networks: datagrams that may be lost, and connections that may break."""

import heapq
from collections import defaultdict, deque
from dataclasses import dataclass

MS, SECOND = 10**6, 10**9


@dataclass(frozen=True)
class Weather:
    loss: float = 0.0
    repeats: float = 0.0
    delay_ns: int = MS // 4
    jitter_ns: int = 0  # Reorders.
    stragglers: float = 0.0  # The share that comes up to half a second late.
    ns_per_byte: float = 0.0  # Of each direction of each rank's link.


class Clock:
    """What is due in one quantum is done together, as a busy engine receives in batches."""

    QUANTUM_NS = MS // 4

    def __init__(self):
        self.now = 0
        self._times = []
        self._due = {}

    def at(self, time_ns, action, *arguments):
        time_ns = max(
            -(-int(time_ns) // self.QUANTUM_NS) * self.QUANTUM_NS, self.now + self.QUANTUM_NS
        )
        if (bucket := self._due.get(time_ns)) is None:
            bucket = self._due[time_ns] = []
            heapq.heappush(self._times, time_ns)
        bucket.append((action, arguments))

    def after(self, delay_ns, action, *arguments):
        self.at(self.now + delay_ns, action, *arguments)

    def advance(self):
        """Do all that is due next."""
        self.now = heapq.heappop(self._times)
        for action, arguments in self._due.pop(self.now):
            action(*arguments)


class Datagrams:
    def __init__(self, clock, random, weather):
        self.weather = weather
        self.cuts = set()  # Pairs of ranks, from and to, between which nothing passes.
        self.deaf = set()  # Ranks that multicast does not reach.
        self._clock, self._random = clock, random
        self._sent_until, self._received_until = defaultdict(float), defaultdict(float)

    def send(self, sender, receivers, datagram):
        weather, chance, left = self.weather, self._random.random, self._clock.now
        if cost_ns := weather.ns_per_byte * len(datagram):
            left = self._sent_until[sender] = max(self._sent_until[sender], left) + cost_ns
        for receiver in receivers:
            if (sender.rank, receiver.rank) in self.cuts or chance() < weather.loss:
                continue
            for _ in range(1 + (chance() < weather.repeats)):
                late_ns = chance() * (
                    SECOND // 2 if chance() < weather.stragglers else weather.jitter_ns
                )
                arrival = left + weather.delay_ns + late_ns
                if cost_ns:
                    arrival = max(self._received_until[receiver] + cost_ns, arrival)
                    self._received_until[receiver] = arrival
                self._clock.at(arrival, receiver.receive_datagram, datagram)


class Connection:
    """Delivers in order, holds messages back during a cut, and breaks if that lasts."""

    def __init__(self, world, one, other):
        self._world = world
        self._queues = {one: deque(), other: deque()}  # By receiver; None is the end.
        self._other = {one: other, other: one}
        self._cut_since = None
        self._clock_running = False

    def send(self, sender, envelope):
        self._queues[self._other[sender]].append(envelope)
        self.wake()

    def lose_all(self):
        """As when a dead process's machine answers with a reset."""
        for queue in self._queues.values():
            queue.clear()
            queue.append(None)

    def wake(self, delay_ns=0):
        if not self._clock_running:
            self._clock_running = True
            delay_ns += self._world.random.choice((MS // 4, MS, 20 * MS))
            self._world.clock.after(delay_ns, self._deliver)

    def _deliver(self):
        self._clock_running = False
        world, ends = self._world, list(self._queues)
        if not world.connected(*ends):
            self._cut_since = self._cut_since or world.clock.now
            if world.clock.now > self._cut_since + world.keep_alive_ns:
                for end in ends:
                    end.lose_link(self._other[end], self, "its connection timed out.")
            else:
                self.wake(100 * MS)
            return
        self._cut_since = None
        for receiver, queue in self._queues.items():
            while queue:
                receiver.receive_message(self._other[receiver], self, queue.popleft())
