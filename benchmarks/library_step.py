"""What `IBSync` costs a rank: the time of `step()` beside a memcpy, and the extra memory.

    python benchmarks/library_step.py [--floats N] [--json FILE]

Two ranks on loopback hold a torch model, with the default options. They take turns at stepping, so
each merge meets the other's change, and each is timed with its rank's engine sending beside it.
The steps get cores of their own and the engines the rest, if there are any, unless --unpinned.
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

TENSORS, TURNS, WARM_TURNS = 100, 12, 3


def memory_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(found[1])


def run_rank(index, port, args, turn, results) -> None:
    floats, threads, cores = args.floats, args.threads, sorted(os.sched_getaffinity(0))
    pinned = len(cores) > threads and not args.unpinned
    torch.set_num_threads(threads)
    model = torch.nn.ParameterList(torch.randn(floats // TENSORS) for _ in range(TENSORS))
    change = torch.randn(floats // TENSORS) / 1000
    source, target = np.ones(floats, np.float32), np.ones(floats, np.float32)
    samples = {"step()": [], "step(), its own thread's time": [], "memcpy": []}
    before_bytes = memory_bytes("VmRSS")
    place = {"server": "127.0.0.1"} if index else {"clients": 1}
    os.sched_setaffinity(0, cores[threads:] if pinned else cores)  # The engine inherits it.
    with IBSync(model, port=port, interface="lo", transport="udp", **place) as sync:
        os.sched_setaffinity(0, cores[:threads] if pinned else cores)
        for count in range(2 * (WARM_TURNS + TURNS)):
            turn.wait()
            if count % 2 != index:
                continue
            for parameter in model:
                parameter.data += change
            began = time.perf_counter()
            np.copyto(target, source)
            copied, cpu_began = time.perf_counter(), time.thread_time()
            sync.step()
            took = time.perf_counter() - copied, time.thread_time() - cpu_began, copied - began
            if count >= 2 * WARM_TURNS:
                for values, seconds in zip(samples.values(), took, strict=True):
                    values.append(1000 * seconds)
            time.sleep(floats / 1e8)  # As the next step's computing would take.
    results.put((samples, (memory_bytes("VmHWM") - before_bytes) / (4 * floats)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--floats", type=int, default=25_000_000)
    parser.add_argument("--threads", type=int, default=1, help="of torch, and so of the merge")
    parser.add_argument("--unpinned", action="store_true")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    forking = multiprocessing.get_context("fork")
    shared = port, args, forking.Barrier(2, timeout=120), forking.Queue()
    ranks = [forking.Process(target=run_rank, args=(index, *shared)) for index in range(2)]
    for each in ranks:
        each.start()
    (first, memory), (second, more_memory) = (shared[-1].get(timeout=600) for _ in ranks)
    samples = {name: first[name] + second[name] for name in first}
    copy_ms = statistics.median(samples["memcpy"])
    for name, values in samples.items():
        median = statistics.median(values)
        print(
            f"{name}: {median:.1f} ms ({min(values):.1f} to {max(values):.1f}), "
            f"{median / copy_ms:.2f} memcpys"
        )
    print(f"Peak extra memory: {max(memory, more_memory):.2f} times the parameters")
    if args.json:
        what = f"{args.floats / 1e6:g} million parameters"
        timed = {"ibsync": samples["step()"], "4 memcpys": [4 * ms for ms in samples["memcpy"]]}
        held = {"ibsync": [memory, more_memory]}
        rows = [
            {"work": f"step() of {what}", "unit": "ms", "samples": timed},
            {"work": f"Extra memory for {what}", "unit": "copies", "samples": held},
        ]
        args.json.write_text(json.dumps(rows))


if __name__ == "__main__":
    main()
