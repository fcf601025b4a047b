"""Two hosts of two CPU processes at 1 Gbit/s: IBSync with a wrapped model, beside HSDP over Gloo.

The processes share this machine's cores. So each step also sleeps, in place of a GPU's work: for
50 ms, or on the slow host for 150 ms. All runs train on the same number of samples.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from goodput import load_images

from harness import Hosts

from results import Result, repeats

RANK = Path(__file__).parent / "ranks" / "wrapped.py"
SYSTEMS = {"fsdp": "IBSync with FSDP2", "ddp": "IBSync with DDP", "hsdp": "HSDP over Gloo"}
CASES = {1: "equal hosts", 3: "one host three times slower"}
LONGEST_S = 600


def hosts() -> Iterator[Result]:
    work = "Two hosts of two processes at 1 Gbit/s"
    rates = {each: Result(f"{work}, {case}", "samples/s") for each, case in CASES.items()}
    accuracies = {each: Result(f"Test accuracy, {case}", "%") for each, case in CASES.items()}
    with tempfile.TemporaryDirectory() as scratch:
        torch.save([*load_images("train"), *load_images("test")], data := Path(scratch, "data.pt"))
        for seed in repeats(1):
            for system, slowness, rate, accuracy in _run(data, seed):
                rates[int(slowness)].add(SYSTEMS[system], float(rate))
                accuracies[int(slowness)].add(SYSTEMS[system], 100 * float(accuracy))
    yield from (*rates.values(), *accuracies.values())


def _run(data: Path, seed: int) -> list[tuple[str, str, str, str]]:
    runs = [f"{system}:{slowness}" for slowness in CASES for system in SYSTEMS]
    script = [RANK, data, seed, os.environ.get("SAMPLES", "12800"), *runs]
    env = {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "eth0", "XDG_STATE_HOME": data.parent}
    with Hosts(2, rate="1gbit") as machines:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        torchrun += ["--nproc-per-node=2", f"--master-addr={machines.address(0)}"]
        nodes = [machines.start(n, [*torchrun, f"--node-rank={n}", *script], env) for n in (0, 1)]
        for each in nodes:
            assert each.popen.wait(LONGEST_S) == 0, each.output[-3000:]
        return nodes[0].find(r"Result (\w+) (\d+): (\S+) (\S+)\n")
