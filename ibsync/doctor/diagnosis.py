"""Turns what was measured between the ranks into findings that point at a rank or a link."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ibsync.channels.adapters import EFA_RULE
from ibsync.config.settings import Multicast
from ibsync.doctor.findings import Finding, Level, LinkResult

_MOST_NAMED = 4
_NOTABLE_LOSS = 0.005
_SLOW_SHARE = 0.25  # Of the bandwidth of the good links.
_LATE_FACTOR = 10  # Times their round trip.

_UNICAST_FIXES = {
    "RoCE": "Let UDP port 4791 through, and check the routes between the GIDs' addresses.",
    "InfiniBand": "Check that the ports are on one fabric and in one partition (--pkey).",
    "EFA": EFA_RULE,
}
_MULTICAST_FIXES = {
    "InfiniBand": "Check that the subnet manager allows multicast groups in this partition.",
    "": "Let 239.192.0.0/14 and IGMP through the firewalls and switches; IGMP snooping needs a "
    "querier. Most clouds carry no multicast: there, use --multicast off.",
}
_LINK_FIX = "Check the cable, the speed and the error counters of that port, and what else uses it."


@dataclass(frozen=True)
class Endpoint:
    """A rank's channel on one rail."""

    name: str
    fabric: str  # InfiniBand, RoCE, EFA or UDP.
    datagram_bytes: int
    no_multicast: str


@dataclass(frozen=True)
class Access:
    """How a rank's port is reached, and which ports it cannot reach."""

    port: int = 0  # As the others call it.
    seen_at: str = ""  # Its address, if that is not its machine's.
    leader_at: str = ""  # Where it calls rank 0, if that is not rank 0's own address.
    no_tcp: Sequence[int] = ()  # Of the ranks that its datagrams do not reach.


@dataclass(frozen=True)
class RankReport:
    """What one rank found about its own machine and channels."""

    name: str
    host: str
    no_rdma: str
    endpoints: Sequence[Endpoint]
    findings: Sequence[Finding]
    access: Access = Access()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "RankReport":
        endpoints, findings = (
            [Endpoint(**f) for f in fields["endpoints"]],
            [Finding(**f) for f in fields["findings"]],
        )
        access = Access(**fields["access"])
        return cls(fields["name"], fields["host"], fields["no_rdma"], endpoints, findings, access)


def diagnose(
    machines: Sequence[RankReport], links: Sequence[LinkResult], multicast: Multicast
) -> list[Finding]:
    """Return the findings for all ranks and all rails."""
    found = [*_gather_own_findings(machines), *_explain_udp(machines), *_explain_nat(machines)]
    rails = [
        _RailDiagnosis(machines, rail, [link for link in links if link.rail == rail])
        for rail in range(len(machines[0].endpoints))
    ]
    for rail in rails:
        # A job leaves out a rail that does not reach, if it has another.
        spare = any(other.reaches for other in rails if other is not rail)
        prefix = f"Rail {rail.number} ({rail.endpoints[0].name}): " if len(rails) > 1 else ""
        for each in rail.findings("warning" if spare else "problem", multicast):
            found.append(Finding(each.level, each.check, prefix + each.text, each.fix))
    return found


def _name(machines: Sequence[RankReport], ranks: Sequence[int]) -> str:
    if len(ranks) == len(machines):
        return "every rank"
    names = [f"rank {rank} ({machines[rank].name})" for rank in ranks]
    return _list(names)


