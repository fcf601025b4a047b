"""Training on two hosts, beside DDP and PostLocalSGD, with one thread for each rank."""

import contextlib
import json
import math
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import Hosts, Process, jobs

import lenet
from results import Result, repeats

TORCH_LENET = Path(__file__).parent / "ranks/torch_lenet.py"
DISTANT = TORCH_LENET.with_name("distant.py")
SECONDS = 6  # Of a peer's run: about as long as ib-train's.
GOAL, TEST_BATCHES, MOST_BATCHES = 0.88, 200, 8000
NAMES = {
    "ddp": "DDP",
    "post-local": "PostLocalSGD",
    "ibsync": "IBSync around DDP's torch loop",
    "ddp-fp16": "DDP, fp16 hook",
}


def _slowing(rank: Process, slow: bool) -> contextlib.AbstractContextManager[None]:
    return lenet.slowed(rank.family(), 3) if slow else contextlib.nullcontext()


def _torch(hosts: Hosts, slow: bool = False, **settings: object) -> float:
    command = [sys.executable, TORCH_LENET, json.dumps(settings)]
    ranks = [hosts.start(host, command, env=lenet.ONE_THREAD) for host in range(hosts.count)]
    ranks[-1].wait_for("Start training")
    with _slowing(ranks[-1], slow):
        ranks[0].popen.wait()
    for rank in ranks:
        rank.finish()
    return float(ranks[0].find(r"Figure: (\S+)")[0])


def _ib_train(hosts: Hosts, *options: str, slow: bool = False) -> float:
    ranks = lenet.start(hosts, *options, max_iter=500 * hosts.count, test_interval=0)
    with _slowing(ranks[-1], slow):
        if slow:  # Polling takes time from the solvers, so it is done only to end the slowing.
            ranks[0].wait_for("Throughput")
    return lenet.images_per_s(lenet.finish(ranks))


def throughput() -> Iterator[Result]:
    for title, loss in (("", ""), (", 1% loss", "1"), (", one rank 3 times slower", "")):
        result, slow = Result(f"LeNet, 2 hosts at 1 Gbit/s{title}", "images/s"), "slower" in title
        with Hosts(2, rate="1gbit", loss=loss, timeout_s=7200) as hosts:
            for _ in repeats(3):
                result.add("ib-train", _ib_train(hosts, slow=slow))
                if not title:
                    result.add("ib-train --wire bf16", _ib_train(hosts, "--wire=bf16"))
                for system in ["ddp", "post-local", "ibsync"] if title else NAMES:
                    result.add(NAMES[system], _torch(hosts, slow, system=system, seconds=SECONDS))
        yield result


def transformer() -> Iterator[Result]:
    """The peers take the learning rate that is best for DDP, and IBSync that of one process."""
    work = "A transformer of 25 million weights, 2 hosts at 1 Gbit/s, 96 batches"
    times, losses = Result(f"{work}: time", "s"), Result(f"{work}: test loss", "")
    with Hosts(2, rate="1gbit", timeout_s=7200) as hosts:

        def train(system: str, setting: int, factor: float) -> tuple[float, float, float]:
            command = [sys.executable, DISTANT, "large", system, setting, factor]
            with tempfile.TemporaryDirectory() as scratch:
                env = {"BATCHES": 96, "CURVE_POINTS": 1, "XDG_STATE_HOME": scratch}
                ranks = [hosts.start(host, command, lenet.ONE_THREAD | env) for host in range(2)]
                for rank in ranks:
                    assert rank.popen.wait() == 0, rank.output[-3000:]
            (time_s,), (loss,) = json.loads(ranks[0].find(r"Curve (.*)\n")[0])
            return loss, time_s, factor

        runs = {"IBSync": train("ibsync", 0, 1), "DDP": min(train("ddp", 0, f) for f in (1, 2))}
        runs["DDP, fp16 hook"] = train("fp16", 0, runs["DDP"][2])
        runs["PostLocalSGD"] = train("local", 16, runs["DDP"][2])
    for name, (loss, time_s, _) in runs.items():
        times.add(name, time_s)
        losses.add(name, loss)
    yield from (times, losses)


def _apart(hosts: Hosts) -> float:
    """Images/s in all, of a job of one solver on each host."""
    settings = jobs.settings(max_iter=600, test_interval=0, snapshot_after_train="false")
    command = ["ib-train", lenet.SOLVER, 1, *settings]
    runs = [hosts.start(host, command, env=lenet.ONE_THREAD) for host in range(hosts.count)]
    for run in runs:
        run.popen.wait()
    return sum(lenet.images_per_s(run.finish()) for run in runs)


def scaling() -> Iterator[Result]:
    result = Result("LeNet, 2 hosts, no cap: images/s over twice one solver's", "%")
    with Hosts(1, timeout_s=7200) as one, Hosts(2, timeout_s=7200) as two:
        for _ in repeats(9):  # Single runs differ by more than the sync costs.
            joined, alone, apart = _ib_train(two), _apart(one), _apart(two)
            result.add("ib-train", 50 * joined / alone)
            result.add("Two separate jobs, with no sync", 50 * apart / alone)
            pair, single = (_torch(hosts, system="ddp", seconds=SECONDS) for hosts in (two, one))
            result.add("DDP", 50 * pair / single)
    yield result


def time_to_accuracy() -> Iterator[Result]:
    result = Result(f"LeNet, 2 hosts at 1 Gbit/s: time to {GOAL:.0%}", "s")
    with Hosts(2, rate="1gbit", timeout_s=3600) as hosts:
        for seed in repeats(5):
            result.add("ib-train", _ib_train_to_goal(hosts, seed))
            for system in ("ddp", "post-local", "ibsync"):
                limits = {"test_batches": TEST_BATCHES, "most_batches": MOST_BATCHES}
                took_s = _torch(hosts, system=system, seed=seed, accuracy=GOAL, **limits)
                result.add(NAMES[system], took_s)
    yield result


def _ib_train_to_goal(hosts: Hosts, seed: int) -> float:
    """The job's clock cannot stop for a test, so it writes snapshots, which are tested later."""
    with tempfile.TemporaryDirectory() as scratch:
        metrics = Path(scratch, "metrics")
        fields = {"snapshot": TEST_BATCHES, "snapshot_prefix": f"{scratch}/lenet"}
        fields |= {"random_seed": seed, "test_interval": 0, "max_iter": 4000}
        lenet.finish(lenet.start(hosts, "--metrics", metrics, **fields))
        start, *events = map(json.loads, metrics.read_text().splitlines())
        for event in events:
            if event["event"] == "snapshot" and _test(event["path"]) >= GOAL:
                return float(event["time"] - start["time"])
    return math.inf


def _test(state: str) -> float:
    from ibsync.caffe.formats.config import load_solver
    from ibsync.caffe.solver.solver import Solver

    with contextlib.closing(Solver(load_solver(lenet.SOLVER), seed=0)) as solver:
        solver.restore(Path(state))
        (result,) = solver.test()
    return next(output.value for output in result.outputs if output.name == "accuracy")
