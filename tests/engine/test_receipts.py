"""Positions without floats, which the peer of a job of two works out for itself."""

from random import Random

import numpy as np
import pytest
import torch
from library.threads import run_ranks

from ibsync.engine import _native
from simulator.network import MS, SECOND, Weather
from simulator.wire import POSITION, kind
from simulator.world import Shape, World

HEAD_BYTES = 40


def watched_world(ranks, weather, **shape):
    """And the sizes of the positions that are sent once it has settled."""
    sizes = []

    def watch(_, datagram):
        if kind(datagram) == POSITION:
            sizes.append(len(datagram))
        return [datagram]

    world = World(Shape(ranks, chunks=60, chunk_floats=64, **shape), weather, Random(0), watch)
    world.converge()
    sizes.clear()
    return world, sizes


def add(rank, change):
    rank.weights += change
    rank.merger.merge(rank.weights, _native.Rule.SUM, 1)
    rank.world.to_poll[rank] = None


def finals(world):
    arrays = [np.empty_like(world.first_weights) for _ in world.running()]
    for rank, array in zip(world.running(), arrays, strict=True):
        rank.buffer.read(array)
    return arrays


@pytest.mark.parametrize(("ranks", "receipts"), [(2, 30), (3, 0)])
def test_only_an_only_peer_gets_receipts(ranks, receipts):
    world, sizes = watched_world(ranks, Weather())
    add(world.running()[0], 1)
    world.converge(MS)
    assert (len(sizes), sizes.count(HEAD_BYTES)) == (60, receipts)
    assert all((each == world.first_weights + 1).all() for each in finals(world))


def test_a_position_with_the_owners_change_in_it_has_its_floats():
    world, sizes = watched_world(2, Weather())
    for rank in world.running():
        add(rank, 1)
    world.converge(MS)
    assert sizes == 60 * [HEAD_BYTES + 4 * 64]


@pytest.mark.parametrize("multicast", [False, True])
def test_receipts_do_not_break_up_a_run_of_whole_positions(multicast):
    world, sizes = watched_world(2, Weather(), multicast=multicast)
    sender, owner = world.running()
    changes = np.zeros((2, 60, 64), np.float32)
    changes[0, 30:38] = changes[1, 30:38:2] = 1
    add(sender, changes[0].ravel())
    add(owner, changes[1].ravel())
    owner.freeze()  # It then finds all the deltas at once.
    world.run(MS)
    owner.thaw()
    world.converge(MS)
    assert sizes == 4 * [HEAD_BYTES + 4 * 64] + 4 * [HEAD_BYTES]


@pytest.mark.parametrize("wire", ["fp32", "bf16"])
@pytest.mark.parametrize("multicast", [False, True])
def test_sums_that_round_end_in_the_same_bits_on_a_bad_network(wire, multicast):
    weather = Weather(loss=0.2, repeats=0.2, jitter_ns=3 * MS, stragglers=0.02)
    world, sizes = watched_world(2, weather, wire=wire, multicast=multicast)
    rng, total = np.random.default_rng(0), world.first_weights.astype(np.float64)
    for _ in range(60):
        change = rng.standard_normal(total.size, np.float32)
        add(world.random.choice(world.running()), change)
        total += change
        world.run(world.random.choice([MS, 10 * MS, SECOND // 4]))
        if world.random.random() < 0.3:
            world.converge(MS)
            assert len({each.tobytes() for each in finals(world)}) == 1
    world.converge(MS)
    assert np.abs(finals(world)[1] - total).max() < 0.05
    assert 0.1 < sizes.count(HEAD_BYTES) / len(sizes) < 0.9


@pytest.mark.parametrize("wire", ["fp32", "bf16"])
def test_sums_that_round_end_in_the_same_bits_as_a_third_rank_comes_and_goes(wire):
    world, sizes = watched_world(2, Weather(loss=0.1, jitter_ns=3 * MS), wire=wire)
    pair, rng = world.running(), np.random.default_rng(0)
    total = world.first_weights.astype(np.float64)
    for turn in range(8):
        change = rng.standard_normal(total.size, np.float32)
        add(pair[turn // 2 % 2], change)
        total += change
        world.run(2 * MS)  # The view changes while deltas and receipts are on their way.
        if turn % 2:
            world.running()[-1].stop("left", "it is done.")
        else:
            world.join()
        assert world.run(10 * SECOND, world.agree)
        world.converge(MS)
        assert len(world.running()) == 3 - turn % 2
        assert len({each.tobytes() for each in finals(world)}) == 1
    assert np.abs(finals(world)[0] - total).max() < 0.05
    assert HEAD_BYTES in sizes


def test_a_rank_that_flushes_denormals_ends_with_the_same_bits():
    tiny = np.float32(1e-40)

    def work(index, join):
        torch.set_flush_denormal(index == 1)  # For this thread, and those that it starts.
        with join(array := np.zeros(50_000, np.float32), merge="sum") as sync:
            if index == 0:
                array += tiny
                sync.step()
        return array

    for array in run_ranks(2, work):
        assert (array == tiny).all()
