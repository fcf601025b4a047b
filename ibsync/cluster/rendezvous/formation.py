"""When ranks may form a job, and which leads it. This logic does no I/O.

A waiting rank asks every address that it knows, and sends its request to one rank at a time:

- To the leader of a running job, if any address has told of one.
- Or else to the waiting rank with the highest progress, which will be rank 0. It takes the requests
  of the others, and forms a job from them by one of two rules.

By quorum. The ranks have lost a job, and are a quorum of the latest view that any of them has
installed, and of every later one that any has accepted. No member goes uncounted here, and a rank
that keeps its vote is always counted by the job that it has lost. So that job cannot go on too.
A restarted process is in no view, and so has no vote.

By completeness. Every listed peer is there, or the server and its number of clients. Each member of
the latest view that any of them knows is there too, or its machine says that it has gone. Silence
is never taken for absence.

The listed ranks know only of the members that they remember. So a job goes on, or forms without
them, only by a quorum that has one of those.

A rank with a list of peers heeds only a job that was founded with that list, or that it has been
in, or that has a member at a listed address.

A rank accepts a job's first view before it answers rank 0, and that job starts only when all have
answered. So a job that may have started is in the vote of each of its ranks.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ibsync.cluster.control_pb2 import Admission, JoinRequest, Member, Presence, View, Vote
from ibsync.cluster.membership.protocol import (
    has_quorum,
    is_remembered,
    lost_addresses,
    remembered_members,
)
from ibsync.cluster.tcp.connection import format_address
from ibsync.config.launch import MAX_RANKS
from ibsync.errors import InputError

GRACE_S = 1.5  # A quorum waits this long for the other ranks, which may be further on.
CALL_WAIT_S = 0.5  # A rank that needs no other waits this long for a running job's call.
LONG_CALL_WAIT_S = 2.0  # And this long if it remembers a job that has not ended.

_MAX_ADDRESSES = 2 * MAX_RANKS
_MAX_NAMED = 8

HostPort = tuple[str, int]


@dataclass(frozen=True)
class NoAnswer:
    """Why an address has not answered as a rank of this job."""

    reason: str
    is_gone: bool = False  # Its machine says that no such rank is there.
    is_busy: bool = False  # A process has the port, but is frozen or between two jobs.


@dataclass(frozen=True)
class Obstacle:
    """What keeps a job from forming."""

    awaited: str  # Ends "Waiting for".
    remark: str = ""  # For the log.
    advice: str = ""  # For the log, and for the error at the deadline.


def digest_of(request: JoinRequest) -> bytes:
    """The same for ranks that can be in one job."""
    return hashlib.sha256(repr(sorted(request.description.items())).encode()).digest()[:16]


def has_vote(request: JoinRequest) -> bool:
    return request.vote.HasField("installed")


def outline(view: View) -> View:
    """A view with only what it takes to find its members, and to count them."""
    short = View(generation=view.generation, epoch=view.epoch, founders=view.founders)
    short.command_digest, short.founded_at = view.command_digest, view.founded_at
    short.lost.extend(view.lost)
    short.remembered.extend(view.remembered)
    for each in view.members:
        member = short.members.add(host=each.host, port=each.port, process=each.process)
        member.fixed_port, member.listed = each.fixed_port, each.listed
    return short


def with_joiners(view: View, accepted: Iterable[View]) -> View:
    """What a member is to remember, since the proposals that it has accepted may come to hold."""
    members = {each.process: each for other in (view, *accepted) for each in other.members}
    whole = outline(view)
    whole.members.extend(list(members.values())[len(view.members) :])
    return whole


def must_remember(admission: Admission) -> bool:
    """Whether a rank must remember a first view before it answers rank 0, who then starts it."""
    view = admission.view
    is_listed = {each.rank: each.listed for each in view.members}
    if view.epoch != 1 or not admission.rank:
        return False
    return is_listed[admission.rank] and not all(is_listed.values())


def next_vote(vote: Vote, views: Sequence[View], has_trained: bool) -> Vote:
    """A rank's vote after a job, given its last view of that job and what it accepted since."""
    outlines = [outline(view) for view in views]
    if has_trained:
        return Vote(installed=outlines[0], accepted=outlines[1:])
    latest = {tuple(_processes(view)): view for view in (*vote.accepted, *outlines)}
    installed = vote.installed if vote.HasField("installed") else None
    return Vote(installed=installed, accepted=latest.values())


