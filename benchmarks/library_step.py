"""What `IBSync` costs a rank: the time that it adds to a step beside a memcpy, and the memory.

    python benchmarks/library_step.py [--floats N] [--json FILE]

Two ranks on loopback hold a torch model, with the default options. They take turns at stepping, so
each merge meets the other's change, and each is timed with its rank's engine sending beside it.
The steps get cores of their own and the engines the rest, if there are any, unless --unpinned.
A step moves the weights by a thousandth of their size, so steps come to share merges.
"""

import argparse
import json
import multiprocessing
import os
import re
import socket
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from ibsync import IBSync

from results import Result, table

TENSORS, WARM_STEPS = 100, 72
WINDOWS, WINDOW_STEPS = 3, 8  # Each window holds at least one merge.


def memory_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1])


class Noise(torch.optim.Optimizer):
    """Adds a random change to each tensor, and notes how long that took."""

    def __init__(self, model: torch.nn.ParameterList) -> None:
        super().__init__(model.parameters(), {})
        self.noise, self.took_s = torch.randn(2 * len(model[0])) / 1000, 0.0

    def add(self) -> None:
        began, count = time.perf_counter(), len(self.noise) // 2
        change = self.noise.narrow(0, torch.randint(count, []).item(), count)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(change)
        self.took_s = time.perf_counter() - began

    def step(self) -> None:
        self.add()


def run_rank(index, port, args, is_hooked, turn, results) -> None:
    floats, threads, cores = args.floats, args.threads, sorted(os.sched_getaffinity(0))
    pinned = len(cores) > threads and not args.unpinned
    torch.set_num_threads(threads)
    torch.manual_seed(index)
    model = torch.nn.ParameterList(torch.randn(floats // TENSORS) for _ in range(TENSORS))
    optimizer, steps_s, copies_s = Noise(model), [], []
    source, target = np.ones(floats, np.float32), np.ones(floats, np.float32)
    before_bytes = memory_bytes("VmRSS")
    place = {"server": "127.0.0.1"} if index else {"clients": 1}
    links = {"port": port, "interface": "lo", "transport": "udp"}
    os.sched_setaffinity(0, cores[threads:] if pinned else cores)  # The engine inherits it.
    with IBSync(model, optimizer if is_hooked else None, **links, **place) as sync:
        os.sched_setaffinity(0, cores[:threads] if pinned else cores)
        for count in range(2 * (WARM_STEPS + WINDOWS * WINDOW_STEPS)):
            turn.wait()
            if count % 2 != index:
                continue
            began = time.perf_counter()
            np.copyto(target, source)
            copied = time.perf_counter()
            optimizer.step() if is_hooked else (optimizer.add(), sync.step())
            steps_s.append(time.perf_counter() - copied - optimizer.took_s)
            copies_s.append(copied - began)
            time.sleep(floats / 2e8)  # As the next step's computing would take.
    copies = np.reshape(steps_s[WARM_STEPS:], (WINDOWS, -1)) / statistics.median(copies_s)
    results.put((copies, (memory_bytes("VmHWM") - before_bytes) / (4 * floats)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--floats", type=int, default=25_000_000)
    parser.add_argument("--threads", type=int, default=1, help="of torch, and so of the merge")
    parser.add_argument("--unpinned", action="store_true")
    parser.add_argument("--json", type=Path)
    args, forking = parser.parse_args(), multiprocessing.get_context("fork")
    what = f"{args.floats / 1e6:g} million parameters"
    mean = Result(f"What a step of {what} costs, in the mean", "memcpys")
    merging = Result(f"What it costs at most, of {WINDOW_STEPS} steps", "memcpys")
    memory = Result("A rank's peak extra memory", "copies")
    for name, is_hooked in ("step() with no optimizer", False), ("An optimizer's step", True):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = port, args, is_hooked, forking.Barrier(2, timeout=120), forking.Queue()
        ranks = [forking.Process(target=run_rank, args=(index, *shared)) for index in range(2)]
        for each in ranks:
            each.start()
        for copies, held in [shared[-1].get(timeout=600) for _ in ranks]:
            mean.add(name, *copies.mean(1).tolist())
            merging.add(name, *copies.max(1).tolist())
            memory.add(name, held)
    if args.json:
        args.json.write_text(json.dumps([vars(each) for each in (mean, merging, memory)]))
    else:
        print(table([mean, merging, memory]))


if __name__ == "__main__":
    main()
