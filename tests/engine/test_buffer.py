"""The flat buffer and the protocol core, seen from Python."""

import os
import signal
import sys
import threading
from random import Random

import numpy as np
import pytest

from harness import Process
from harness.processes import wait_until
from ibsync.engine import _native
from simulator.network import MS, SECOND, Weather
from simulator.world import Shape, World

MERGE_FOR_EVER = """
import os, sys, numpy as np
from ibsync.engine import _native
memory = os.open(sys.argv[1], os.O_RDWR)
buffer = _native.Buffer.attach([memory, os.eventfd(0)])
merger, weights = _native.Merger(buffer, []), np.zeros(buffer.floats, np.float32)
while True:
    weights += 1
    merger.merge(weights, _native.Rule.SUM, 1)
"""


def test_a_solver_that_dies_with_a_lock_stops_nobody():
    buffer = _native.Buffer(1 << 20, 1 << 14, 1, shared=True)  # One stripe, and so one lock.
    solver = Process(
        [sys.executable, "-c", MERGE_FOR_EVER, f"/proc/{os.getpid()}/fd/{buffer.fds[0]}"]
    )
    weights = np.empty(buffer.floats, np.float32)

    def caught_with_the_lock():
        tickets = buffer.tickets
        solver.signal(signal.SIGCONT)
        wait_until(lambda: buffer.tickets > tickets, lambda: solver.output)
        solver.signal(signal.SIGSTOP)
        os.waitpid(solver.pid, os.WUNTRACED)
        reader = threading.Thread(target=buffer.read, args=[weights])
        reader.start()
        reader.join(0.5)
        return reader.is_alive() and reader

    reader = wait_until(caught_with_the_lock)
    solver.signal(signal.SIGKILL)
    reader.join()
    assert set(np.unique(weights)) <= {buffer.tickets, buffer.tickets + 1}
    before, merger = weights.copy(), _native.Merger(buffer, [])
    weights += 10
    merger.merge(weights, _native.Rule.SUM, 1)
    buffer.read(weights)
    assert (weights == before + 10).all()


def settled_world(ranks, **shape):
    world = World(Shape(ranks, chunks=64, chunk_floats=256, **shape), Weather(), Random(0))
    world.run(SECOND)
    return world


def sent(world, name="sent_bytes"):
    counters = [rank.status().counters for rank in world.running()]
    return np.array([each[f"ucast_{name}"] + each[f"mcast_{name}"] for each in counters])


def add(world, change):
    for rank in world.running():
        rank.weights += change
        rank.merger.merge(rank.weights, _native.Rule.SUM, 1)
        world.to_poll[rank] = None
    world.converge(MS)


def test_chunks_that_nobody_changed_are_not_sent():
    world = settled_world(3)
    before = [rank.status().counters["chunks_exchanged"] for rank in world.running()]
    add(world, np.arange(world.shape.floats) == 5000)
    after = [rank.status().counters["chunks_exchanged"] for rank in world.running()]
    assert np.subtract(after, before).tolist() == [1, 1, 1]


def test_an_idle_job_sends_only_heartbeats():
    world = settled_world(3)
    before = sent(world, "sent")
    world.run(10 * SECOND)
    assert (sent(world, "sent") - before).max() <= 2 * 2 * 51  # A probe and an answer, 5 a second.


@pytest.mark.parametrize(("wire", "models"), [("fp32", 1), ("bf16", 7 / 16 + 1 / 8)])
def test_with_multicast_each_of_8_ranks_sends_one_model_in_a_cycle(wire, models):
    world = settled_world(8, wire=wire)
    before = sent(world)
    add(world, 1)
    overhead = (sent(world) - before) / (4 * world.shape.floats) - models
    assert overhead.min() > 0 and overhead.max() < 0.15  # Headers weigh more on chunks this small.


def test_bf16_keeps_what_it_rounds_off_and_all_ranks_end_with_the_same_bits():
    world = settled_world(2, wire="bf16")
    change = 1 + 2**-9 + 2**-10  # In bf16, 1.
    for _ in range(64):
        add(world, change)
    finals = [np.empty_like(world.first_weights) for _ in range(2)]
    for rank, final in zip(world.running(), finals, strict=True):
        rank.buffer.read(final)
    assert finals[0].tobytes() == finals[1].tobytes()
    gained = (finals[0] - world.first_weights)[:1000]
    assert abs(gained - 128 * change).max() < 2**-7  # Without the feedback, 24 times that.


def test_finite_deltas_never_add_up_to_an_infinity():
    world = settled_world(3)
    add(world, np.float32(3e38))
    weights = np.empty_like(world.first_weights)
    world.running()[0].buffer.read(weights)
    assert (weights == np.finfo(np.float32).max).all()
