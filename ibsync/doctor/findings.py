"""What the doctor finds, and how it is shown."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

FORMAT_VERSION = 1

# With a warning a job runs, but worse than it could. With a problem it does not, or not on RDMA.
Level = Literal["ok", "note", "warning", "problem"]

_MOST_LINKS_SHOWN = 24
_MARGIN = 24


@dataclass(frozen=True)
class Finding:
    """The result of one check, with the fix if it is bad."""

    level: Level
    check: str
    text: str
    fix: str = ""


@dataclass(frozen=True)
class LinkResult:
    """The measurements of one direction between two ranks, on one rail."""

    rail: int
    sender: int
    receiver: int
    unicast_bytes: int  # The largest datagram that arrived; 0 if none did.
    multicast: bool
    round_trip_us: float | None = None
    gbit_per_s: float | None = None
    sent: int = 0  # At a pace that fills no queue.
    lost: int = 0


@dataclass(frozen=True)
class Report:
    """All that the doctor found."""

    findings: Sequence[Finding]
    ranks: Sequence[str] = field(default_factory=list)  # Their names.
    links: Sequence[LinkResult] = field(default_factory=list)  # Only rank 0 has them.

    def count(self, level: Level) -> int:
        return sum(finding.level == level for finding in self.findings)

    def to_json(self) -> dict[str, object]:
        return {"version": FORMAT_VERSION, "ok": not self.count("problem"), **asdict(self)}

    def lines(self, width: int | None) -> Iterator[str]:
        """Yield the report as text. Without a width, as in a pipe, a finding stays on one line."""
        for each in self.findings:
            yield from _wrap(f"{each.level:<9}{each.check}", each.text, width)
            if each.fix:
                yield from _wrap("", f"Fix: {each.fix}", width)
        if self.links:
            yield ""
            yield from _link_table(self.links)
        counts = {level: self.count(level) for level in ("problem", "warning")}
        totals = [f"{n or 'no'} {level}{'s' * (n != 1)}" for level, n in counts.items()]
        yield ""
        yield f"Found {' and '.join(totals)}."


def _wrap(head: str, text: str, width: int | None) -> list[str]:
    parts = (
        textwrap.wrap(text, max(40, width - _MARGIN), break_on_hyphens=False) if width else [text]
    )
    return [(head if not index else "").ljust(_MARGIN) + part for index, part in enumerate(parts)]


def _link_table(links: Sequence[LinkResult]) -> Iterator[str]:
    if len(links) > _MOST_LINKS_SHOWN:
        yield f"The slowest {_MOST_LINKS_SHOWN} of {len(links)} links; --json has them all."
        links = sorted(links, key=lambda link: link.gbit_per_s or 0)[:_MOST_LINKS_SHOWN]
    row = "{:>4} {:>5} {:>5} {:>9} {:>10} {:>14} {:>8} {:>7}".format
    yield row("rail", "from", "to", "datagram", "multicast", "round trip us", "Gbit/s", "lost")
    for link in links:
        yield row(
            *(link.rail, link.sender, link.receiver, link.unicast_bytes or "none"),
            "yes" if link.multicast else "no",
            "-" if link.round_trip_us is None else f"{link.round_trip_us:.1f}",
            "-" if link.gbit_per_s is None else f"{link.gbit_per_s:.3g}",
            f"{link.lost / link.sent:.1%}" if link.sent else "-",
        )
