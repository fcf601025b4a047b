"""How much training four hosts get done, when one is killed every 20 s and restarted.

A host counts as alive from the moment that its process has imported torch and read its data.
Goodput is the job's rate for each living host, over that rate before the first kill.
Accuracy is judged on other runs, in which each seed trains once with kills and once without.
"""

import bisect
import contextlib
import importlib.util
import itertools
import math
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import numpy as np
import psutil
import torch

from harness import Hosts, Process
from ibsync.caffe.caffe_pb2 import Datum

from results import Result, repeats

RANK = Path(__file__).parent / "ranks" / "preempted.py"
SYSTEMS = {
    "async": "IBSync",
    "sync": "IBSync in sync mode",
    "torchft": "torchft",
    "torchrun": "torchrun --max-restarts",
}
NODES, KILL_INTERVAL_S, LAST_KILL_AT = 4, 20, 0.85
LONGEST_S, LONGEST_TORCHRUN_S = 600, 130  # It may never finish.
ACCURACY_SEEDS = 5
_STORE = "import torch, time; s = torch.distributed.TCPStore('10.78.0.5', 29400, None, True); "
_STORE += "print('listening', flush=True); time.sleep(1e6)"
_LIGHTHOUSE = "--min_replicas=3 --join_timeout_ms=500 --heartbeat_timeout_ms=500 --quorum_tick_ms=5"


def goodput() -> Iterator[Result]:
    share = Result("Goodput of 4 hosts, with a kill every 20 s", "%")
    stall = Result("The survivors' longest pause after a kill", "s")
    rejoin = Result("From a restarted rank's call to the end of its first step", "s")
    accuracy = Result("The test accuracy of that job", "%")
    with _folder_with_data() as scratch:
        for system, name in SYSTEMS.items():
            if system == "torchft" and not importlib.util.find_spec("torchft"):
                print("goodput goes without torchft, which is not installed.")
                continue
            for seed in repeats(1):
                job = Job(system, seed, scratch).run(kills=True)
                share.add(name, 100 * job.goodput())
                stall.add(name, *job.stalls_s())
                rejoin.add(name, *(list(job.rejoins_s()) or [math.inf]))
                for each in job.accuracies():
                    accuracy.add(name, each)
    yield from (share, stall, rejoin, accuracy)


def accuracy_with_kills() -> Iterator[Result]:
    accuracy = Result("The test accuracy of 4 hosts", "%")
    with _folder_with_data() as scratch:
        for system, seed in itertools.product(("async", "sync"), range(ACCURACY_SEEDS)):
            with ThreadPoolExecutor() as threads:  # These are not timed, so they share the machine.
                jobs = [Job(system, seed, scratch) for _ in range(2)]
                killed, unbroken = threads.map(Job.run, jobs, (True, False))
            accuracy.add(f"{SYSTEMS[system]}, with kills", *killed.accuracies())
            accuracy.add(f"{SYSTEMS[system]}, with no kill", *unbroken.accuracies())
    yield accuracy


@contextlib.contextmanager
def _folder_with_data() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        torch.save([*load_images("train"), *load_images("test")], Path(scratch, "data.pt"))
        yield scratch


