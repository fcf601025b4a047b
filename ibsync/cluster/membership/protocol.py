"""Who is in the job. This logic does no I/O: it takes events and the time, and lists actions.

The rules:

- The lowest rank that has not been given up leads. Giving a rank up is never undone.
- The leader proposes each new view, and commits it once every old member in it has accepted.
- A view needs a quorum: over half of the last agreed members, or exactly half with the lowest
  rank among them. Ranks that left cleanly, or whose machine refuses a connection, are not counted.
- A refusal is believed only until some member has been silent for the timeout. After that the rank
  may have gone on without us, alone or with that member, before it exited.
- So ports are tried early: a rank's when it is given up, and those of quiet ranks by whoever would
  lead without them.
- A leader may die between committing a view and telling everyone. So a new leader also needs a
  quorum of every proposal that it accepted and has not seen committed. No view that includes it
  can have been committed without its acceptance, so it need ask nobody for their history.
- A rank that halts may keep its vote for a new job (`rendezvous/formation.py`). It then sends no
  departure and never refuses a connection, so that it is always counted.
- A view needs a member that the listed ranks remember, as they ask no other before they form a job.
  They remember each view that they install, and the joiners of each that they accept.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from ibsync.cluster.control_pb2 import Address, Envelope, Member, Suspicion, View

GATHER_S = 0.5  # The leader waits this long for other ranks' complaints, to see who is at fault.
VERDICT_S = 2.0  # A rank waits this long for the leader to act on a complaint about the leader.
PROBE_S = 3.0  # How long a rank's machine has to refuse a connection.
QUIET_TIMEOUTS = 1 / 3  # After this much silence, a rank's port is tried.
STALL_TIMEOUTS = 6  # A rank whose engine answers may hold up a change for this many timeouts.
MAX_LOST = 64  # How many addresses of former members a view keeps.


@dataclass(frozen=True)
class Send:
    """Send a message, connecting first if need be. Report a failure with `connection_lost`."""

    to: Member
    envelope: Envelope


@dataclass(frozen=True)
class Disconnect:
    """Close any connection to a rank, with this last word."""

    rank: int
    envelope: Envelope


@dataclass(frozen=True)
class Probe:
    """Try a rank's port for `PROBE_S`, and call `refused` if its process is no longer there."""

    member: Member


@dataclass(frozen=True)
class Install:
    """Begin to use a view."""

    view: View


@dataclass(frozen=True)
class Halt:
    """Stop, since this rank cannot go on safely."""

    reason: str


Action = Send | Disconnect | Probe | Install | Halt


def has_quorum(side: set[int], members: Iterable[int], uncounted: set[int]) -> bool:
    counted = set(members) - uncounted
    present = counted & side
    return 2 * len(present) > len(counted) or (
        2 * len(present) == len(counted) and min(counted, default=None) in present
    )


def lost_addresses(before: View, members: Iterable[Member]) -> list[Address]:
    """Where a rank that a view or an earlier one had may come back, but for these members."""
    addresses = [(each.host, each.port) for each in before.lost]
    addresses += [(each.host, each.port) for each in before.members if each.fixed_port]
    present = {(each.host, each.port) for each in members}
    lost = [each for each in dict.fromkeys(addresses) if each not in present]
    return [Address(host=host, port=port) for host, port in lost[-MAX_LOST:]]


def is_remembered(view: View, member: Member) -> bool:
    """Whether the listed ranks would ask this one. Those of a launcher are never restarted."""
    return not (view.command_digest and view.remembered) or any(
        each.process == member.process or (each.host, each.port) == (member.host, member.port)
        for each in view.remembered
    )


def remembered_members(before: View, members: Collection[Member], is_told: bool) -> list[Member]:
    """A new view's `remembered`. It `is_told` if a listed rank learns of it before it holds."""
    if not any(each.listed for each in members):
        return list(before.remembered)
    known = (each for each in members if is_told or each.listed or is_remembered(before, each))
    return [Member(host=each.host, port=each.port, process=each.process) for each in known]