def _list(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


def _gather_own_findings(machines: Sequence[RankReport]) -> Iterator[Finding]:
    ranks_with = defaultdict(list)
    for rank, machine in enumerate(machines):
        for finding in machine.findings:
            if finding.level in ("warning", "problem"):
                ranks_with[finding].append(rank)
    for each, ranks in ranks_with.items():
        yield Finding(each.level, each.check, f"On {_name(machines, ranks)}: {each.text}", each.fix)
    if not ranks_with:
        yield Finding("ok", "machines", f"All {len(machines)} ranks pass their own checks.")


def _explain_nat(machines: Sequence[RankReport]) -> Iterator[Finding]:
    if ranks := [rank for rank, machine in enumerate(machines) if machine.access.seen_at]:
        seen = _list(
            [f"{machines[r].access.seen_at} port {machines[r].access.port}" for r in ranks]
        )
        yield Finding("note", "NAT", f"Behind NAT: {_name(machines, ranks)}, known as {seen}.")
    if outer := sorted({machine.access.leader_at for machine in machines} - {""}):
        text = f"Behind a port mapping: {_name(machines, [0])}, which is called at {_list(outer)}."
        yield Finding("note", "mapping", text)


def _explain_udp(machines: Sequence[RankReport]) -> Iterator[Finding]:
    lacking = [rank for rank, machine in enumerate(machines) if machine.no_rdma]
    if 0 < len(lacking) < len(machines):
        text = f"A job would run over UDP, since {_name(machines, lacking)} cannot use RDMA."
        yield Finding("problem", "transport", text, machines[lacking[0]].no_rdma)
    else:
        endpoints = machines[0].endpoints
        where = ", ".join(end.name for end in endpoints)
        yield Finding("ok", "transport", f"Tested over {endpoints[0].fabric}; rank 0 has {where}.")


class _RailDiagnosis:
    """The findings about the links of one rail."""

    def __init__(
        self, machines: Sequence[RankReport], number: int, links: list[LinkResult]
    ) -> None:
        self.number = number
        self.endpoints = [machine.endpoints[number] for machine in machines]
        self.reaches = all(link.unicast_bytes for link in links)
        self._machines, self._links = machines, links
        self._fabric = self.endpoints[0].fabric

    def findings(self, unreached: Level, multicast: Multicast) -> Iterator[Finding]:
        if self.reaches:
            yield Finding("ok", "unicast", "Every rank reaches every other.")
        elif self._fabric == "UDP":
            yield from self._explain_blocked_udp()
        else:
            where = self._locate(self._links, lambda link: not link.unicast_bytes)
            text = f"Datagrams do not arrive {where}, though TCP works."
            yield Finding(unreached, "unicast", text, _UNICAST_FIXES[self._fabric])
        if reached := [link for link in self._links if link.unicast_bytes]:
            yield from self._check_mtu(reached)
            yield self._check_multicast(reached, multicast)
        if measured := [link for link in reached if link.gbit_per_s]:
            yield self._check_loss(measured)
            yield from self._check_speed(measured)

    def _explain_blocked_udp(self) -> Iterator[Finding]:
        access = [machine.access for machine in self._machines]

        def is_relayed(link: LinkResult) -> bool:
            one, other = link.sender, link.receiver
            return other in access[one].no_tcp and one in access[other].no_tcp

        def is_by_tcp(link: LinkResult) -> bool:
            return not link.unicast_bytes and not is_relayed(link)

        for is_case, check, text, closed in (
            (
                is_by_tcp,
                "unicast",
                "Datagrams do not arrive {}, though TCP works. A job would use TCP there.",
                "UDP",
            ),
            (
                is_relayed,
                "relay",
                "Neither datagrams nor TCP pass {}. A job would relay that traffic through rank 0.",
                "TCP and UDP",
            ),
        ):
            if bad := list(filter(is_case, self._links)):
                ports = _list(
                    [str(each) for each in sorted({access[k.receiver].port for k in bad})]
                )
                fix = f"Open {closed} port {ports} there"
                if any(access[k.receiver].seen_at or access[k.sender].leader_at for k in bad):
                    fix += ", and map it through the NAT. If the outer port differs, --advertise it"
                text = text.format(self._locate(self._links, is_case))
                yield Finding("warning", check, text, f"{fix}.")

    def _check_mtu(self, links: list[LinkResult]) -> Iterator[Finding]:
        sizes = [end.datagram_bytes for end in self.endpoints]
        least = min(sizes)
        if least < max(sizes):
            low = _name(self._machines, [rank for rank, size in enumerate(sizes) if size == least])
            yield Finding(
                "warning",
                "MTU",
                f"The MTUs differ: {low} can take datagrams of only {least} bytes, and others of "
                f"{max(sizes)}. A job would use {least} on every link.",
                "Set the same MTU on every machine, with `ip link set DEV mtu N`.",
            )
        if (passed := min(link.unicast_bytes for link in links)) < least:
            where = self._locate(links, lambda link: link.unicast_bytes < least)
            text = f"Datagrams of {least} bytes are dropped {where}; those of {passed} arrive."
            fix = "Raise the MTU of the switches on the way, or lower that of the machines."
            if self._fabric == "UDP":
                yield Finding("warning", "MTU", f"{text} A job would find a size that passes.", fix)
            else:
                yield Finding("problem", "MTU", text, fix)
        elif least == max(sizes):
            yield Finding("ok", "MTU", f"Datagrams of {least} bytes pass on every link.")

    def _check_multicast(self, links: list[LinkResult], wanted: Multicast) -> Finding:
        level: Level = "problem" if wanted == "on" else "warning"
        if wanted == "off" or self._fabric == "EFA":
            return Finding("note", "multicast", f"Not tested: {self.endpoints[0].no_multicast}.")
        fix = _MULTICAST_FIXES.get(self._fabric, _MULTICAST_FIXES[""])
        if outside := [rank for rank, end in enumerate(self.endpoints) if end.no_multicast]:
            why = self.endpoints[outside[0]].no_multicast
            text = f"No group can be joined on {_name(self._machines, outside)}: {why}."
            return Finding(level, "multicast", text, fix)
        if all(link.multicast for link in links):
            return Finding("ok", "multicast", "Multicast reaches every rank.")
        where = self._locate(links, lambda link: not link.multicast)
        text = f"Multicast is blocked {where}. Positions would go there by unicast."
        return Finding(level, "multicast", text, fix)

    def _check_loss(self, links: list[LinkResult]) -> Finding:
        def lossy(link: LinkResult) -> bool:
            return link.lost > max(1, _NOTABLE_LOSS * link.sent)

        bad = list(filter(lossy, links))
        lost, sent = sum(k.lost for k in bad or links), sum(k.sent for k in bad or links)
        if not bad:
            return Finding("ok", "loss", f"{lost} of {sent} datagrams were lost.")
        text = f"{lost / sent:.1%} of datagrams are lost {self._locate(links, lossy)}."
        return Finding("warning", "loss", text, _LINK_FIX)

    def _check_speed(self, links: list[LinkResult]) -> Iterator[Finding]:
        # Ranks on one machine are no measure of the network.
        hosts = [machine.host for machine in self._machines]
        links = [link for link in links if hosts[link.sender] != hosts[link.receiver]] or links
        rates = sorted(link.gbit_per_s or 0 for link in links)
        times = sorted(link.round_trip_us or 0 for link in links)
        # Even with three ranks, of which one is bad, a quarter of the links are good.
        good_rate, good_us = rates[-1 - len(rates) // 4], times[len(times) // 4]

        text = f"{rates[0]:.3g} to {rates[-1]:.3g} Gbit/s, median {statistics.median(rates):.3g}."
        if rates[0] < _SLOW_SHARE * good_rate:
            where = self._locate(links, lambda k: (k.gbit_per_s or 0) < _SLOW_SHARE * good_rate)
            text = f"The link is slow {where}: {rates[0]:.3g} Gbit/s, against {good_rate:.3g}."
            yield Finding("warning", "bandwidth", text, _LINK_FIX)
        else:
            yield Finding("ok", "bandwidth", text)

        text = f"Round trips take {times[0]:g} to {times[-1]:g} us."
        if times[-1] > _LATE_FACTOR * good_us:
            where = self._locate(links, lambda k: (k.round_trip_us or 0) > _LATE_FACTOR * good_us)
            text = f"Round trips are long {where}: {times[-1]:g} us, against {good_us:g}."
            yield Finding("warning", "latency", text, "Check that machine's load and its route.")
        else:
            yield Finding("ok", "latency", text)

    def _locate(self, links: list[LinkResult], is_bad: Callable[[LinkResult], bool]) -> str:
        """Say where the bad links are: at the ranks all of whose links are, and else by pairs."""
        bad = list(filter(is_bad, links))
        if len(bad) == len(links) > 1:
            return "between any two ranks" if len(self._machines) > 2 else "between the two ranks"

        def whole(end: Callable[[LinkResult], int]) -> set[int]:
            tested = Counter(map(end, links))
            return {rank for rank, n in Counter(map(end, bad)).items() if n == tested[rank] > 1}

        senders, receivers = whole(lambda k: k.sender), whole(lambda k: k.receiver)
        groups = {
            "to and from": senders & receivers,
            "to": receivers - senders,
            "from": senders - receivers,
        }
        places = [
            f"{way} {_name(self._machines, sorted(ranks))}"
            for way, ranks in groups.items()
            if ranks
        ]
        pairs = [
            f"from {_name(self._machines, [k.sender])} to {_name(self._machines, [k.receiver])}"
            for k in bad
            if k.sender not in senders and k.receiver not in receivers
        ]
        return _list(places + pairs)
