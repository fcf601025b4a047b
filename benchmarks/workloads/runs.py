"""One run of a workload: synchronous in one process, or by real ranks over loopback."""

import contextlib
import math
import multiprocessing
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from harness import Process, jobs
from harness.processes import free_port
from ibsync import IBSync
from ibsync.errors import DivergedError
from workloads.catalog import WORKLOADS

import lenet

LENET = "lenet"
_CURVE_POINTS = 32
_LENET_STEPS, _LENET_BATCH, _LENET_RANKS = 3200, 64, 4
# Each step also sleeps this long for each solver of the job. All solvers are then in mid-step at
# once, and their gradients as old as on machines of their own, though they share a few cores.
_PAUSE_S = 0.001
_UNEQUAL_PAUSES = 16  # Of unequal solvers, the last one's pause over the first one's.
_UNEQUAL_LENET = 4  # Two of its solvers take this many times as long.


class Outcome(NamedTuple):
    """The final weights' test loss and accuracy, and the training loss along the run."""

    loss: float
    accuracy: float
    curve: list[float]


_DIVERGED = Outcome(math.inf, 0.0, [])


def samples(name: str) -> int:
    if name == LENET:
        return _LENET_STEPS * _LENET_BATCH
    return WORKLOADS[name].steps * WORKLOADS[name].batch


def run_synchronous(name: str, solvers: int, factor: float, seed: int) -> Outcome:
    """Train with the batches of so many solvers in each step, at `factor` times the rate."""
    if name == LENET:
        steps = _LENET_STEPS // solvers
        rates = {"base_lr": 0.01 * factor, "gamma": 1e-4 * solvers}
        return _run_lenet([], seed, steps, iter_size=solvers, **rates)
    workload = replace(WORKLOADS[name], rate=factor * WORKLOADS[name].rate)
    net, order, losses = workload.make_net(seed), workload.order(seed), []
    optimizer = workload.optimizer(net.parameters(), workload.rate)
    for first in range(0, workload.steps, solvers):
        examples = order[first : first + solvers].flatten()
        losses.append(workload.train(net, optimizer, examples, first))
        if not math.isfinite(losses[-1]):
            return _DIVERGED
    return Outcome(*workload.test(net), _thin(losses))


def run_ibsync(name: str, solvers: int, seed: int, *, unequal: bool = False) -> Outcome:
    """Train on the same batches with default settings. Each solver of torch's is a rank."""
    if name == LENET:
        ranks = min(solvers, _LENET_RANKS)
        return _run_lenet([solvers // ranks, f"--local={ranks}"], seed, _LENET_STEPS, unequal)
    workload, port = WORKLOADS[name], free_port()
    net, order = workload.make_net(seed), workload.order(seed)
    workload.test(net)  # Loads the data, once for all ranks.
    optimizer = workload.optimizer(net.train().parameters(), workload.rate)
    forks = multiprocessing.get_context("fork")
    taken, losses = forks.Value("q"), forks.RawArray("d", workload.steps)
    tested, diverged = forks.RawArray("d", 2), forks.Event()

    def take_batch() -> int:
        with taken.get_lock():
            taken.value += 1
            return taken.value - 1

    def be_rank(index: int) -> None:
        place = {"server": "127.0.0.1"} if index else {"clients": solvers - 1}
        pause_s = _PAUSE_S * solvers * _UNEQUAL_PAUSES ** (unequal * index / (solvers - 1))
        links = {"port": port, "interface": "lo", "transport": "udp", "peer_timeout": 120}
        try:
            with IBSync(net, optimizer, **place, **links):
                while (batch := take_batch()) < workload.steps:
                    time.sleep(pause_s)
                    losses[batch] = workload.train(net, optimizer, order[batch], batch)
        except DivergedError:
            diverged.set()
        if not index:
            tested[:] = workload.test(net)

    ranks = [forks.Process(target=be_rank, args=(index,)) for index in range(solvers)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert not any(rank.exitcode for rank in ranks), f"a rank of {name} has failed"
    return _DIVERGED if diverged.is_set() else Outcome(*tested, _thin(losses[:]))


def _run_lenet(
    options: Sequence[object], seed: int, steps: int, unequal: bool = False, **fields: object
) -> Outcome:
    shown = max(1, steps // 320)
    fields |= {"max_iter": steps, "test_interval": steps, "display": shown, "random_seed": seed}
    settings = jobs.settings(
        snapshot_after_train="false", snapshot_prefix="results/lenet", **fields
    )
    job = Process(["ib-train", lenet.SOLVER, *options, *settings], env=lenet.ONE_THREAD)
    with contextlib.ExitStack() as stack:
        if unequal:
            job.wait_for("Start training")
            stack.enter_context(lenet.slowed(job.family()[-2:], _UNEQUAL_LENET, 0.02))
        job.popen.wait()
    if "Training diverged" in job.output:
        return _DIVERGED
    log = job.finish()
    loss = float(re.findall(r"Test net output #\d+: loss = (\S+)", log)[-1])
    losses = re.findall(r"Iteration \d+ \(.*loss = (\S+)", log)
    return Outcome(loss, 100 * jobs.accuracy(log), _thin(list(map(float, losses))))


def _thin(losses: Sequence[float]) -> list[float]:
    parts = np.array_split(np.array(losses), min(len(losses), _CURVE_POINTS))
    return [float(part.mean()) for part in parts]
