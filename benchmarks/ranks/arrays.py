"""One rank of the engine's benchmarks, on a test host: arrays.py WORK FLOATS OPTIONS_AS_JSON."""

import functools
import json
import os
import re
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ibsync import Group, IBSync

NODE, NODES, SERVER = int(os.environ["NODE"]), int(os.environ["NODES"]), "10.78.0.1"
PLACE: dict[str, Any] = {"server": SERVER} if NODE else {"clients": NODES - 1}

Figures = dict[str, list[float]]


def timed(work: Callable[[], object], group: Group) -> float:
    """From when all ranks begin until the last has finished."""
    group.barrier()
    began = time.perf_counter()
    work()
    return float(group.all_reduce(np.array([time.perf_counter() - began]), "max")[0])


def engine_cycle(array: np.ndarray, sync: IBSync, group: Group) -> float:
    """Every chunk's delta to its owner and its position back, without the merges."""
    rank: Any = sync._rank
    buffer, began = rank._path.buffer, 0.0

    def merge() -> None:
        nonlocal began
        group.barrier()
        rank._context.merge()
        group.barrier()
        began = time.perf_counter()

    array += 1
    held = merge
    for engine in rank._path.engines._engines:
        held = functools.partial(engine.stand_still, held)
    held()
    buffer.wait_settled(buffer.tickets, 100 * 10**9)
    took_s = group.all_reduce(np.array([time.perf_counter() - began]), "max")
    return float(took_s[0])


def engine_costs(array: np.ndarray, sync: IBSync, group: Group) -> Figures:
    """The time of a cycle, and the processor time of the engines' threads in it."""
    tasks = Path("/proc/self/task").iterdir()
    engines = [each for each in tasks if (each / "comm").read_text() == "ibsync-engine\n"]

    def used_s() -> float:
        return sum(int((each / "schedstat").read_text().split()[0]) for each in engines) / 1e9

    figures: Figures = {"wall": [], "cpu": []}
    for _ in range(10):
        before_s = used_s()
        figures["wall"].append(engine_cycle(array, sync, group))
        figures["cpu"].append(used_s() - before_s)
    return {name: values[2:] for name, values in figures.items()}


def whole_cycle(array: np.ndarray, sync: IBSync, group: Group) -> float:
    array += 1
    return timed(lambda: (sync.step(), sync.flush()), group)


def cycle(array: np.ndarray, sync: IBSync, group: Group) -> Figures:
    import torch
    import torch.distributed as dist

    from ibsync.bench import peers

    peers.tune()
    dist.init_process_group("gloo", f"tcp://{SERVER}:7002", rank=NODE, world_size=NODES)
    tensor = torch.zeros(array.size)
    figures: Figures = {"engine": [], "whole": [], "flush": [], "gloo": []}
    for _ in range(12):
        figures["engine"].append(engine_cycle(array, sync, group))
        figures["whole"].append(whole_cycle(array, sync, group))
        array += 1
        figures["flush"].append(timed(sync.flush, group))
        tensor.add_(1)
        figures["gloo"].append(timed(lambda: dist.all_reduce(tensor), group))
    return {name: values[2:] for name, values in figures.items()}


def engine_only(array: np.ndarray, sync: IBSync, group: Group) -> Figures:
    return {"engine": [engine_cycle(array, sync, group) for _ in range(12)][2:]}


def bytes_moved(way: str, first: Mapping[str, float], last: Mapping[str, float]) -> float:
    """Those "sent" or "received" between two calls of stats(), on both channels."""
    return sum(last[name] - first[name] for name in (f"ucast_{way}_bytes", f"mcast_{way}_bytes"))


def unchanged(array: np.ndarray, sync: IBSync, group: Group) -> Figures:
    """The bytes that a cycle sends, in models, when only some of an embedding's rows change."""
    table, random, figures = array.reshape(-1, 1024), np.random.default_rng(NODE), {}
    for share in (1, 0.01, 0):
        sync.flush()
        group.barrier()
        first = sync.stats()
        for _ in range(5):
            table[random.permutation(len(table))[: int(share * len(table))]] += 1
            timed(lambda: (sync.step(), sync.flush()), group)
        sent = bytes_moved("sent", first, sync.stats())
        figures[f"{share:.0%} of the rows change"] = [sent / array.nbytes / 5]
    return figures


def growth(array: np.ndarray, sync: IBSync, group: Group) -> Figures:
    times_s = [whole_cycle(array, sync, group) for _ in range(7)][2:]
    # ru_maxrss would count the process that started this one too.
    (peak_kib,) = re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return {"whole": times_s, "peak": [1024 * int(peak_kib)]}


def link(array: np.ndarray, sync: IBSync, group: Group) -> Figures:
    """A solver that is always ahead of the link. Repeats and headers are not payload."""
    path: Any = sync._rank._path
    chunk_bytes = array.nbytes / path.buffer.rail_chunks(0)[1]
    marks = []
    for _ in range(2):
        for _ in range(1 + 30 * len(marks)):
            array += 1
            sync.step()
            time.sleep(0.1)
        marks.append((time.perf_counter(), path.engines.statuses()[0].counters))
    (began, first), (ended, last) = marks
    for _ in range(5):  # The others may still be measuring.
        array += 1
        sync.step()
    gain = {name: last[name] - first[name] for name in last}
    chunks = gain["deltas_applied"] + gain["positions_taken"]
    return {
        "bits": [8 * chunks * chunk_bytes / (ended - began)],
        "resent": [gain["resent"] / gain["chunks_sent"]],
    }


def bytes_sent(array: np.ndarray, sync: IBSync, group: Group) -> Figures:
    """When all ranks have merged before any sends, and when each sends as soon as it has merged."""
    figures = {}
    for suffix, one_cycle in (("", engine_cycle), (" with step() and flush()", whole_cycle)):
        one_cycle(array, sync, group)
        group.barrier()
        first = sync.stats()
        for _ in range(5):
            one_cycle(array, sync, group)
        last = sync.stats()
        for way in ("sent", "received"):
            figures[way + suffix] = [bytes_moved(way, first, last) / array.nbytes / 5]
    return figures


def idle(array: np.ndarray, sync: IBSync, group: Group) -> Figures:
    """The whole process: the engine, the control connections and the monitor."""
    whole_cycle(array, sync, group)
    began, used = time.perf_counter(), time.process_time()
    time.sleep(5)
    return {"share": [(time.process_time() - used) / (time.perf_counter() - began)]}


def main() -> None:
    work, floats, options = globals()[sys.argv[1]], int(sys.argv[2]), json.loads(sys.argv[3])
    array = np.zeros(floats, np.float32)
    with Group(port=7001, **PLACE) as group, IBSync(array, port=7000, **PLACE, **options) as sync:
        group.barrier()  # A rank that holds its engine must not keep another from starting.
        figures = work(array, sync, group)
    print(json.dumps(figures), flush=True)
    os._exit(0)  # Gloo's threads may abort an interpreter that is shutting down.


main()
