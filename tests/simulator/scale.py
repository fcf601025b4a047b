"""One large job: what a cycle costs each rank, and a takeover at that size."""

import gc
import resource
from random import Random

import psutil

from simulator.checker import require
from simulator.network import MS, SECOND, Weather
from simulator.rank import LANES
from simulator.world import Shape, World

CHUNKS = 1024


def measure(ranks, seed):
    gc.disable()  # It would sweep millions of datagrams again and again.
    try:
        return _measure(ranks, seed)
    finally:
        gc.enable()


def _measure(ranks, seed):
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    slots = (ranks + max(16, ranks // 4) + 31) // 32 * 32  # As the rendezvous chooses.
    shape = Shape(ranks, CHUNKS, slots=slots, timeout_s=10, tick_ns=50 * MS)
    before_bytes = psutil.Process().memory_info().rss
    world = World(shape, Weather(), Random(seed))
    state_bytes = (psutil.Process().memory_info().rss - before_bytes) / ranks
    world.converge(MS)

    before = _totals(world)
    for rank in world.running():
        rank.step()
    world.converge(MS)
    cycle = {name: (count - before[name]) / ranks for name, count in _totals(world).items()}

    for rank in world.running()[:LANES]:
        rank.step()
    world.run(MS)
    world.running()[0].stop("killed")
    require(world.run(SECOND, world.agree, MS), "the ranks do not agree on a view")
    world.converge(MS)
    require(len(world.running()) == ranks - 1, "a rank halted for no good reason")
    world.checker.check_end(world.running(), only_departures=False)
    return {
        "ranks": ranks,
        "chunks": CHUNKS,
        "datagrams sent in a cycle, by each rank": cycle["ucast_sent"] + cycle["mcast_sent"],
        "datagrams received": cycle["ucast_received"] + cycle["mcast_received"],
        "of them deltas": cycle["deltas_applied"],
        "positions sent or received": cycle["chunks_exchanged"],
        "bytes before a chunk's floats": 36 + slots // 8,
        "KiB of state in each rank": round(state_bytes / 1024),
    }


def _totals(world):
    counters = [rank.status().counters for rank in world.running()]
    return {name: sum(each[name] for each in counters) for name in counters[0]}
