"""The machines, their disks and the connections between them. Times are in seconds."""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass, field

from ibsync.cluster.control_pb2 import View

PORT = 7000
KEEP_ALIVE_S = 6.0


@dataclass(eq=False)
class Machine:
    host: str
    process: object = None  # The one that has the port.
    is_up: bool = True
    unreachable: set = field(default_factory=set)  # Of machines.
    memory: View = field(default_factory=View)
    checkpoint: int = 0

    def reaches(self, other):
        return other.is_up and self.is_up and other not in self.unreachable


class Network:
    def __init__(self, count, random):
        self.now, self.random = 0.0, random
        self.machines = [Machine(f"10.0.0.{index + 1}") for index in range(count)]
        self.by_host = {machine.host: machine for machine in self.machines}
        self._due, self._order = [], itertools.count()

    def after(self, delay_s, action, *arguments):
        heapq.heappush(self._due, (self.now + delay_s, next(self._order), action, arguments))

    def advance(self, end, is_done):
        """Do all that is due before `end`. Return early, with True, once `is_done` holds."""
        while self._due and self._due[0][0] < end:
            self.now, _, action, arguments = heapq.heappop(self._due)
            action(*arguments)
            if is_done():
                return True
        self.now = end
        return False


class End:
    """One end of a connection. Messages keep their order, and wait while they cannot pass."""

    def __init__(self, network, owner, other=None):
        self.owner, self.other, self.is_open = owner, other, True
        self.rank = None  # Of the other end, once the owner knows it.
        self._network, self._inbox = network, deque()
        self._cut_since = None

    @classmethod
    def connect(cls, network, caller, callee):
        near = cls(network, caller)
        near.other = cls(network, callee, near)
        caller.ends.append(near), callee.ends.append(near.other)
        return near

    def send(self, envelope):
        """None is the end of the stream."""
        if self.is_open and self.other.is_open:
            if not self.other._inbox:
                delay_s = self._network.random.choice((0.001, 0.001, 0.02, 0.3))
                self._network.after(delay_s, self.other._deliver)
            self.other._inbox.append(envelope)

    def close(self):
        if self.is_open:
            self.send(None)
            self.is_open = False
            self.owner.ends.remove(self)

    def keep_alive(self):
        """Break the connection if the other machine has long been out of reach."""
        if self.owner.machine.reaches(self.other.owner.machine):
            self._cut_since = None
        elif self._cut_since is None:
            self._cut_since = self._network.now
        elif self._network.now > self._cut_since + KEEP_ALIVE_S:
            self.owner.receive(self, None)

    def _deliver(self):
        owner = self.owner
        while self._inbox and self.is_open:
            if not owner.machine.reaches(self.other.owner.machine) or not owner.reads(self):
                self._network.after(0.4, self._deliver)
                return
            owner.receive(self, self._inbox.popleft())
