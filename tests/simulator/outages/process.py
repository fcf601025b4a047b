"""One simulated process. It joins the real parts up as `cluster.cluster` and `sync.job` do."""

from ibsync.cluster.control_pb2 import Envelope, JoinRequest, Presence
from ibsync.cluster.membership import protocol
from ibsync.cluster.rendezvous import formation
from ibsync.cluster.rendezvous.duplicates import DuplicateCheck
from ibsync.cluster.rendezvous.formation import NoAnswer, Search
from ibsync.cluster.rendezvous.presence import PAUSE_S
from ibsync.cluster.rendezvous.requests import make_member
from simulator.outages.machines import PORT, End

TIMEOUT_S = 2.0
TICK_S = 0.6
OPENING_TIMEOUT_S = 8.0
REFUSED, SILENT = NoAnswer("refused", is_gone=True), NoAnswer("no answer")
BUSY = NoAnswer("it says nothing", is_busy=True)


class Process:
    """Its state is "waiting", "forming", "member" or "halted", in any order, and at last "dead"."""

    def __init__(self, world, machine, number, contact=None):
        self.world, self.network, self.machine = world, world.network, machine
        self.own = JoinRequest(process=number, host=machine.host, port=PORT, fixed_port=True)
        self.own.command_digest = b"one command"
        self.progress = machine.checkpoint
        self.ends = []
        self._hints = [(contact.host, PORT)] if contact else []
        self.is_frozen = False
        machine.process = self
        self._wait()
        self.network.after(self.network.random.random() * PAUSE_S, self._tick)

    def __repr__(self):
        return f"process {self.own.process} on {self.machine.host}"

    @property
    def view(self):
        return self.membership.view

    def reads(self, end):
        """Until a job has started, calls on the port wait."""
        return not self.is_frozen and (self.state != "forming" or end.rank is not None)

    def die(self, reason=""):
        """With a reason it leaves cleanly."""
        for end in list(self.ends):
            if reason and self.state == "member" and end.rank is not None:
                end.send(self.membership.last_message(end.rank, reason))
            end.close()
        self.state, self.machine.process = "dead", None
        self.world.has_changed = True

    def receive(self, end, envelope):
        if envelope is None:
            end.close()
        if self.state == "waiting":
            self._receive_while_waiting(end, envelope)
        elif self.state == "forming":
            self._receive_while_forming(end, envelope)
        elif self.state == "member":
            self._receive_as_member(end, envelope)

    def answer(self, caller, host):
        """Answer an inquiry."""
        if self.is_frozen or self.state in ("forming", "halted"):
            return BUSY
        if self.state == "member":
            leader = self.view.members[0]
            referral = {"host": leader.host, "port": PORT} if leader.rank != self.rank else None
            if caller:
                self._on_presence(caller)
            return Presence(
                process=self.own.process,
                description_digest=self._digest,
                port=PORT,
                generation=self.view.generation,
                epoch=self.view.epoch,
                referral=referral,
                command_digest=self.view.command_digest,
                founded_at=self.view.founded_at,
                is_steady=self.membership.settled and self._has_trained,
            )
        self._search.on_call(caller, host)
        presence = self._search.presence()
        if target := self._search.target:
            presence.referral.host, presence.referral.port = target
        return presence

    def call_lost_addresses(self):
        if self.state == "member" and not self.is_frozen and self.view.members[0].rank == self.rank:
            for address in self.view.lost:
                answer = self._inquire(address.host, self.answer(None, None))
                if isinstance(answer, Presence):
                    self._on_presence(answer)

    def _on_presence(self, other):
        if self._duplicates.must_give_way(self.answer(None, None), other, self.network.now):
            self.network.after(0, self._give_way)

    def _give_way(self):
        """It goes on as a restarted process does."""
        if self.state == "member":
            self.world.note(f"{self} gives way")
            for end in self.ends:
                if end.rank is not None:
                    end.send(Envelope(older_job={}))
            self.die()
            self.world.has_given_way = True
            self.world.start(self.machine)

    def _tick(self):
        if self.state == "dead":
            return
        self.network.after(TICK_S, self._tick)
        if self.is_frozen:
            return
        for end in list(self.ends):
            if end.is_open:
                end.keep_alive()
        if self.state == "waiting":
            self._ask_around()
        elif self.state == "member":
            self._watch_members()
        elif self.network.now > self._deadline:
            self._suspend()

    # While it waits.

    def _wait(self):
        world, own, machine = self.world, self.own, self.machine
        is_server = world.clients is not None and machine is world.network.machines[0]
        own.progress[:] = [self.progress]
        own.ClearField("clients"), own.ClearField("remembered")
        if is_server:
            own.place = 0
        if not formation.has_vote(own) and (is_server or world.peers):
            own.remembered.CopyFrom(machine.memory)
            if is_server:
                own.clients = world.clients
        given = world.peers or ([] if is_server else [(world.network.machines[0].host, PORT)])
        hints, now = [*self._hints, *formation.addresses_of(machine.memory)], self.network.now
        self._search = Search(own, given, hints, now, among_peers=bool(world.peers), heals=True)
        self._digest = self._search.presence().description_digest
        self.state, self.membership, self.job = "waiting", None, None
        self._others, self._asking, self._target, self._has_trained = {}, None, None, False

    def _inquire(self, host, presence):
        machine = self.network.by_host[host]
        if not self.machine.reaches(machine):
            return SILENT
        return machine.process.answer(presence, self.machine.host) if machine.process else REFUSED

    def _ask_around(self):
        search = self._search
        for address in list(search.answers):
            is_due = self.network.random.random() < 0.8
            if is_due and search.should_ask(address, self._others.values()):
                search.on_answer(address, self._inquire(address[0], search.presence(address)))
        if self._target and self._inquire(self._target[0], search.presence()) is BUSY:
            search.on_answer(self._target, BUSY)
        self._follow_search()

    def _follow_search(self):
        search = self._search
        obstacle = search.obstacle(list(self._others.values()), self.network.now)
        if search.target != self._target:
            self._target, self._asking = search.target, None
            for end in [end for end in self.ends if search.target or end not in self._others]:
                self._others.pop(end, None)
                end.close()
            if search.target:
                self._send_request(self.network.by_host[search.target[0]].process)
        elif obstacle is None:
            self._form_job()

    def _send_request(self, callee):
        if callee and self.machine.reaches(callee.machine):
            self._asking = End.connect(self.network, self, callee)
            self._asking.send(Envelope(join_request=self.own))
        else:
            self._forget_target()

    def _forget_target(self):
        target, self._target, self._asking = self._target, None, None
        self._search.on_answer(target, None)

    def _receive_while_waiting(self, end, envelope):
        if envelope is None or (end is self._asking and not envelope.HasField("admission")):
            end.close()
            self._others.pop(end, None)
            if end is self._asking:
                self._forget_target()
        elif end is self._asking:
            self._take_admission(end, envelope.admission)
        elif envelope.HasField("join_request") and self._search.takes(envelope.join_request):
            for earlier, each in list(self._others.items()):
                if each.process == envelope.join_request.process:
                    del self._others[earlier]
                    earlier.close()
            self._others[end] = envelope.join_request
            self._follow_search()
        else:
            end.close()

    def _form_job(self):
        group = formation.in_order(self.own, list(self._others.values()))
        members = [make_member(rank, rank, each.host, each) for rank, each in enumerate(group)]
        view = formation.first_view(group, members, round(self.network.now * 1e9))
        self.job = self.world.note_forming(self, group)
        for end, request in self._others.items():
            end.rank = group.index(request)
            admission = {"job": {"id": self.job}, "view": view, "rank": end.rank}
            end.send(Envelope(admission=admission))
        self._awaited = set(self._others)
        self._begin_forming(0, view)
        if not self._awaited:
            self._become_member()

    def _take_admission(self, end, admission):
        self.job, end.rank = admission.job.id, admission.view.members[0].rank
        self._begin_forming(admission.rank, admission.view)
        if formation.must_remember(admission):
            self.machine.memory = admission.view
        if admission.view.epoch > 1:
            self._become_member()
        else:
            end.send(Envelope(payload=b"endpoint"))

    # While its job forms.

    def _begin_forming(self, rank, view):
        self.state, self.rank = "forming", rank
        self.membership = protocol.Membership(rank, view, TIMEOUT_S, self.network.now)
        self._deadline = self.network.now + OPENING_TIMEOUT_S

    def _receive_while_forming(self, end, envelope):
        if envelope is None:
            if end.rank is not None:
                self._suspend()
        elif self.rank:
            self._become_member()
        else:
            self._awaited.discard(end)
            if not self._awaited:
                for each in self._others:
                    each.send(Envelope(payload=b"endpoints"))
                self._become_member()

    # As a member.

    def _become_member(self):
        self.state, self._joiners, self._duplicates = "member", {}, DuplicateCheck()
        self.membership = protocol.Membership(self.rank, self.view, TIMEOUT_S, self.network.now)
        self._install(self.view)

    def _install(self, view):
        self._fellows = {
            each.rank: self.world.processes[each.process]
            for each in view.members
            if each.rank != self.rank
        }
        self._heard_at = dict.fromkeys(self._fellows, self.network.now)
        self.place = self.job, view.epoch
        self.machine.memory = view
        for rank in self._joiners.keys() & self._fellows.keys():
            admission = {"job": {"id": self.job}, "view": view, "rank": rank}
            self._joiners[rank].send(Envelope(admission=admission))
        self._joiners = {}
        self.world.note_view(self)

    def can_train(self):
        """Whether every member of its view is in that view."""
        return self.state == "member" and all(
            each.state == "member" and each.place == self.place for each in self._fellows.values()
        )

    def _watch_members(self):
        now = self.network.now
        for rank, each in self._fellows.items():
            is_there = each.job == self.job and each.state != "dead" and not each.is_frozen
            if is_there and self.machine.reaches(each.machine):
                self._heard_at[rank] = now
        if self.can_train():
            self._has_trained = True
            self.progress = 1 + max([self.progress, *(e.progress for e in self._fellows.values())])
            if self.view.members[0].rank == self.rank:
                self.machine.checkpoint = self.progress
        self.call_lost_addresses()
        self._tell(self.membership.tick, {rank: now - at for rank, at in self._heard_at.items()})

    def _receive_as_member(self, end, envelope):
        if end.rank is not None and envelope is None:
            self._disconnect(end.rank)
            self._tell(self.membership.connection_lost, end.rank, "it closed its connection.")
        elif end.rank is not None and envelope.HasField("older_job"):
            self._give_way()
        elif end.rank is not None:
            self._tell(self.membership.receive, end.rank, envelope)
        elif envelope and envelope.HasField("join_request"):
            self._take_request(end, envelope.join_request)
        elif envelope and (envelope.greeting.job, envelope.greeting.callee) == (
            self.job,
            self.rank,
        ):
            end.rank = envelope.greeting.rank
        else:
            end.close()

    def _take_request(self, end, request):
        view, newcomer = self.view, end.other.owner.machine
        if view.members[0].rank != self.rank:
            end.close()
            return
        earlier = [each.rank for each in view.members if each.process == request.process]
        for rank in earlier:
            self._disconnect(rank)
            self._tell(self.membership.connection_lost, rank, "it asks to join again.")
        is_proved = all(newcomer.reaches(each.machine) for each in self._fellows.values())
        if self._has_trained and not earlier and self.membership.settled and is_proved:
            end.rank, self._joiners[view.next_rank] = view.next_rank, end
            self._tell(self.membership.admit, make_member(end.rank, 0, request.host, request))
        else:
            end.close()

    def _tell(self, event, *arguments):
        if self.state != "member":
            return
        membership = self.membership
        event(*arguments, self.network.now)
        while membership.actions and self.state == "member":
            match membership.actions.pop(0):
                case protocol.Send(member, envelope):
                    if envelope.HasField("acceptance"):
                        self.machine.memory = formation.with_joiners(self.view, membership.accepted)
                    self._end_to(member).send(envelope)
                case protocol.Disconnect(rank, envelope):
                    self._disconnect(rank, envelope)
                case protocol.Probe(member):
                    self._probe(membership, member, self.network.now + protocol.PROBE_S)
                case protocol.Install(view):
                    self._install(view)
                case protocol.Halt(reason):
                    self.world.note(f"{self} halts: {reason}")
                    self.state, self.world.has_changed = "halted", True
                    self._deadline = self.network.now + self.network.random.choice((0, 0, 0, 3))

    def _end_to(self, member):
        if end := next((end for end in self.ends if end.rank == member.rank), None):
            return end
        callee = self.world.processes[member.process]
        end = End.connect(self.network, self, callee)
        end.rank = member.rank
        end.send(Envelope(greeting={"job": self.job, "rank": self.rank, "callee": member.rank}))
        if callee.state == "dead":
            end.other.close()
        return end

    def _disconnect(self, rank, last=None):
        for end in [end for end in self.ends if end.rank == rank]:
            if last:
                end.send(last)
            end.close()

    def _probe(self, membership, member, deadline):
        if self.membership is membership and self.state == "member" and self.network.now < deadline:
            self.network.after(0.01, self._end_probe, membership, member, deadline)

    def _end_probe(self, membership, member, deadline):
        machine = self.network.by_host[member.host]
        if self.is_frozen or self.membership is not membership:
            return
        if self.machine.reaches(machine) and self.world.refuses(machine, member):
            self._tell(membership.refused, member.rank)
        else:
            self.network.after(0.5, self._probe, membership, member, deadline)

    def _suspend(self):
        self.world.note(f"{self} is suspended")
        for end in list(self.ends):
            if self.state == "halted" and end.rank is not None:
                last = self.membership.last_message(end.rank, "it was cut off.")
                if not last.HasField("departure"):
                    end.send(last)
            end.close()
        views = [self.view, *self.membership.accepted]
        self.own.vote.CopyFrom(formation.next_vote(self.own.vote, views, self._has_trained))
        self._wait()