class Membership:
    """One rank's state in the membership protocol."""

    def __init__(self, rank: int, view: View, timeout_s: float, now: float) -> None:
        self.rank = rank
        self.view = view
        self.actions: list[Action] = []
        self._timeout_s = timeout_s
        self._halted = False
        self._accepted: list[View] = []  # Others' proposals since `view`.
        self._offered: dict[int, View] = {}  # Proposals not yet accepted, by proposer.
        self._proposal: View | None = None  # Our own.
        self._awaited: set[int] = set()
        self._last_epoch = view.epoch
        self._joiners: list[Member] = []
        self._given_up: dict[int, str] = {}
        self._uncounted: set[int] = set()
        self._probed_at: dict[int, float] = {}
        self._estranged: set[int] = set()  # They may have gone on without us before they exited.
        self._complaints: dict[int, set[int]] = {}
        self._complaints_since: float | None = None
        self._silent_since: dict[int, float] = {}
        self._told: tuple[int, Suspicion] | None = None
        self._changed_at = self._ticked_at = now
        self._woke_at = float("-inf")

    @property
    def leader(self) -> int:
        return min(self._alive())

    @property
    def settled(self) -> bool:
        """Whether `view` is current, as far as this rank knows."""
        changing = self._accepted or self._joiners or self._proposal
        return not changing and self._alive().keys() == _ranks(self.view)

    @property
    def accepted(self) -> list[View]:
        """The proposals that may have been committed without this rank's knowing."""
        return list(self._accepted)

    def receive(self, sender: int, envelope: Envelope, now: float) -> None:
        kind = envelope.WhichOneof("body")
        if sender in self._given_up:
            self._disconnect(sender)
        elif kind == "proposal":
            self._offered[sender] = envelope.proposal
        elif kind == "acceptance":
            if self._proposal and envelope.acceptance == self._proposal.epoch:
                self._awaited.discard(sender)
        elif kind == "commit":
            if envelope.commit.epoch > self.view.epoch:
                self._install(envelope.commit)
        elif kind == "suspicion":
            self._complaints[sender] = set(envelope.suspicion.silent)
            if self.leader == self.rank:
                for rank, reason in envelope.suspicion.given_up.items():
                    self._give_up(rank, reason, now)
        elif kind == "departure":
            self._uncounted.add(sender)
            self._give_up(sender, envelope.departure, now)
        elif kind == "expulsion" and sender == self.leader:
            self._halt(f"The job went on without this rank: {envelope.expulsion}")
        elif kind == "expulsion":
            self._estranged.add(sender)
            self._give_up(sender, "it took this rank for dead.", now)
        self._advance(now)

    def connection_lost(self, rank: int, reason: str, now: float) -> None:
        if self.leader in (rank, self.rank):  # No other link is needed.
            self._give_up(rank, reason, now)
        self._offered.pop(rank, None)
        self._advance(now)

    def refused(self, rank: int, now: float) -> None:
        # After a freeze of our own, the others may have finished the job without us and exited.
        rested = not self._just_woke(now) and self._ticked_at >= self._woke_at + self._timeout_s
        if rested and not (self._estranged | self._silent_since.keys()) & self._known().keys():
            self._uncounted.add(rank)
        self._advance(now)

    def tick(self, silent_s: Mapping[int, float], now: float) -> None:
        """Advance the time. Call it often, with how long each rank has been silent."""
        if self._just_woke(now):
            silent_s = {}
        self._ticked_at = now
        quiet = {rank for rank, s in silent_s.items() if s > QUIET_TIMEOUTS * self._timeout_s}
        self._silent_since = {
            rank: self._silent_since.get(rank, now)
            for rank in quiet
            if silent_s[rank] > self._timeout_s
        }
        if quiet and min(self._alive().keys() - quiet) == self.rank:
            self._probe(quiet, now)
        self._advance(now)

    def admit(self, member: Member, now: float) -> None:
        """On the leader: bring a rank in with the next view."""
        self._joiners.append(member)
        self._advance(now)

    def last_message(self, rank: int, reason: str) -> Envelope:
        """What to tell a rank on leaving. One that the job has left behind must not go on."""
        if rank in self._given_up and any(
            rank not in _ranks(view) for view in (self.view, *self._accepted)
        ):
            return Envelope(expulsion=self._given_up[rank])
        return Envelope(departure=reason)

    def _just_woke(self, now: float) -> bool:
        if now - self._ticked_at > 0.75 * self._timeout_s:
            self._woke_at = now
        return now < self._woke_at + self._timeout_s

    def _probe(self, ranks: set[int], now: float) -> None:
        known = self._known()
        doubtful = (ranks & known.keys()) - self._uncounted - self._estranged
        for rank in sorted(doubtful - self._silent_since.keys()):
            if now > self._probed_at.get(rank, float("-inf")) + PROBE_S:
                self._probed_at[rank] = now
                self.actions.append(Probe(known[rank]))

    def _known(self) -> dict[int, Member]:
        members = [member for view in (self.view, *self._accepted) for member in view.members]
        return {member.rank: member for member in members + self._joiners}

    def _alive(self) -> dict[int, Member]:
        return {rank: each for rank, each in self._known().items() if rank not in self._given_up}

    def _give_up(self, rank: int, reason: str, now: float) -> None:
        if rank != self.rank and rank in self._alive():
            self._given_up[rank] = reason
            self._changed_at = now
            if rank in self._silent_since:
                self._estranged.add(rank)
            self._probe({rank}, now)

    def _disconnect(self, rank: int) -> None:
        self.actions.append(Disconnect(rank, Envelope(expulsion=self._given_up[rank])))

    def _halt(self, reason: str) -> None:
        if not self._halted:
            self.actions.append(Halt(reason))
        self._halted = True

    def _advance(self, now: float) -> None:
        while not self._halted and self.leader != self.rank:
            leader = self.leader
            if now < self._silent_since.get(leader, now) + VERDICT_S:
                self._follow(leader, now)
                return
            self._give_up(leader, self._silence(), now)
            self._disconnect(leader)
        if not self._halted:
            self._judge_complaints(now)
        if not self._halted and not self.settled:
            self._lead(now)

    def _silence(self) -> str:
        return f"it was silent for {self._timeout_s:g} s."

    def _follow(self, leader: int, now: float) -> None:
        if proposal := self._offered.pop(leader, None):
            self._accepted.append(proposal)
            self._last_epoch = max(self._last_epoch, proposal.epoch)
            self._changed_at = now
            for rank in self._alive().keys() - _ranks(proposal):
                self._give_up(rank, proposal.departures.get(rank, "it never got in."), now)
                self._disconnect(rank)
            if not _ranks(proposal) & self._given_up.keys():
                self.actions.append(
                    Send(self._known()[leader], Envelope(acceptance=proposal.epoch))
                )
        alive, known = self._alive(), self._known()
        suspicion = Suspicion(
            silent=sorted(self._silent_since.keys() & alive.keys()),
            given_up={rank: why for rank, why in self._given_up.items() if rank in known},
        )
        if (leader, suspicion) != (self._told or (leader, Suspicion())):
            self._told = leader, suspicion
            self.actions.append(Send(alive[leader], Envelope(suspicion=suspicion)))
        # Twice as long as the leader waits for a rank that is holding things up.
        if not self.settled and now > self._changed_at + 2 * STALL_TIMEOUTS * self._timeout_s:
            self._halt(f"Rank {leader} should have taken the job on, but has not answered.")

    def _judge_complaints(self, now: float) -> None:
        """Give up as few ranks as it takes for all the rest to hear each other."""
        alive = self._alive().keys()
        complaints = {**self._complaints, self.rank: set(self._silent_since)}
        cuts = {frozenset((a, b)) for a in complaints for b in complaints[a] if a != b}
        cuts = {cut for cut in cuts if cut <= alive}
        if not cuts or self._complaints_since is None:
            self._complaints_since = now if cuts else None
            return
        if now < self._complaints_since + GATHER_S:
            return
        mute = [rank for rank in self._silent_since if not complaints.get(rank)]
        while cuts:
            blame = Counter(rank for cut in cuts for rank in cut)
            culprit = mute.pop() if mute else max(blame, key=lambda rank: (blame[rank], rank))
            if culprit == self.rank:
                self._halt("Datagrams no longer pass between this rank and the others.")
                return
            self._give_up(culprit, self._silence(), now)
            cuts = {cut for cut in cuts if culprit not in cut}
        self._complaints_since = None

    def _lead(self, now: float) -> None:
        waited_timeouts = (now - self._changed_at) / self._timeout_s
        for rank in self._awaited if self._proposal and waited_timeouts > 1 else ():
            # No engine of ours listens for a rank that an earlier leader was letting in.
            if waited_timeouts > STALL_TIMEOUTS or rank not in _ranks(self.view):
                self._give_up(rank, "it did not answer a change of members.", now)
        alive, known = self._alive(), self._known()
        # Joiners have agreed to nothing yet, so they do not help to make a quorum.
        voters = alive.keys() - {joiner.rank for joiner in self._joiners}
        views = (self.view, *self._accepted)
        if not all(has_quorum(voters, _ranks(view), self._uncounted) for view in views):
            lost = sorted(known.keys() - alive.keys() - self._uncounted)
            self._probe(set(lost), now)
            # Only refusals could still make a quorum, and after a silence none is believed.
            if self._estranged & known.keys() or now > self._changed_at + PROBE_S:
                causes = " ".join(f"Rank {rank}: {self._given_up[rank]}" for rank in lost)
                self._halt(
                    f"Too few ranks can be reached to go on safely ({len(voters)} of "
                    f"{len(voters) + len(lost)}), as the others may still be running. {causes}"
                )
            return
        if not any(is_remembered(self.view, alive[rank]) for rank in voters):
            self._halt(
                "All ranks that the server or the listed peers know of have gone, so those could "
                "start a second job. Start them again."
            )
            return
        others = [alive[rank] for rank in sorted(voters - {self.rank})]
        if not self._proposal or _ranks(self._proposal) != alive.keys():
            self._last_epoch += 1
            self._proposal = View(
                epoch=self._last_epoch,
                members=[alive[rank] for rank in sorted(alive)],
                next_rank=max(max(known) + 1, *(view.next_rank for view in views)),
                departures={rank: self._given_up[rank] for rank in known.keys() - alive.keys()},
                lost=lost_addresses(self.view, alive.values()),
                generation=self.view.generation,
                founders=self.view.founders,
                command_digest=self.view.command_digest,
                founded_at=self.view.founded_at,
                remembered=remembered_members(
                    self.view, alive.values(), any(alive[rank].listed for rank in voters)
                ),
            )
            self._awaited = voters - {self.rank}
            self._changed_at = now
            for rank in self._proposal.departures:
                self._disconnect(rank)
            self.actions += [Send(each, Envelope(proposal=self._proposal)) for each in others]
        if not self._awaited:
            self.actions += [Send(each, Envelope(commit=self._proposal)) for each in others]
            self._install(self._proposal)

    def _install(self, view: View) -> None:
        self.view = view
        self._accepted, self._joiners, self._proposal = [], [], None
        self._last_epoch = max(self._last_epoch, view.epoch)
        # The engines start their links afresh, and so does the count of silence.
        self._complaints, self._silent_since, self._told = {}, {}, None
        self._probed_at = {}
        self.actions.append(Install(view))


def _ranks(view: View) -> set[int]:
    return {member.rank for member in view.members}
