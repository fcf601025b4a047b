"""Tests a cluster's links, chooses the trials that suit it, and runs them on all ranks.

The ranks keep the doctor's connections, to stay in step, but give its port to each trial's job. So
the trials need no port that a real job does not.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import AsyncIterator, Sequence
from typing import Any

from ibsync.channels import rdma
from ibsync.cluster.cluster import Cluster
from ibsync.cluster.tcp.connection import format_address
from ibsync.config.launch import LaunchConfig
from ibsync.config.settings import GROUP_OPTIONS, Settings, Transport
from ibsync.doctor.findings import Finding, Report
from ibsync.doctor.links import check_links, meet
from ibsync.errors import ChannelError, ClusterError, IBSyncError
from ibsync.trials import verdicts
from ibsync.trials.process import Outcome, run_trial
from ibsync.trials.record import Record, describe_machine
from ibsync.trials.work import Seat, Trial

log = logging.getLogger("ibsync")

_FEWEST_FLOATS, _MOST_FLOATS = 1 << 16, 1 << 24
_PYVERBS_SLOWDOWN = 16
_TRANSFER_S = 0.1  # The weights are as many as the slowest link carries in this time.
_LEAST_PEER_TIMEOUT_S = 5.0
_JOIN_TIMEOUTS, _LIMIT_TIMEOUTS = 3, 12  # Times the peer timeout.
_SLACK_S = 30
_MOST_LOGS = 8  # Of each trial.


async def examine_fully(
    launch: LaunchConfig, settings: Settings, own: Sequence[Finding], record: Record | None
) -> Report:
    """Test the links, run the trials, and return the report, also if that breaks off.

    `own` are this machine's findings. Rank 0 has the `record`, which this fills.
    """
    report, found = Report(own), list[Finding]()
    if record:
        record.machines = [describe_machine(settings, own)]

    def keep_machines(machines: list[Any]) -> None:
        assert record
        record.machines = [{"name": n, **m} for n, m in zip(report.ranks, machines, strict=True)]

    try:
        async with await meet(launch, settings, "ibsync doctor --full") as cluster:
            report = await check_links(cluster, launch, settings, own)
            await cluster.all_reduce(describe_machine(settings, own), keep_machines)
            async for finding in _run_trials(cluster, launch, settings, report, record):
                found.append(finding)
            # Again, so that the ports' counters include the trials.
            await cluster.all_reduce(describe_machine(settings, own), keep_machines)
    except (ClusterError, ChannelError) as error:
        cause = str(error).replace(" while joining", "")
        found.append(Finding("problem", "doctor", f"The checks broke off. {cause}"))
    return dataclasses.replace(report, findings=[*report.findings, *found])


async def _run_trials(
    cluster: Cluster,
    launch: LaunchConfig,
    settings: Settings,
    report: Report,
    record: Record | None,
) -> AsyncIterator[Finding]:
    def plan(usable: list[Any]) -> object:
        rows = [dataclasses.astuple(each) for each in choose_trials(usable, settings, report)]
        return rows, max(settings.peer_timeout, _LEAST_PEER_TIMEOUT_S)

    def conclude(trial: Trial, everyone: list[Any]) -> object:
        assert record
        outcomes = [Outcome(**each) for each in everyone]
        failed_first = sorted(range(len(outcomes)), key=lambda rank: not outcomes[rank].error)
        for rank in failed_first[_MOST_LOGS:]:
            everyone[rank]["log"] = []
        record.trials.append({**dataclasses.asdict(trial), "ranks": everyone})
        return [dataclasses.asdict(each) for each in verdicts.judge(trial, outcomes, report.ranks)]

    cluster.stop_listening()
    rows, peer_timeout_s = await cluster.all_reduce(_usable_transports(settings), plan)
    seat = _take_seat(cluster, launch, settings, peer_timeout_s)
    limit_s = math.ceil(_LIMIT_TIMEOUTS * peer_timeout_s)
    for number, trial in enumerate((Trial(*row) for row in rows), 1):
        log.info("Trial %d of %d: %s", number, len(rows), verdicts.describe(trial))
        outcome = dataclasses.asdict(await run_trial(trial, seat, limit_s))
        judge = functools.partial(conclude, trial)
        for each in await cluster.all_reduce(outcome, judge, limit_s + _SLACK_S):
            yield Finding(**each)


def choose_trials(
    usable: Sequence[Sequence[str]], settings: Settings, report: Report
) -> list[Trial]:
    """`usable` has each rank's transports, best first. Those that all ranks have are tried."""
    transports = [each for each in usable[0] if all(each in theirs for theirs in usable)]
    transports = transports or [settings.network.transport]  # Its failure will name the cause.
    slowest_gbit = min((link.gbit_per_s for link in report.links if link.gbit_per_s), default=0)
    fitting = int(slowest_gbit * 1e9 * _TRANSFER_S / 32)

    def floats(transport: str) -> int:
        wanted = min(fitting, _MOST_FLOATS) // (_PYVERBS_SLOWDOWN if transport == "pyverbs" else 1)
        return 1 << max(wanted, _FEWEST_FLOATS).bit_length() - 1

    best, multicast = transports[0], settings.network.multicast
    trials = [Trial("sums", each, floats(each), multicast, each == best) for each in transports]
    if multicast != "off":
        trials.append(Trial("sums", best, floats(best)))
    trials.append(Trial("kill", best, _FEWEST_FLOATS, multicast))
    # A `Group` needs open ports, which a training job does not.
    is_open = all(link.unicast_bytes for link in report.links) and not any(
        each.check in ("NAT", "mapping") for each in report.findings
    )
    for each in transports:
        name = "tcp" if each == "udp" else each
        trials.append(Trial("collectives", name, floats(each), is_needed=is_open and each == best))
    return trials


def _usable_transports(settings: Settings) -> list[str]:
    """The transport that the user has named, or else all that this machine has."""
    asked, usable = settings.network.transport, []
    libraries: tuple[Transport, ...] = ("verbs", "pyverbs")
    for library in libraries:
        try:
            if asked in ("auto", library):
                rdma.working_ports(dataclasses.replace(settings.network, transport=library), None)
                usable.append(str(library))
        except IBSyncError:
            pass  # The machine's own findings say why.
    return usable + ["udp"] * (asked in ("auto", "udp"))


def _take_seat(
    cluster: Cluster, launch: LaunchConfig, settings: Settings, peer_timeout_s: float
) -> Seat:
    network, ranks = settings.network, len(cluster.members)
    options = dataclasses.asdict(network)
    options |= {"peer_timeout": peer_timeout_s, "join_timeout": _JOIN_TIMEOUTS * peer_timeout_s}
    if network.advertise:
        host, port = network.advertise
        options["advertise"] = format_address(host, port) if port else host
    if launch.loopback_only:
        options["interface"] = "lo"
    place: dict[str, Any] = {"clients": ranks - 1, "port": cluster.gateway.port}
    if cluster.rank:
        place = dict(zip(("server", "port"), cluster.address_of(cluster.members[0]), strict=True))
    for_group = {name: value for name, value in options.items() if name in GROUP_OPTIONS}
    return Seat(cluster.rank, ranks, options | place, for_group | place)
