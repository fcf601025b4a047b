"""Runs of ib-train with the stock LeNet solver, which several benchmarks share."""

import contextlib
import os
import re
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from harness import Hosts, Process, jobs

SOLVER = "solvers/lenet/solver.prototxt"
ONE_THREAD = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "eth0"}


def start(
    hosts: Hosts, *options: object, solvers: int = 1, solver: str = SOLVER, **fields: object
) -> list[Process]:
    """Return the ranks in their order, once they train. Keywords set solver fields."""
    settings = jobs.settings(**{"snapshot_after_train": "false", **fields})
    ranks = []
    for host in range(hosts.count):
        first = hosts.address(0) if host else hosts.count - 1
        command = ["ib-train", first, 7000, solver, solvers, *settings, *options]
        ranks.append(hosts.start(host, command, env=ONE_THREAD))
    for rank in ranks:
        rank.wait_for("Start training")
    return sorted(ranks, key=lambda rank: int(rank.find(r"Rank (\d+) of")[0]))


def finish(ranks: Sequence[Process]) -> str:
    """Return the log of ranks that must end well, and with one digest."""
    for rank in ranks:
        rank.popen.wait()
    log = "".join(rank.finish() for rank in ranks)
    assert len(set(jobs.digests(log))) == 1, log
    return log


def images_per_s(log: str) -> float:
    return float(re.findall(r"Throughput: (\S+) images/s", log)[0])


@contextlib.contextmanager
def slowed(pids: Sequence[int], factor: float, run_s: float = 0.002) -> Iterator[None]:
    """Let these processes run for only 1 / `factor` of the time."""
    done = threading.Event()

    def send(number: int) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def throttle() -> None:
        while not done.wait(run_s):
            send(signal.SIGSTOP)
            done.wait(run_s * (factor - 1))
            send(signal.SIGCONT)

    with ThreadPoolExecutor(1) as thread:
        # Or busy cores would skew it. If this is refused, the benchmark fails.
        thread.submit(os.sched_setscheduler, 0, os.SCHED_FIFO, os.sched_param(1)).result()
        throttling = thread.submit(throttle)
        try:
            yield
        finally:
            done.set()
            throttling.result()
