"""One simulated rank. It joins the real parts up as `cluster.node` and `sync.job` do."""

import numpy as np

from ibsync.cluster.control_pb2 import Envelope
from ibsync.cluster.membership import protocol
from ibsync.engine import _native
from ibsync.sync.engines.engines import make_epoch
from simulator.network import MS, SECOND, Connection

LANES = 16  # Rank r adds 1 to every element whose index is r modulo this, in each step.


class Rank:
    def __init__(self, world, member):
        self.world, self.member, self.rank = world, member, member.rank
        self.state = "outside"  # Then "running", and at last "killed", "crashed", "halted", "left".
        self.steps = 0
        self.weights = self.membership = self.core = None
        self.leaving_since = None
        self.links = {}  # By rank.
        self._held_up = None  # While it is frozen, what has happened to it meanwhile.
        self.sponsor = None  # The leader to which a joiner has applied.
        self._at_door = []  # Others' messages wait until that has ended.
        self._poll_at = None
        self._retired = False

    def __repr__(self):
        return f"rank {self.rank} ({self.state})"

    def start(self, view):
        world, shape = self.world, self.world.shape
        self.state = "running"
        sparse = shape.blank_chunks > 0
        self.buffer = _native.Buffer(shape.floats, shape.chunk_floats, 1, sparse=sparse)
        identity = _native.Identity(
            job=1,
            slot=self.member.slot,
            incarnation=self.member.incarnation,
            slots=shape.slots,
            datagram_bytes=36 + shape.slots // 8 + 4 * shape.chunk_floats,
            seeded=self.rank == 0,
            multicast=shape.multicast,
            wire=getattr(_native.Wire, shape.wire_of(self.rank).upper()),
        )
        if self.rank == 0:
            self.buffer.load(world.first_weights)
        self.core = _native.Core(self.buffer, 0, identity)
        self.membership = protocol.Membership(self.rank, view, shape.timeout_s, self._now_s())
        self._install(view)
        world.clock.after(world.random.random() * shape.tick_ns, self._tick)

    def awake(self, action, *arguments):
        """Whether to act now. A frozen rank acts when it thaws, and a dead one never."""
        if self._held_up is not None and self.state == "running":
            if len(self._held_up) < 200 or action != self.receive_datagram:
                self._held_up.append((action, arguments))
            return False
        return self.state == "running"

    def freeze(self):
        self._held_up = self._held_up or []

    def thaw(self):
        held_up, self._held_up = self._held_up or [], None
        for action, arguments in held_up:
            action(*arguments)

    def stop(self, state, reason=""):
        """A crashed machine closes nothing."""
        self.state = state
        for key, link in self.links.items():
            if reason:
                link.send(self, self.membership.last_message(max(key, -1 - key), reason))
            if state != "crashed":
                link.send(self, None)
            link.wake()
        self.links = {}

    def step(self):
        if self.weights is None or self.leaving_since or self._held_up is not None:
            return
        self.weights[self.rank % LANES :: LANES] += 1
        self.steps += 1
        self.world.checker.note_step(self)
        self.merger.merge(self.weights, _native.Rule.SUM, 1)
        self.world.checker.check_weights(self, self.weights)
        self._poll_soon()

    def status(self):
        return self.core.status(self.world.clock.now)

    def is_settled(self):
        self._poll_soon()
        ticket = self.buffer.flush(self.buffer.tickets)
        return self.buffer.settled >= ticket

    def receive_datagram(self, datagram):
        if self._held_up is None and self.state == "running":
            self.core.receive(datagram, self.world.clock.now)
            self.world.to_poll[self] = None
        else:
            self.awake(self.receive_datagram, datagram)

    def poll(self):
        world = self.world
        while self.awake(self.poll):
            datagrams, deadline_ns = self.core.poll(world.clock.now)
            for slot, datagram in datagrams:
                receivers = world.group(self) if slot == _native.EVERYONE else [self._routes[slot]]
                for each in world.tamper(self, datagram):
                    world.datagrams.send(self, receivers, each)
            if not datagrams or deadline_ns > world.clock.now:
                if deadline_ns < min(self._poll_at or 2**62, world.clock.now + 10 * SECOND):
                    self._poll_at = deadline_ns
                    world.clock.at(deadline_ns, self._poll_if_due, deadline_ns)
                return

    def receive_message(self, sender, link, envelope):
        if self.state == "outside" and envelope and envelope.HasField("admission"):
            self.links[sender.rank] = link
            self.start(envelope.admission.view)
            self._answer_door()
        elif self.state == "outside" and sender is not self.sponsor:
            self._at_door.append((sender, link, envelope))
        elif envelope is None:
            self.lose_link(sender, link, "it closed its connection.")
        elif self.awake(self.receive_message, sender, link, envelope):
            if not envelope.HasField("greeting"):
                self.tell(self.membership.receive, sender.rank, envelope)
            elif self.links.setdefault(sender.rank, link) is not link:
                self.links[-1 - sender.rank] = link  # Both called at once.
        elif self.state in ("killed", "halted", "left"):
            link.send(self, None)

    def lose_link(self, other, link, reason):
        if self.state == "outside" and other is self.sponsor:
            self.stop("killed")  # It applies again, and its port turns the job's ranks away.
            self._answer_door()
        ours = (self.links.get(other.rank), self.links.get(-1 - other.rank))
        if self.awake(self.lose_link, other, link, reason) and link in ours:
            self._disconnect(other.rank)
            self.tell(self.membership.connection_lost, other.rank, reason)

    def tell(self, event, *arguments):
        event(*arguments, self._now_s())
        while self.membership.actions and self.state == "running":
            match self.membership.actions.pop(0):
                case protocol.Send(member, envelope):
                    self.link_to(self.world.ranks[member.rank, member.incarnation]).send(
                        self, envelope
                    )
                case protocol.Disconnect(rank, envelope):
                    if rank in self.links:
                        self.links[rank].send(self, envelope)
                    self._disconnect(rank)
                case protocol.Probe(member):
                    other = self.world.ranks[member.rank, member.incarnation]
                    self._probe(other, self._now_s() + protocol.PROBE_S)
                case protocol.Install(view):
                    self._install(view)
                case protocol.Halt(reason):
                    self.world.note(f"{self} halts: {reason}")
                    self.stop("halted", "it was cut off from the other ranks.")

    def link_to(self, other):
        if other.rank not in self.links:
            link = self.links[other.rank] = Connection(self.world, self, other)
            link.send(self, Envelope(greeting={}))
        return self.links[other.rank]

    def _answer_door(self):
        while self._at_door:
            self.receive_message(*self._at_door.pop(0))

    def _now_s(self):
        return self.world.clock.now / SECOND

    def _disconnect(self, rank):
        for key in (rank, -1 - rank):
            if link := self.links.pop(key, None):
                link.send(self, None)

    def _probe(self, other, deadline_s):
        if not self.awake(self._probe, other, deadline_s):
            return
        if other.state in ("killed", "halted", "left") and self.world.connected(self, other):
            self.world.clock.after(MS, self._hear_refusal, other)
        elif self._now_s() < deadline_s:
            self.world.clock.after(50 * MS, self._probe, other, deadline_s)

    def _hear_refusal(self, other):
        if self.awake(self._hear_refusal, other):
            self.tell(self.membership.refused, other.rank)

    def _install(self, view):
        world = self.world
        world.checker.check_view(self, view)
        self._routes = {m.slot: world.ranks[m.rank, m.incarnation] for m in view.members}
        chunks = self.buffer.rail_chunks(0)
        epoch = make_epoch(view, chunks, world.shape.receive_capacity, world.shape.first_sequence)
        self.core.begin_epoch(epoch, world.clock.now)
        self.buffer.alone = len(view.members) == 1
        for other in self._routes.values():
            if other.state == "outside" and other.rank in self.links and view.epoch > 1:
                self.links[other.rank].send(self, Envelope(admission={"view": view}))
        self._poll_soon()

    def _poll_soon(self):
        self.world.to_poll[self] = None

    def _poll_if_due(self, deadline_ns):
        if self._poll_at == deadline_ns:
            self._poll_at = None
            self._poll_soon()

    def _tick(self):
        if not self.awake(self._tick):
            return
        shape, status = self.world.shape, self.status()
        if self.weights is None and status.has_weights:
            self.weights = np.empty(shape.floats, np.float32)
            self.merger = _native.Merger(self.buffer, [])
            self.merger.take(self.weights)
        limit_ns = shape.timeout_s * SECOND
        silent_s = {self._routes[link.slot].rank: link.silent_ns / SECOND for link in status.links}
        self.tell(self.membership.tick, silent_s)
        if self.leaving_since and self.state == "running":
            self._hand_over(self.world.clock.now > self.leaving_since + limit_ns)
        self.world.clock.after(shape.tick_ns, self._tick)

    def _hand_over(self, overdue):
        if self._retired and (overdue or self.status().drained):
            self.world.checker.note_departure(self, confirmed=not overdue)
            self.stop("left", "it left.")
        elif overdue or self.is_settled():
            self.core.retire()
            self._retired = True
