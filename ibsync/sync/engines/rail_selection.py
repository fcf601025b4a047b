"""Finds which of the possible rails reach every rank, before the job starts."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ibsync.channels.adapters import Port
from ibsync.channels.channel import OpenChannel
from ibsync.channels.probe import SMALL_BYTES, Probe
from ibsync.cluster.cluster import Cluster

_LOOK_S = 0.01
_SLACK_S = 30.0


@dataclass(frozen=True)
class RailSelection:
    kept: list[int]
    dropped: dict[int, str]  # Why.


async def select_rails(
    cluster: Cluster,
    channels: Sequence[OpenChannel],
    ports: Sequence[Port],
    most: int,
    timeout_s: float,
) -> RailSelection:
    """Every rank gets the same selection. It takes `timeout_s` only if some rail does not work."""
    addresses = await cluster.all_gather([each.address.hex() for each in channels])
    rates_gbit, fabrics = [port.rate_gbit for port in ports], [port.fabric for port in ports]
    others = [member for member in cluster.members if member.rank != cluster.rank]
    probes = [
        Probe(
            channel,
            cluster.job.id ^ rail,
            cluster.rank,  # The first ranks' slots are their numbers.
            {m.slot: channel.route(m.host, bytes.fromhex(addresses[m.rank][rail])) for m in others},
        )
        for rail, channel in enumerate(channels)
    ]
    with contextlib.ExitStack() as stack:
        for probe in probes:
            stack.enter_context(probe.serving([SMALL_BYTES]))
        deadline = time.monotonic() + timeout_s
        while time.monotonic() < deadline and any(len(p.reached_by) < len(others) for p in probes):
            await asyncio.sleep(_LOOK_S)
        unheard = [
            next((m.rank for m in others if m.slot not in p.reached_by), None) for p in probes
        ]
        kept, dropped = await cluster.all_reduce(
            unheard,
            lambda got: decide(got, rates_gbit, most, fabrics),
            timeout_s=timeout_s + _SLACK_S,
        )
    with contextlib.ExitStack() as stack:  # The engines would count late pings as foreign.
        for probe in probes:
            stack.enter_context(probe.serving())
        await cluster.all_reduce(None, len)
    return RailSelection(kept, dict(dropped))


def decide(
    reports: Sequence[Sequence[int | None]],
    rates_gbit: Sequence[float],
    most: int,
    fabrics: Sequence[str] = (),
) -> tuple[list[int], list[tuple[int, str]]]:
    """Keep the rails, all of one fabric, that together carry most. Say why others are dropped.

    A report has, for each rail, a rank that was not heard on it, if there is one.
    """
    fabrics = fabrics or [""] * len(rates_gbit)
    dropped = {}
    for rank, report in enumerate(reports):
        for rail, unheard in enumerate(report):
            if unheard is not None:
                dropped[rail] = f"rank {unheard} does not reach rank {rank} on it"
    working = [rail for rail in range(len(rates_gbit)) if rail not in dropped]
    working.sort(key=lambda rail: -rates_gbit[rail])
    choices = []
    for fabric in dict.fromkeys(fabrics):
        rails = [rail for rail in working if fabrics[rail] == fabric][:most]
        choices += [rails[:count] for count in range(len(rails), 0, -1)]
    # Rails share the weights evenly, so each carries as much as the slowest. If none works, the
    # proof of the links explains why the first does not.
    best = max(choices, key=lambda rails: len(rails) * rates_gbit[rails[-1]], default=[0])
    for rail in working:
        if fabrics[rail] != fabrics[best[0]]:
            dropped[rail] = f"the job runs on {fabrics[best[0]]}, and it is {fabrics[rail]}"
        elif rates_gbit[rail] < rates_gbit[best[-1]]:
            dropped[rail] = f"at {rates_gbit[rail]:g} Gbit/s it would hold the others back"
    kept = sorted(best)
    return kept, [(rail, why) for rail, why in sorted(dropped.items()) if rail not in kept]
