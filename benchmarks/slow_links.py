"""Training over slow, long links: IBSync with default settings, beside its peers at their best.

All train on the same samples. By default this runs the transformer on two hosts at 20 Mbit/s.
SLOW_LINKS names other cases as NET-HOSTS-LINK, with wildcards: `cnn-2-*,*-4-20mbit`, or `*` for all
sixteen, which take many hours. PEERS=ddp,fp16 narrows the peers.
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
LONGEST_S = 4 * 3600


class Run(NamedTuple):
    times_s: list[float]
    losses: list[float]  # On the test data, at each of those times.
    waiting: float  # The share of the time at the staleness bound, on the worst host.
    queued: float  # Likewise without a core, which tells a busy machine.

    def time_to(self, loss: float) -> float:
        reached = (
            time for time, each in zip(self.times_s, self.losses, strict=True) if each <= loss
        )
        return next(reached, math.inf)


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
def _best_factor(net: str, hosts: int) -> float:
    """DDP's losses are the same on any link, so this takes the fastest."""
    return min(RATE_FACTORS, key=lambda f: train(net, hosts, "1gbit", "ddp", 0, f).losses[-1])


def _compare(net: str, hosts: int, link: str, peers: list[str], factor: float) -> Iterator[Result]:
    runs = {"ibsync": train(net, hosts, link, "ibsync", 0, 1)}
    runs["ddp"] = train(net, hosts, link, "ddp", 0, factor)
    goal = 1.03 * runs["ddp"].losses[-1]
    for peer in (each for each in peers if each != "ddp"):
        tried = [train(net, hosts, link, peer, setting, factor) for setting in SWEEPS[peer]]
        runs[peer] = min(tried, key=lambda run: (run.time_to(goal), run.losses[-1]))
    case = f"{net}, {hosts} hosts, {link}/s, {LINKS[link]} ms"
    _plot(runs, goal, case, Path("results", f"slow_links-{net}-{hosts}-{link}.png"))
    figures = {
        ("Time for all samples", "s"): lambda run: run.times_s[-1],
        ("Final test loss", ""): lambda run: run.losses[-1],
        ("Time to DDP's final loss plus 3%", "s"): lambda run: run.time_to(goal),
        ("Time without a core", "%"): lambda run: 100 * run.queued,
    }
    for (work, unit), figure in figures.items():
        yield Result(f"{work}: {case}", unit, {NAMES[name]: [figure(runs[name])] for name in runs})
    yield Result(f"Waiting: {case}", "%", {"IBSync": [100 * runs["ibsync"].waiting]})


def train(net: str, count: int, link: str, system: str, setting: int, factor: float) -> Run:
    command = [sys.executable, HERE / "ranks" / "distant.py", net, system, setting, factor]
    with (
        tempfile.TemporaryDirectory() as scratch,
        DelayedHosts(count, LINKS[link], link, timeout_s=LONGEST_S) as hosts,
    ):
        env = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "eth0", "XDG_STATE_HOME": scratch}
        ranks = [hosts.start(host, command, env) for host in range(count)]
        for rank in ranks:
            assert rank.popen.wait(LONGEST_S) == 0, rank.output[-3000:]
        waits = (json.loads(rank.find(r"Waits (.*)\n")[0]) for rank in ranks)
        curve = json.loads(ranks[0].find(r"Curve (.*)\n")[0])
        run = Run(*curve, *map(max, zip(*waits, strict=True)))
        chosen = ranks[0].find(r"Changes now travel (.*),")
    summary = f"{run.times_s[-1]:.1f} s, loss {run.losses[-1]:.3f}"
    print(f"  {link} {system} {setting} {factor}: {summary}", *chosen, sep="; ", file=sys.stderr)
    return run


def _plot(runs: dict[str, Run], goal: float, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    panel = (figure := Figure(layout="constrained")).subplots()
    for name, run in runs.items():
        panel.semilogx(run.times_s, run.losses, label=NAMES[name])
    panel.axhline(goal, color="silver", label="DDP's final loss plus 3%")
    panel.set(title=title, xlabel="time (s)", ylabel="test loss")
    panel.legend()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)
