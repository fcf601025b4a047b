"""Training over slow, long links: IBSync with default settings, beside its peers at their best.

All train on the same samples. By default this runs the transformer on two hosts at 20 Mbit/s.
SLOW_LINKS names other cases as NET-HOSTS-LINK, with wildcards: `cnn-2-*,*-4-20mbit`, or `*` for all
sixteen, which take an hour. PEERS=ddp,fp16 narrows the peers.

A peer's losses are the same on any link, so its sweep runs on the fastest. On the others only the
settings run that reach the goal, and a run is stopped once IBSync would have taken all samples and
half as many again. Only DDP at 20 Mbit/s goes on, for the target on its whole time.
"""

import functools
import importlib.util
import itertools
import json
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from harness.delay import DelayedHosts

from results import Result

HERE = Path(__file__).parent
NETS = ("transformer", "cnn")
LINKS = {"1gbit": 0, "100mbit": 20, "20mbit": 50, "5mbit": 150}  # With the round trip in ms.
NAMES = {
    "ibsync": "IBSync",
    "ddp": "DDP",
    "fp16": "DDP, fp16 hook",
    "powersgd": "DDP, PowerSGD hook",
    "local": "PostLocalSGD",
    "diloco": "torchft's DiLoCo",
}
# PowerSGD's rank, or the steps between two exchanges.
SWEEPS = {"ddp": [0], "fp16": [0], "powersgd": [1, 4], "local": [4, 16, 64], "diloco": [16, 64]}
RATE_FACTORS = (0.5, 1, 2)  # Of one process's rate. The peers take the one that is best for DDP.
LONGEST_S = 3600
PATIENCE = 1.5  # In IBSync's times for all samples.


class Run(NamedTuple):
    times_s: list[float]
    losses: list[float]  # On the test data, at each of those times.
    waiting: float  # The share of the time at the staleness bound, on the worst host.
    queued: float  # Likewise without a core, which tells a busy machine.
    is_whole: bool  # Or else it was stopped, at the last of those times.

    def time_to(self, loss: float) -> float:
        """For a run that was stopped before, the least that this can be."""
        reached = (
            time for time, each in zip(self.times_s, self.losses, strict=True) if each <= loss
        )
        return next(reached, math.inf if self.is_whole else self.times_s[-1])


def slow_links() -> Iterator[Result]:
    peers = os.environ.get("PEERS", ",".join(SWEEPS)).split(",")
    if "diloco" in peers and not importlib.util.find_spec("torchft"):
        print("slow_links goes without torchft, which is not installed.")
        peers.remove("diloco")
    assert set(peers) <= SWEEPS.keys(), f"PEERS may name only {', '.join(SWEEPS)}."
    patterns = os.environ.get("SLOW_LINKS", "transformer-2-20mbit").split(",")
    cases = [
        case
        for case in itertools.product(NETS, (2, 4), LINKS)
        if any(fnmatch("-".join(map(str, case)), pattern) for pattern in patterns)
    ]
    assert cases, "SLOW_LINKS matches no case. One is transformer-2-20mbit."
    for net, hosts, link in cases:
        yield from _compare(net, hosts, link, peers, _best_factor(net, hosts))


@functools.cache
def _on_fastest(net: str, hosts: int, peer: str, setting: int, factor: float) -> Run:
    return train(net, hosts, "1gbit", peer, setting, factor)


def _best_factor(net: str, hosts: int) -> float:
    return min(RATE_FACTORS, key=lambda f: _on_fastest(net, hosts, "ddp", 0, f).losses[-1])


def _compare(net: str, hosts: int, link: str, peers: list[str], factor: float) -> Iterator[Result]:
    ddp_loss = _on_fastest(net, hosts, "ddp", 0, factor).losses[-1]
    goal, ours = 1.03 * ddp_loss, train(net, hosts, link, "ibsync", 0, 1)
    runs, never = {NAMES["ibsync"]: ours}, {}
    for peer in dict.fromkeys(["ddp", *peers]):
        sweep = {each: _on_fastest(net, hosts, peer, each, factor) for each in SWEEPS[peer]}
        tried = {each: run for each, run in sweep.items() if run.time_to(goal) < math.inf}
        if link != "1gbit":
            limit_s = (
                LONGEST_S if (peer, link) == ("ddp", "20mbit") else PATIENCE * ours.times_s[-1]
            )
            tried = {each: train(net, hosts, link, peer, each, factor, limit_s) for each in tried}
        if not tried:
            never[NAMES[peer]] = [math.inf]
            continue
        best = min(tried.values(), key=lambda run: run.time_to(goal))
        is_bound = not best.is_whole and min(best.losses) > goal
        runs[NAMES[peer] + ", at least" * is_bound] = best
    case = f"{net}, {hosts} hosts, {link}/s, {LINKS[link]} ms"
    _plot(runs, goal, case, Path("results", f"slow_links-{net}-{hosts}-{link}.png"))
    whole_s = {name: run.times_s[-1:] for name, run in runs.items() if run.is_whole}
    yield Result(f"Time for all samples: {case}", "s", whole_s)
    yield Result(f"Final test loss: {case}", "", {"IBSync": ours.losses[-1:], "DDP": [ddp_loss]})
    to_goal_s = {name: [run.time_to(goal)] for name, run in runs.items()}
    yield Result(f"Time to DDP's final loss plus 3%: {case}", "s", to_goal_s | never)
    yield Result(f"Waiting: {case}", "%", {"IBSync": [100 * ours.waiting]})
    yield Result(f"Time without a core: {case}", "%", {"IBSync": [100 * ours.queued]})


def train(
    net: str,
    count: int,
    link: str,
    system: str,
    setting: int,
    factor: float,
    limit_s: float = LONGEST_S,
) -> Run:
    command = [sys.executable, HERE / "ranks" / "distant.py", net, system, setting, factor]
    with (
        tempfile.TemporaryDirectory() as scratch,
        DelayedHosts(count, LINKS[link], link, timeout_s=LONGEST_S) as hosts,
    ):
        env = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "eth0", "XDG_STATE_HOME": scratch}
        ranks = [hosts.start(host, command, env | {"LIMIT_S": limit_s}) for host in range(count)]
        assert ranks[0].popen.wait(LONGEST_S) == 0, ranks[0].output[-3000:]
        is_whole = not ranks[0].find("Stopped at the limit")
        for rank in ranks if is_whole else ():
            assert rank.popen.wait(LONGEST_S) == 0, rank.output[-3000:]
        waits = (json.loads(each) for rank in ranks for each in rank.find(r"Waits (.*)\n"))
        times_s, losses = json.loads(ranks[0].find(r"Curve (.*)\n")[0])
        waiting, queued = map(max, zip(*waits, strict=True))
        chosen = ranks[0].find(r"Changes now travel (.*),")
        for rank in ranks:
            rank.end()
    summary = f"{times_s[-1]:.1f} s, loss {losses[-1]:.3f}, waiting {waiting:.0%}"
    print(f"  {link} {system} {setting} {factor}: {summary}", *chosen, sep="; ", file=sys.stderr)
    return Run(times_s, losses, waiting, queued, is_whole)


def _plot(runs: dict[str, Run], goal: float, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    panel = (figure := Figure(layout="constrained")).subplots()
    for name, run in runs.items():
        panel.semilogx(run.times_s, run.losses, label=name.removesuffix(", at least"))
    panel.axhline(goal, color="silver", label="DDP's final loss plus 3%")
    panel.set(title=title, xlabel="time (s)", ylabel="test loss")
    panel.legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)
