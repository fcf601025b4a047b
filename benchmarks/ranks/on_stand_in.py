"""Two ranks in one process, on the stand-in verbs provider, for benchmarks/verbs_cost.py.

on_stand_in.py PROVIDER COUNTER ENCRYPT MIB CYCLES prints what each cycle cost the engines, as JSON.
"""

import contextlib
import ctypes
import json
import logging
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from harness import free_port
from harness.stand_in import Fabric
from ibsync import IBSync

FIELDS = "sends", "sent_bytes", "signalled", "post_sends", "post_receives", "polls", "notifies"
WARM_UP_CYCLES = 2


def totals(fabric: Fabric, counter: ctypes.CDLL) -> dict[str, float]:
    found = {name: sum(getattr(each, name) for each in fabric.adapters) for name in FIELDS}
    tasks = Path("/proc/self/task").iterdir()
    engines = [each for each in tasks if (each / "comm").read_text() == "ibsync-engine\n"]
    used_ns = sum(int((each / "schedstat").read_text().split()[0]) for each in engines)
    found["engine_ns"] = used_ns - sum(each.own_ns for each in fabric.adapters)
    return found | {"copied_bytes": ctypes.c_long.in_dll(counter, "copied_bytes").value}


def time_memcpy(to: np.ndarray, source: np.ndarray) -> float:
    began_ns = time.thread_time_ns()
    np.copyto(to, source)
    return (time.thread_time_ns() - began_ns) / source.nbytes


def main(provider: str, counter_path: str, encrypt: str, mib: str, cycles: str) -> None:
    # On one core each engine finds work waiting, as at line rate, and the ranks take turns.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    logging.getLogger("ibsync").setLevel(logging.ERROR)
    counter, port = ctypes.CDLL(counter_path), free_port()
    arrays = [np.ones(int(mib) << 18, np.float32) for _ in range(2)]
    spare = arrays[0].copy()
    options = {"transport": "verbs", "interface": "lo", "rails": 1, "wire": "fp32", "merge": "sum"}
    options |= {"encrypt": encrypt, "port": port, "peer_timeout": 600}

    def join(rank: int) -> IBSync:
        place = {"server": "127.0.0.1"} if rank else {"clients": 1}
        return IBSync(arrays[rank], adapter=f"fake{rank}", **place, **options)

    def cycle(rank: int) -> None:
        arrays[rank] += 1
        syncs[rank].flush()

    with contextlib.ExitStack() as stack:
        fabric = Fabric(provider, stack.enter_context(tempfile.TemporaryDirectory()))
        for _ in range(2):
            fabric.add("RoCE").is_timed = True
        threads = stack.enter_context(ThreadPoolExecutor(2))
        syncs, costs = list(threads.map(join, range(2))), []
        for number in range(-WARM_UP_CYCLES, int(cycles)):
            counter.count_instructions(number >= 0)
            before = totals(fabric, counter)
            list(threads.map(cycle, range(2)))
            costs.append({name: n - before[name] for name, n in totals(fabric, counter).items()})
            costs[-1]["memcpy_ns_per_byte"] = time_memcpy(spare, arrays[0])
        counter.count_instructions(False)
        list(threads.map(IBSync.close, syncs))
    expected = 1 + 2 * (WARM_UP_CYCLES + int(cycles))
    assert all((each == expected).all() for each in arrays)
    print(json.dumps(costs[WARM_UP_CYCLES:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