class Job:
    """One run, and the events of each process that it has had."""

    def __init__(self, system: str, seed: int, scratch: str) -> None:
        self._system, self._seed, self._folder = system, seed, tempfile.mkdtemp(dir=scratch)
        self._processes: list[Process] = []  # The first four, and then one for each kill.
        self._ended_at = 0.0
        self._kills: list[tuple[float, Process]] = []

    def run(self, kills: bool = False) -> "Job":
        victims = random.Random(self._seed).sample(range(NODES), NODES) * 8
        with Hosts(NODES + 1, mtu=1500) as hosts:  # The fifth has the peers' coordinator.
            coordinator = self._start_coordinator(hosts)
            living = [self._start(hosts, node) for node in range(NODES)]
            for each in living:
                each.wait_for("Step at")
            due = (began := time.monotonic()) + KILL_INTERVAL_S
            longest_s = LONGEST_TORCHRUN_S if self._system == "torchrun" else LONGEST_S
            while not self.accuracies() and time.monotonic() < began + longest_s:
                time.sleep(0.5)
                if kills and time.monotonic() > due and self._steps()[-1][1] < LAST_KILL_AT:
                    node, due = victims.pop(), due + KILL_INTERVAL_S
                    self._kills.append((_kill(living[node]), living[node]))
                    living[node] = self._start(hosts, node)
            self._ended_at = self._steps()[-1][0] if self.accuracies() else time.monotonic()
            assert self.accuracies() or self._system == "torchrun", living[0].output[-2000:]
            for each in filter(None, [*living, coordinator]):
                _kill(each)
        return self

    def goodput(self) -> float:
        steps, first_kill = self._steps(), self._kills[0][0]
        (start, at_start), end = steps[4 * NODES], self._ended_at
        at_end = max(done for _, done in steps[-4 * NODES :])
        before, at_kill = steps[bisect.bisect(steps, (first_kill,)) - 1]
        unbroken = (at_kill - at_start) / (NODES * (before - start))
        dead_s = sum(
            min([end, *_times(restarted, "Ready")]) - killed_at
            for (killed_at, _), restarted in zip(self._kills, self._processes[NODES:], strict=True)
        )
        return (at_end - at_kill) / (NODES * (end - before) - dead_s) / unbroken

    def stalls_s(self) -> Iterator[float]:
        """The longest time between two steps of a survivor, until the victim is ready again."""
        for (at, victim), restarted in zip(self._kills, self._processes[NODES:], strict=True):
            until = min([at + KILL_INTERVAL_S, *_times(restarted, "Ready")])
            living = [each for each in self._processes if each not in dict(self._kills).values()]
            others = [_times(each, "Step") for each in self._processes if each is not victim]
            others += [[*_times(each, "Step")[-1:], self._ended_at] for each in living]
            pairs = (pair for times in others for pair in itertools.pairwise(times))
            yield max((b - a for a, b in pairs if b > at and a < until), default=KILL_INTERVAL_S)

    def rejoins_s(self) -> Iterator[float]:
        for each in self._processes[NODES:]:
            if steps := _times(each, "Step"):
                yield steps[0] - _times(each, "Ready")[0]

    def accuracies(self) -> list[float]:
        """There is one if the job has finished in time."""
        found = (value for each in self._processes for value in each.find(r"Accuracy at .*: (.+)"))
        return [100 * float(each) for each in itertools.islice(found, 1)]

    def _steps(self) -> list[tuple[float, float]]:
        """The time of each step, and the share of the job that was then done."""
        found = (step for each in self._processes for step in each.find(r"Step at (\S+): (\S+)\n"))
        return sorted((float(at), float(done)) for at, done in found)

    def _start(self, hosts: Hosts, node: int) -> Process:
        command: list[object] = [sys.executable, RANK, self._system, self._seed, self._folder]
        if self._system == "torchrun":
            elastic = "--nnodes=4 --max-restarts=100 --monitor-interval=0.1 --rdzv-backend=c10d"
            elastic += " --run-path --start-method=fork"  # A new worker need not import torch.
            waits = "keep_alive_interval=1,keep_alive_max_attempt=3,is_host=0"
            store = ["--rdzv-endpoint=10.78.0.5:29400", "--rdzv-id=job", f"--rdzv-conf={waits}"]
            own = f"--local-addr={hosts.address(node)}"
            command[1:1] = ["-m", "torch.distributed.run", *elastic.split(), *store, own]
        env = {
            "OMP_NUM_THREADS": 1,
            "GLOO_SOCKET_IFNAME": "eth0",
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1,
            "XDG_STATE_HOME": f"{self._folder}/state{node}",
        }
        self._processes.append(hosts.start(node, command, env))
        return self._processes[-1]

    def _start_coordinator(self, hosts: Hosts) -> Process | None:
        if self._system == "torchrun":
            (store := hosts.start(NODES, [sys.executable, "-c", _STORE])).wait_for("listening")
            return store
        if self._system == "torchft":
            program = shutil.which("torchft_lighthouse")
            (lighthouse := hosts.start(NODES, [program, *_LIGHTHOUSE.split()])).wait_for(
                "listening"
            )
            return lighthouse
        return None


def _kill(process: Process) -> float:
    """Kill it with its children, which torchrun puts in sessions of their own. Return when."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        for each in [parent, *parent.children(recursive=True)]:
            each.kill()
    return time.monotonic()


def _times(process: Process, event: str) -> list[float]:
    return list(map(float, process.find(rf"{event} at (\S+):")))


def load_images(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    with lmdb.open(f"data/fashion-mnist/{name}_lmdb", readonly=True, lock=False) as database:
        datums = [Datum.FromString(value) for _, value in database.begin().cursor()]
    pixels = np.frombuffer(b"".join(each.data for each in datums), np.uint8)
    return torch.tensor(pixels).view(-1, 784), torch.tensor([each.label for each in datums])
