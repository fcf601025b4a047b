"""Times an all-reduce of float32 on two ranks, beside Gloo and Open MPI.

    python benchmarks/allreduce.py [--sizes 8 1M 64M] [--json FILE]

All three are called from the same two Python processes, on the same buffer, in place. They take
turns, so that a change in the machine's load hits all. Gloo has only TCP.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from ibsync import Group
from ibsync.cli.bench_ranks import size_in_bytes

# ibsync's option, and Open MPI's.
MEDIA = {"TCP": ("off", "tcp"), "shared memory": ("on", "vader")}
TURN_S = 0.02
MPI_IN_PLACE = ctypes.c_void_p(1)


def contenders(group, mpi, folder):
    """For each, a function that takes an array and returns the call to time."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store", rank=group.rank, world_size=2)
    names = "ompi_mpi_float", "ompi_mpi_op_sum", "ompi_mpi_comm_world"
    constants = [ctypes.byref(ctypes.c_char.in_dll(mpi, name)) for name in names]

    def gloo(data):
        tensor = torch.from_numpy(data)
        return lambda: dist.all_reduce(tensor)

    def open_mpi(data):
        arguments = MPI_IN_PLACE, ctypes.c_void_p(data.ctypes.data), data.size, *constants
        return lambda: mpi.MPI_Allreduce(*arguments)

    return {
        "ibsync": lambda data: lambda: group.all_reduce(data),
        "Gloo": gloo,
        "Open MPI": open_mpi,
    }


def time_calls(group, call, count):
    """The slower rank's seconds a call."""
    group.barrier()
    began = time.perf_counter()
    for _ in range(count):
        call()
    return float(group.all_reduce(np.array(time.perf_counter() - began), "max")) / count


def be_a_rank(arguments):
    mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    mpi.MPI_Init(None, None)
    with Group(transport="tcp", shm=MEDIA[arguments.medium][0]) as group:
        makers = contenders(group, mpi, arguments.folder)
        for size in arguments.sizes:
            data = np.empty(size // 4, np.float32)
            calls, counts = {name: make(data) for name, make in makers.items()}, {}
            for name, call in calls.items():
                data[:] = group.rank + 1
                call()
                assert (data == 3).all(), name
                data[:] = 0
                counts[name] = max(1, round(TURN_S / time_calls(group, call, 1)))
            samples = {name: [] for name in calls}
            for _ in range(arguments.turns):
                for name, call in calls.items():
                    samples[name].append(1e6 * time_calls(group, call, counts[name]))
            if group.rank == 0:
                print(json.dumps([size, samples]), flush=True)
    mpi.MPI_Finalize()


def measure(medium, arguments):
    with tempfile.TemporaryDirectory() as folder:
        command = ["mpirun", "-n", "2", "--allow-run-as-root", "--oversubscribe"]
        command += ["--bind-to", "none"]
        command += ["--mca", "pml", "ob1", "--mca", "btl", f"self,{MEDIA[medium][1]}"]
        command += ["--mca", "btl_tcp_if_include", "lo", "--mca", "mpi_yield_when_idle", "0"]
        command += [sys.executable, __file__, "--medium", medium, "--folder", folder]
        command += ["--turns", str(arguments.turns), "--sizes", *map(str, arguments.sizes)]
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in output.stdout.splitlines() if line.startswith("[")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--sizes", nargs="+", type=size_in_bytes, default=[1 << power for power in range(3, 29)])
    add("--turns", type=int, default=9)
    add("--medium", choices=MEDIA, help="only this one")
    add("--json", type=Path, metavar="FILE")
    add("--folder", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.folder:
        return be_a_rank(arguments)
    results = []
    for medium in [arguments.medium] if arguments.medium else MEDIA:
        print(f"\nOver {medium}: median microseconds, and how many times ibsync's each peer takes")
        print(f"{'bytes':>10}{'ibsync':>11}{'Gloo':>11}{'':7}{'Open MPI':>11}")
        for size, samples in measure(medium, arguments):
            ours, *peers = samples.values()
            line = f"{size:10}{np.median(ours):11.1f}"
            for times in peers:  # Turn by turn, since a shared machine's speed drifts.
                line += f"{np.median(times):11.1f}{np.median(np.divide(times, ours)):7.2f}"
            print(line)
            work = f"all-reduce of {size} B over {medium}"
            results.append({"work": work, "unit": "us", "samples": samples})
    if arguments.json:
        arguments.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
