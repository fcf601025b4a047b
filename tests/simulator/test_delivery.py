"""The barrier that goes before a checkpoint, on the real cores, while all ranks train on."""

from random import Random

import numpy as np
import pytest

from ibsync.sync.job.data_path import DataPath
from ibsync.sync.job.delivery import DeliveryBarrier, DeliveryRounds
from simulator.network import MS, SECOND, Weather
from simulator.rank import LANES
from simulator.world import Shape, World


class SimulatedPath(DataPath):
    def __init__(self, rank):
        self._rank = rank

    @property
    def last_ticket(self):
        return self._rank.buffer.tickets

    def is_settled(self, ticket=None):
        self._rank.world.to_poll[self._rank] = None
        return self._rank.buffer.settled >= self._rank.buffer.flush(ticket)

    def mark_positions(self):
        self._rank.core.mark_positions(self._rank.world.clock.now)

    def has_delivered_marked(self):
        return self._rank.status().has_delivered_marked


def count_lacking(seed, make_path):
    """Return how many requests were served while a step from before them had yet to arrive."""
    random = Random(seed)
    wire = random.choice(("fp32", "int4", "sparse", "sparse,fp32"))
    shape = Shape(random.randint(2, 5), 40, multicast=random.random() < 0.5, wire=wire)
    delay_ns = random.choice((MS // 4, 10 * MS))
    weather = Weather(random.choice((0, 0.2)), 0.05, delay_ns, random.choice((0, 5 * MS)))
    world = World(shape, weather, random)
    world.converge()
    ranks, rounds = world.running(), DeliveryRounds()
    barriers = [DeliveryBarrier(make_path(rank)) for rank in ranks]
    waiting, served, lacking = {}, 0, 0
    deadline_ns = world.clock.now + 60 * SECOND
    while served < 6:
        assert world.clock.now < deadline_ns, f"With seed {seed} a barrier never ends"
        random.choice(ranks).step()
        if (index := random.randrange(len(ranks))) not in waiting:
            waiting[index] = barriers[index].request(), [rank.steps for rank in ranks]
        world.run(2 * MS)
        summaries = rounds.summarize({i: each.report() for i, each in enumerate(barriers)})
        for index, barrier in enumerate(barriers):
            barrier.take_summary(summaries[index])
            barrier.advance()
            if index in waiting and barrier.passed >= waiting[index][0]:
                ranks[index].buffer.read(weights := np.empty_like(world.first_weights))
                held = (weights - world.first_weights).reshape(-1, LANES).min(0)[: len(ranks)]
                lacking += (held < waiting.pop(index)[1]).any()
                served += 1
    return lacking


def test_a_rank_that_has_passed_holds_all_earlier_steps():
    assert [seed for seed in range(40) if count_lacking(seed, SimulatedPath)] == []


@pytest.mark.parametrize("skipped", ["is_settled", "has_delivered_marked"])
def test_neither_wait_can_be_left_out(skipped):
    hasty = type("Hasty", (SimulatedPath,), {skipped: lambda *_: True})
    assert any(count_lacking(seed, hasty) for seed in range(40))
