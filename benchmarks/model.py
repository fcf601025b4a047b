"""The model of a cycle's time in docs/performance.md, beside the simulator's."""

from collections.abc import Iterator
from random import Random

from simulator.network import MS, Weather
from simulator.world import Shape, World

from results import Result

CHUNKS, CHUNK_FLOATS, NS_PER_BYTE = 4096, 128, 20.0


def cycle_s(ranks: int, chunks: float, datagram_bytes: float, bytes_per_s: float) -> float:
    """A rank receives deltas for its own chunks from all others, and the rest's positions."""
    return 2 * (ranks - 1) / ranks * chunks * datagram_bytes / bytes_per_s


def model() -> Iterator[Result]:
    for ranks in (8, 32, 128):
        slots = max(32, ranks)
        shape = Shape(ranks, CHUNKS, CHUNK_FLOATS, slots, timeout_s=10)
        world = World(shape, Weather(ns_per_byte=NS_PER_BYTE), Random(0))
        world.converge(MS)
        result = Result(f"A simulated cycle of 2 MiB on {ranks} ranks, at 0.4 Gbit/s", "ms")
        for cycle in range(3):
            for rank in world.running():
                rank.step()
            began_ns = world.clock.now
            world.converge(MS)
            # The first finds the windows shut, and the round trips of an idle link.
            result.add(
                "simulator" if cycle else "its first cycle", (world.clock.now - began_ns) / MS
            )
        datagram_bytes = 36 + slots // 8 + 4 * CHUNK_FLOATS
        result.add("model", 1000 * cycle_s(ranks, CHUNKS, datagram_bytes, 1e9 / NS_PER_BYTE))
        yield result