def first_view(group: Sequence[JoinRequest], members: Sequence[Member], now_ns: int) -> View:
    """The view of a job that these ranks form, at this time of the wall clock."""
    known = [view for each in group for view in (*_views(each), *each.vote.accepted)]
    latest = _latest_view(group)
    voted = _views_that_need_a_quorum(group)
    by_quorum = _is_quorum({each.process for each in group}, voted)
    return View(
        epoch=1,
        members=members,
        next_rank=len(members),
        lost=lost_addresses(latest, members),
        generation=1 + max((view.generation for view in known), default=0),
        founders=latest.founders if voted else len(members),
        command_digest=(voted[0] if voted else min(group, key=_place)).command_digest,
        founded_at=voted[0].founded_at if by_quorum else now_ns,
        remembered=remembered_members(latest, members, is_told=True),
    )


def in_order(own: JoinRequest, others: Sequence[JoinRequest]) -> list[JoinRequest]:
    """A new job's ranks: as a launcher or the list of peers has them, or else as they came."""
    if not all(each.HasField("rank") for each in (own, *others)):
        return [own, *sorted(others, key=_place)]
    wishes = sorted(each.rank for each in others)
    if wishes != list(range(1, len(others) + 1)) and not any(map(has_vote, (own, *others))):
        raise InputError(
            f"The clients say that they are ranks {wishes}, and should be 1 to {len(others)}. "
            "If two jobs share this port, give each its own."
        )
    return [own, *sorted(others, key=lambda each: each.rank)]


