"""Loads in the protocol core: each replaces its values exactly once, whatever the network does."""

from random import Random

import numpy as np
import pytest

from ibsync.engine import _native
from simulator.network import MS, SECOND, Weather
from simulator.world import Shape, World

BAD = Weather(loss=0.2, repeats=0.2, jitter_ns=3 * MS)


def read(rank):
    rank.buffer.read(values := np.empty_like(rank.world.first_weights))
    return values


def add(rank, change):
    rank.merger.take(rank.weights)
    rank.weights += change
    rank.merger.merge(rank.weights, _native.Rule.SUM, 1)
    rank.world.to_poll[rank] = None


def load(rank, values, start=0):
    rank.buffer.assign(np.asarray(values, np.float32), start)
    rank.world.to_poll[rank] = None


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("ranks", "wire"), [(2, "fp32"), (2, "bf16"), (4, "fp32"), (2, "sparse"), (4, "int4")]
)
def test_a_load_replaces_its_values_and_later_deltas_add_to_it(ranks, wire, seed):
    world = World(Shape(ranks, chunks=40, wire=wire), BAD, Random(seed))
    world.converge()
    loader, other, *_ = world.running()
    values = np.random.default_rng(seed).standard_normal(600).astype(np.float32) / 1000
    values[::3] = np.nan
    expected = world.first_weights.copy()
    np.copyto(expected[7:607], values, where=~np.isnan(values))
    load(loader, values, 7)
    assert np.array_equal(read(loader), expected)
    world.converge()
    assert all(np.array_equal(read(rank), expected) for rank in world.running())
    add(other, 1)
    world.converge()
    assert all(np.array_equal(read(rank), expected + 1) for rank in world.running())


@pytest.mark.parametrize("after_ms", [0, 1, 3, 10])
def test_a_load_outlives_the_death_of_an_owner(after_ms):
    world = World(Shape(3, chunks=40), BAD, Random(after_ms))
    world.converge()
    loader, _, dying = world.running()
    load(loader, -world.first_weights)
    world.run(after_ms * MS)
    dying.stop("killed")
    assert world.run(30 * SECOND, world.agree)
    world.converge()
    assert all(np.array_equal(read(rank), -world.first_weights) for rank in world.running())


def test_a_rank_that_is_alone_keeps_loads_and_deltas_in_order_for_one_that_joins():
    world = World(Shape(1, chunks=4), Weather(), Random(0))
    world.converge()
    [first] = world.running()
    add(first, 1)
    load(first, [-5, np.nan, -5], 15)
    add(first, 10)
    expected = world.first_weights + 11
    expected[[15, 17]] = 5
    assert world.join() and world.run(30 * SECOND, lambda: len(world.running()) == 2)
    world.converge()
    assert all(np.array_equal(read(rank), expected) for rank in world.running())
