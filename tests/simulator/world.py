"""A simulated job: its ranks, and what can be done to them."""

from dataclasses import dataclass

import numpy as np

from ibsync.cluster.control_pb2 import Member, View
from ibsync.cluster.membership.protocol import VERDICT_S
from simulator.checker import Checker, require
from simulator.network import MS, SECOND, Clock, Datagrams
from simulator.rank import Rank


@dataclass(frozen=True)
class Shape:
    ranks: int
    chunks: int
    chunk_floats: int = 16
    slots: int = 32
    multicast: bool = True
    wire: str = "fp32"  # Or several with commas, for the ranks in turn.
    receive_capacity: int = 2048
    first_sequence: int = 0
    timeout_s: float = 3.0
    tick_ns: int = 100 * MS
    blank_chunks: int = 0  # The first so many start as zeros, in a sparse buffer.

    @property
    def floats(self):
        return self.chunks * self.chunk_floats

    def wire_of(self, rank):
        wires = self.wire.split(",")
        return wires[rank % len(wires)]


class World:
    def __init__(self, shape, weather, random, tamper=None, verbose=False):
        """`tamper(sender, datagram)` returns the datagrams to send in its place."""
        self.shape, self.random, self.clock = shape, random, Clock()
        self.datagrams = Datagrams(self.clock, random, weather)
        self.checker = Checker(self)
        self.tamper = tamper or (lambda sender, datagram: (datagram,))
        self.keep_alive_ns = (2 * shape.timeout_s + VERDICT_S) * SECOND
        self.first_weights = np.arange(1, 1 + shape.floats, dtype=np.float32)
        self.first_weights[: shape.blank_chunks * shape.chunk_floats] = 0
        self.ranks = {}  # By rank and incarnation: a joiner that never got in frees its number.
        self.to_poll = {}
        self._verbose = verbose
        founders = [self._make_rank(rank, rank) for rank in range(shape.ranks)]
        view = View(epoch=1, members=[each.member for each in founders], next_rank=shape.ranks)
        for rank in founders:
            rank.start(view)
        for rank in founders[1:]:
            founders[0].links[rank.rank] = rank.link_to(founders[0])

    def note(self, text):
        if self._verbose:
            print(f"{self.clock.now / SECOND:8.4f} {text}")

    def running(self):
        return [rank for rank in self.ranks.values() if rank.state == "running"]

    def group(self, sender):
        deaf = self.datagrams.deaf
        return [rank for rank in self.running() if rank is not sender and rank.rank not in deaf]

    def connected(self, one, other):
        cuts = self.datagrams.cuts
        cut = (one.rank, other.rank) in cuts or (other.rank, one.rank) in cuts
        return not cut and "crashed" not in (one.state, other.state)

    def run(self, duration_ns, until=lambda: False, period_ns=20 * MS):
        """Return whether `until` came to hold. It is tested once in each period."""
        end_ns, test_at_ns = self.clock.now + duration_ns, 0
        self.clock.at(end_ns, lambda: None)
        while self.clock.now < end_ns:
            self._poll()
            if self.clock.now >= test_at_ns:
                if until():
                    return True
                test_at_ns = self.clock.now + period_ns
                self._poll()
            self.clock.advance()
        return False

    def join(self):
        """As `cluster.reception` does, if some leader is ready to."""
        for leader in self.running():
            view = leader.membership.view
            leads = leader.membership.settled and view.members[0].rank == leader.rank
            if leads and leader.weights is not None and leader.awake(lambda: None):
                free = set(range(self.shape.slots)) - {member.slot for member in view.members}
                joiner = self._make_rank(view.next_rank, min(free))
                joiner.sponsor = leader
                leader.link_to(joiner)
                leader.tell(leader.membership.admit, joiner.member)
                return joiner
        return None

    def agree(self):
        """Whether all that still run are in one view, and it is theirs."""
        ranks = self.running()
        if not all(rank.membership.settled and not rank.leaving_since for rank in ranks):
            return False
        view = ranks[0].membership.view if ranks else View()
        same = all(rank.membership.view.epoch == view.epoch for rank in ranks)
        return same and [m.rank for m in view.members] == sorted(rank.rank for rank in ranks)

    def converge(self, period_ns=20 * MS):
        """As a job ends: all are settled, and then all are drained."""
        stages = {
            "settle": lambda rank: rank.weights is not None and rank.is_settled(),
            "drain": lambda rank: rank.status().drained,
        }
        for name, holds in stages.items():
            done = self.run(60 * SECOND, lambda: all(map(holds, self.running())), period_ns)  # noqa: B023
            require(done, f"the ranks do not {name}")

    def _poll(self):
        while self.to_poll:
            ranks, self.to_poll = self.to_poll, {}
            for rank in ranks:
                rank.poll()

    def _make_rank(self, rank, slot):
        member = Member(rank=rank, slot=slot, incarnation=1 + len(self.ranks))
        self.ranks[rank, member.incarnation] = Rank(self, member)
        return self.ranks[rank, member.incarnation]