class Search:
    """What a waiting rank has heard from the addresses that it knows, and what it should do.

    `given` has the listed peers, or the server's address, or nothing on the server. `hints` are
    other addresses at which the job may be. A rank that `heals` may have been in a job before.
    """

    def __init__(
        self,
        own: JoinRequest,
        given: Sequence[HostPort],
        hints: Iterable[HostPort],
        now: float,
        *,
        among_peers: bool,
        heals: bool,
    ) -> None:
        self.own = own
        self.target: HostPort | None = None  # Where this rank's request belongs.
        self.answers: dict[HostPort, Presence | NoAnswer | None] = dict.fromkeys((*given, *hints))
        self._places = {address: place for place, address in enumerate(given)}
        self._among_peers, self._digest = among_peers, digest_of(own)
        self.heals = heals
        # Until then a running job may be about to call.
        self.earliest = now + heals * (LONG_CALL_WAIT_S if own.remembered.members else CALL_WAIT_S)
        self._commands = {each.command_digest for each in (own, *_views(own))} - {b""}
        self._quorum_since: float | None = None
        self._add_addresses(own)

    @property
    def has_heard_of_job(self) -> bool:
        return any(isinstance(each, Presence) and each.generation for each in self.answers.values())

    def presence(self, callee: HostPort | None = None) -> Presence:
        own = self.own
        return Presence(
            process=own.process,
            description_digest=self._digest,
            port=own.port,
            command_digest=own.vote.installed.command_digest,
            progress=own.progress,
            place=own.place if own.HasField("place") else None,
            callee_place=self._places.get(callee) if callee and self._among_peers else None,
        )

    def takes(self, request: JoinRequest) -> bool:
        """Whether to hold another rank's request. If so, the addresses that it knows are asked."""
        if self.target or self._yields_to(request):
            return False
        self._add_addresses(request)
        return True

    def on_call(self, caller: Presence, host: str) -> None:
        """Take note of a rank that has asked this one."""
        if caller.description_digest != self._digest:
            return
        if caller.HasField("callee_place") and self._among_peers:
            self.own.place = min(caller.callee_place, _place(self.own))
        if not self._heeds((host, caller.port), caller):
            return
        if caller.generation:
            self.on_answer((host, caller.port), caller)
        elif self._yields_to(caller):
            self._add((host, caller.port))

    def on_answer(self, address: HostPort, answer: Presence | NoAnswer | None) -> None:
        """Take what an address has said, or with None forget it."""
        if isinstance(answer, Presence) and answer.description_digest != self._digest:
            # Where the user has pointed, the request is sent to learn what differs.
            if has_vote(self.own) or address not in self._places:
                answer = NoAnswer("another job has its port", is_gone=True)
        elif isinstance(answer, Presence) and not self._heeds(address, answer):
            answer = NoAnswer("a job of other peers has its port", is_gone=True)
        elif isinstance(answer, Presence):
            if _is_of_a_job(answer):
                self._commands.add(answer.command_digest)
            self._check_listed_once(address, answer)
            if answer.HasField("referral"):
                self._add((answer.referral.host, answer.referral.port))
        self.answers[address] = answer
        self._choose_target()

    def should_ask(self, address: HostPort, others: Iterable[JoinRequest]) -> bool:
        """No need if a connection to the rank there will tell when it stops waiting."""
        answer = self.answers[address]
        if isinstance(answer, Presence) and not answer.generation:
            connected = (each.process for each in (self.own, *others))
            return address != self.target and answer.process not in connected
        return address != self.target

    def obstacle(self, others: Sequence[JoinRequest], now: float) -> Obstacle | None:
        """None if this rank may now form a job with these, whose requests it holds."""
        self._choose_target()
        quorum_since, self._quorum_since = self._quorum_since, None
        if self.target:
            return Obstacle(f"the rank at {format_address(*self.target)} to let this one in")
        if self.has_heard_of_job:
            return Obstacle("the leader of the running job to answer")
        self._fill_in_places(others)
        group = [self.own, *others]
        present = {each.process for each in group}
        views = _views_that_need_a_quorum(group)
        if _is_quorum(present, views):
            self._quorum_since = now if quorum_since is None else quorum_since
            absent = self._unaccounted(views[0].members, present)
            if absent and now < self._quorum_since + GRACE_S:
                return Obstacle(f"a moment longer for {self._describe(absent)}")
            return None
        obstacle = self._lack_of_ranks(group, present) or self._lack_of_news(group, present, now)
        if obstacle and views:
            members = views[0].members
            absent = [(each.host, each.port) for each in members if each.process not in present]
            back = f"{len(members) - len(absent)} of the job's {len(members)} ranks"
            if absent and _has_remembered(views[0], present):
                return Obstacle(f"{self._describe(absent)}, as {back} cannot go on by themselves")
        return obstacle

    def _heeds(self, address: HostPort, other: Presence) -> bool:
        """False for a member of a job that has nothing to do with this rank's list of peers."""
        if not (self._among_peers and _is_of_a_job(other)):
            return True
        return address in self._places or other.command_digest in self._commands

    def _fill_in_places(self, requests: Sequence[JoinRequest]) -> None:
        """A peer may send its request before it knows its place. Its answers tell it later."""
        places = {
            each.process: each.place
            for each in self.answers.values()
            if isinstance(each, Presence) and each.HasField("place")
        }
        for request in requests:
            if request.process in places and not request.HasField("place"):
                request.place = places[request.process]

    def _lack_of_ranks(self, group: Sequence[JoinRequest], present: set[int]) -> Obstacle | None:
        if self._among_peers:
            absent = [each for each in self._places if self._process_at(each) not in present]
            remark = "A job forms only when every listed peer has been started."
            return Obstacle(self._describe(absent), remark) if absent else None
        latest = _latest_view(group)
        needed = next((1 + each.clients for each in group if each.HasField("clients")), 0)
        if not needed and (voted := _views_that_need_a_quorum(group)):
            # The server may have gone on without these ranks, and forgotten them.
            has_server = any(each.HasField("place") for each in group)  # It may have a vote too.
            if voted[0].command_digest and not has_server:
                return Obstacle("the server, which may know of none of the ranks that are left")
            needed = max(latest.founders, len(latest.members))
        if not needed:
            server = self._describe(list(self._places))
            return Obstacle(f"the server at {server}", "Trying again until it answers.")
        return (
            Obstacle(f"{needed - len(group)} more of {needed} ranks")
            if len(group) < needed
            else None
        )

    def _lack_of_news(
        self, group: Sequence[JoinRequest], present: set[int], now: float
    ) -> Obstacle | None:
        """What leaves it open whether an earlier job still runs."""
        latest = _latest_view(group)
        # A job that the listed ranks have founded since need not have the higher generation.
        views = [latest, *(v for e in group if (v := e.remembered).founded_at != latest.founded_at)]
        # A listed peer or the server may have come back at another address.
        has_listed = self._among_peers or any(each.HasField("clients") for each in group)
        members = [m for view in views for m in view.members if not (m.listed and has_listed)]
        if absent := self._unaccounted(members, present):
            return Obstacle(
                f"{self._describe(absent)}, where an earlier job may still run",
                advice="If that job has ended, delete {memory}.",
            )
        if len(group) == 1 and now < self.earliest:
            return Obstacle("a moment, in case a running job calls")
        return None

    def _unaccounted(self, members: Iterable[Member], present: set[int]) -> list[HostPort]:
        """The addresses of the members that are not here, and not known to have gone."""
        addresses = [(each.host, each.port) for each in members if each.process not in present]
        return [
            address
            for address in addresses
            if self._process_at(address) not in present
            and not (isinstance(answer := self.answers.get(address), NoAnswer) and answer.is_gone)
        ]

    def _choose_target(self) -> None:
        heard = {
            address: answer
            for address, answer in self.answers.items()
            if isinstance(answer, Presence) and answer.process != self.own.process
        }
        foreign = [each for each in heard if heard[each].description_digest != self._digest]
        ours = {address: answer for address, answer in heard.items() if address not in foreign}
        choices: dict[HostPort, tuple[Any, ...]]
        if any(answer.generation for answer in ours.values()):
            leaders = [a for a, each in ours.items() if each.generation and not each.referral.port]
            choices = {a: (-ours[a].founded_at, ours[a].generation, ours[a].epoch) for a in leaders}
        elif foreign:
            choices = {foreign[0]: ()}
        else:
            choices = {a: _precedence(each) for a, each in ours.items() if self._yields_to(each)}
        best = max(choices, key=choices.__getitem__, default=None)
        # One rank may answer at several addresses.
        if not (best and self.target in choices and choices[self.target] == choices[best]):
            self.target = best

    def _process_at(self, address: HostPort) -> int | None:
        answer = self.answers.get(address)
        return answer.process if isinstance(answer, Presence) else None

    def _yields_to(self, other: Presence | JoinRequest) -> bool:
        return _precedence(other) > _precedence(self.own)

    def _add_addresses(self, request: JoinRequest) -> None:
        for address in (each for view in _views(request) for each in addresses_of(view)):
            self._add(address)

    def _add(self, address: HostPort) -> None:
        if len(self.answers) < _MAX_ADDRESSES:
            self.answers.setdefault(address)

    def _check_listed_once(self, address: HostPort, answer: Presence) -> None:
        for other in self._places if address in self._places else ():
            if other != address and self._process_at(other) == answer.process:
                raise InputError(
                    f"The peers {format_address(*other)} and {format_address(*address)} are one "
                    "rank. List each once, and give each rank of one machine a port of its own."
                )

    def _describe(self, addresses: Sequence[HostPort]) -> str:
        names = [
            format_address(*each)
            + (
                f" ({answer.reason})"
                if isinstance(answer := self.answers.get(each), NoAnswer)
                else ""
            )
            for each in addresses[:_MAX_NAMED]
        ]
        more = len(addresses) - len(names)
        return ", ".join(names) + (f" and {more} more" if more else "")


