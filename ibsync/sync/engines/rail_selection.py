"""Finds which of the possible rails reach every rank, before the job starts."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ibsync.channels.channel import OpenChannel
from ibsync.channels.probe import SMALL_BYTES, Probe
from ibsync.cluster.rendezvous.server import Entry
from ibsync.cluster.rendezvous.star import Star

_LOOK_S = 0.01


@dataclass(frozen=True)
class RailSelection:
    kept: list[int]
    datagram_bytes: int  # The least of any rank on those rails.
    dropped: dict[int, str]  # Why.


async def select_rails(
    entry: Entry,
    star: Star,
    channels: Sequence[OpenChannel],
    rates_gbit: Sequence[float],
    most: int,
    patience_s: float,
) -> RailSelection:
    """Every rank gets the same verdict. It takes `patience_s` only if some rail does not work."""
    others = [member for member in entry.view.members if member.rank != entry.rank]
    probes = [
        Probe(
            channel,
            entry.plan.job ^ rail,
            entry.rank,  # The first ranks' slots are their numbers.
            {m.slot: channel.route(m.host, m.endpoint.addresses[rail]) for m in others},
        )
        for rail, channel in enumerate(channels)
    ]
    with contextlib.ExitStack() as stack:
        for probe in probes:
            stack.enter_context(probe.answering([SMALL_BYTES]))
        deadline = time.monotonic() + patience_s
        while time.monotonic() < deadline and any(len(p.heard) < len(others) for p in probes):
            await asyncio.sleep(_LOOK_S)
        unheard = [next((m.rank for m in others if m.slot not in p.heard), None) for p in probes]
        report = list(zip(unheard, (each.datagram_bytes for each in channels), strict=True))
        kept, size, dropped = await star.agree(report, lambda got: decide(got, rates_gbit, most))
    with contextlib.ExitStack() as stack:  # The engines would count late greetings as foreign.
        for probe in probes:
            stack.enter_context(probe.answering())
        await star.agree(None)
    return RailSelection(kept, size, dict(dropped))


def decide(
    reports: Sequence[Sequence[tuple[int | None, int]]], rates_gbit: Sequence[float], most: int
) -> tuple[list[int], int, list[tuple[int, str]]]:
    """A report has, for each rail, a rank that was not heard and the size of a datagram."""
    dropped = {}
    for rank, report in enumerate(reports):
        for rail, (unheard, _) in enumerate(report):
            if unheard is not None:
                dropped[rail] = f"rank {unheard} does not reach rank {rank} on it"
    working = [rail for rail in range(len(rates_gbit)) if rail not in dropped]
    fastest = max((rates_gbit[rail] for rail in working), default=0)
    for rail in working:
        if rates_gbit[rail] < fastest / 2:  # Rails share the weights evenly.
            dropped[rail] = f"at {rates_gbit[rail]:g} Gbit/s it would hold the others back"
    # If none works, the proof of the links explains why the first does not.
    best_first = sorted(set(working) - dropped.keys(), key=lambda rail: (-rates_gbit[rail], rail))
    kept = sorted(best_first[:most]) or [0]
    size = min(report[rail][1] for report in reports for rail in kept)
    return kept, size, [(rail, why) for rail, why in sorted(dropped.items()) if rail not in kept]
