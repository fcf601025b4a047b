"""Chunks of zeros in a sparse buffer, which travel without their floats."""

from random import Random

import numpy as np

from simulator.network import MS, SECOND, Weather
from simulator.wire import OFFER, POSITION, kind
from simulator.world import Shape, World

BLANK_BYTES, WHOLE_BYTES = 44, 40 + 4 * 64
SHAPE = Shape(3, chunks=60, chunk_floats=64, blank_chunks=50)


def assert_all_hold(world, expected):
    world.converge(MS)
    for rank in world.running():
        rank.buffer.read(values := np.full_like(expected, 7))
        assert np.array_equal(values, expected)


def test_only_chunks_with_values_spread_whole():
    sizes = set()

    def watch(_, datagram):
        if kind(datagram) in (POSITION, OFFER):
            sizes.add((int.from_bytes(datagram[24:28], "little") < 50, len(datagram)))
        return [datagram]

    world = World(SHAPE, Weather(loss=0.1), Random(0), watch)
    assert_all_hold(world, world.first_weights)
    assert sizes == {(True, BLANK_BYTES), (False, WHOLE_BYTES)}


def test_a_blank_chunk_can_be_filled_and_emptied_across_epochs():
    world = World(SHAPE, Weather(loss=0.1), Random(0))
    world.converge()
    loader = world.running()[1]
    for value in (1, 0):
        loader.buffer.assign(values := np.full_like(world.first_weights, value), 0)
        world.to_poll[loader] = None
        assert_all_hold(world, values)
        world.join()
        assert world.run(10 * SECOND, world.agree)
        assert_all_hold(world, values)