def addresses_of(view: View) -> list[HostPort]:
    return [(each.host, each.port) for each in view.members] + [(e.host, e.port) for e in view.lost]


def _views(request: JoinRequest) -> tuple[View, View]:
    return request.vote.installed, request.remembered


def _age(view: View) -> tuple[int, int]:
    return view.generation, view.epoch


def _latest_view(group: Sequence[JoinRequest]) -> View:
    return max((view for each in group for view in _views(each)), key=_age)


def _views_that_need_a_quorum(group: Sequence[JoinRequest]) -> list[View]:
    """The latest installed view, and then the later ones. Empty if nobody has a vote."""
    installed = [each.vote.installed for each in group if has_vote(each)]
    if not installed:
        return []
    latest = max(installed, key=_age)
    return [latest, *(v for each in group for v in each.vote.accepted if _age(v) >= _age(latest))]


def _processes(view: View) -> list[int]:
    return [member.process for member in view.members]


def _has_quorum(view: View, present: set[int]) -> bool:
    side = {index for index, process in enumerate(_processes(view)) if process in present}
    return has_quorum(side, range(len(view.members)), set())


def _is_of_a_job(rank: Presence) -> bool:
    """Whether it is in a job, or has lost one."""
    return bool(rank.generation or rank.command_digest)


def _is_quorum(present: set[int], views: Sequence[View]) -> bool:
    is_enough = bool(views) and all(_has_quorum(view, present) for view in views)
    return is_enough and _has_remembered(views[0], present)


def _has_remembered(view: View, present: set[int]) -> bool:
    return any(is_remembered(view, each) for each in view.members if each.process in present)


def _place(rank: Presence | JoinRequest) -> int:
    return rank.place if rank.HasField("place") else MAX_RANKS


def _precedence(rank: Presence | JoinRequest) -> tuple[tuple[int, ...], int, int]:
    return tuple(rank.progress), -_place(rank), rank.process
