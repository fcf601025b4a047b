"""Rounded deltas, and positions as differences, in the protocol core."""

from collections import Counter
from random import Random

import numpy as np
import pytest

from ibsync.engine import _native
from simulator.network import MS, SECOND, Weather
from simulator.wire import DELTA, DELTAS, DIFFERENCES, POSITION, kind
from simulator.world import Shape, World

BAD = Weather(loss=0.2, repeats=0.2, jitter_ns=3 * MS, stragglers=0.02)


class Job:
    """Ranks that add random changes to weights that begin at 0."""

    def __init__(self, ranks, wire, weather=None, chunks=96, **shape):
        self.sent_bytes, self.sent = Counter(), Counter()  # By kind.
        shape = Shape(ranks, chunks, 336, wire=wire, **shape)
        self.world = World(shape, weather or Weather(), Random(0), self._watch)
        self.world.converge()
        self.ranks = self.world.running()
        self.ranks[0].buffer.assign(np.zeros(shape.floats, np.float32), 0)
        self.world.converge()
        self.sent.clear()
        self.sent_bytes.clear()
        self.total = np.zeros(shape.floats)
        self.rng = np.random.default_rng(0)

    def _watch(self, _, datagram):
        self.sent[kind(datagram)] += 1
        self.sent_bytes[kind(datagram)] += len(datagram)
        return [datagram]

    def add(self, rank, change=None):
        change = self.rng.standard_normal(self.total.size, np.float32) if change is None else change
        rank.merger.take(rank.weights)
        rank.weights += change
        rank.merger.merge(rank.weights, _native.Rule.SUM, 1)
        self.world.to_poll[rank] = None
        self.total += change
        return change

    def exchange(self):
        """Wait as the staleness bound does, which asks for nothing that is held back."""
        ranks = self.world.running()
        for holds in (lambda r: r.buffer.settled == r.buffer.tickets, lambda r: r.status().drained):
            assert self.world.run(30 * SECOND, lambda: all(map(holds, ranks)), MS)  # noqa: B023

    def finish(self):
        self.world.converge(MS)
        finals = [read(rank) for rank in self.world.running()]
        assert len({each.tobytes() for each in finals}) == 1
        return finals[0]


def read(rank):
    rank.buffer.read(values := np.empty_like(rank.world.first_weights))
    return values


@pytest.mark.parametrize(("wire", "bits"), [("int8", 8), ("int4", 4), ("sparse", 1)])
@pytest.mark.parametrize(("ranks", "growth"), [(2, 1.25), (4, 3.5)])
def test_both_directions_shrink_and_chunks_share_datagrams(wire, bits, ranks, growth):
    job = Job(ranks, wire, multicast=False)
    for _ in range(10):
        for rank in job.ranks:
            job.add(rank)
        job.exchange()
    weights = 10 * (ranks - 1) * job.total.size
    assert job.sent[DELTA] == job.sent[POSITION] == 0
    assert 0.8 * bits < 8 * job.sent_bytes[DELTAS] / weights < 1.1 * bits + 0.2
    # A sum of sparse deltas has all their values. One of dense deltas needs a bit or so more.
    assert 8 * job.sent_bytes[DIFFERENCES] / weights < min(growth * bits + 0.1, bits + 3)
    assert job.sent[DELTAS] < weights / 336 * bits / 32 * 1.5


@pytest.mark.parametrize("wire", ["int8", "int4", "sparse"])
def test_a_rank_keeps_what_is_held_back_and_the_others_get_it_with_later_deltas(wire):
    job = Job(2, wire)
    sender, other = job.ranks
    change = job.add(sender)
    job.exchange()
    assert np.array_equal(read(sender), change)
    assert 0 < np.abs(read(other)).sum() < np.abs(change).sum()
    assert (read(other) * change >= 0).all() and (abs(read(other)) <= abs(change)).all()
    for _ in range(199):
        job.add(sender, change)
        job.exchange()
    assert np.linalg.norm(read(other) - job.total) < 0.06 * np.linalg.norm(job.total)
    assert np.abs(job.finish() - job.total).max() < 0.01


def test_a_change_in_one_chunk_does_not_send_what_the_others_hold_back():
    job = Job(3, "sparse")
    job.add(job.ranks[0])
    job.exchange()
    before = job.ranks[1].status().counters["chunks_exchanged"]
    job.add(job.ranks[0], np.float32(np.arange(job.total.size) == 5))
    job.exchange()
    assert job.ranks[1].status().counters["chunks_exchanged"] == before + 1
    assert np.abs(job.finish() - job.total).max() < 1e-6


@pytest.mark.parametrize(("wire", "deltas"), [("int8", 0.03), ("int4", 0.4), ("sparse", 6)])
def test_what_a_death_or_a_checkpoint_would_miss_does_not_grow_with_the_run(wire, deltas):
    job = Job(2, wire, chunks=8)
    sender, other = job.ranks
    change = job.rng.standard_normal(job.total.size, np.float32)
    for _ in range(400):
        job.add(sender, change)
        job.exchange()
        assert np.linalg.norm(read(other) - job.total) < deltas * np.linalg.norm(change)


@pytest.mark.parametrize("weather", [Weather(), BAD])
def test_chunks_that_rest_send_what_they_hold_back_once_and_it_outlives_their_rank(weather):
    job = Job(3, "sparse", weather)
    change = job.add(job.ranks[2])
    job.world.run(10 * SECOND)
    before = job.sent.copy()
    job.world.run(5 * SECOND)
    assert all(job.sent[each] == before[each] for each in (DELTAS, DIFFERENCES))
    assert job.sent[DELTA] == job.sent[POSITION] == 0
    job.ranks[2].stop("killed")
    assert job.world.run(30 * SECOND, job.world.agree)
    assert np.linalg.norm(job.finish() - change) < 0.03 * np.linalg.norm(change)


@pytest.mark.parametrize("multicast", [False, True])
@pytest.mark.parametrize(
    ("ranks", "wire"), [(2, "int8"), (2, "sparse"), (4, "int4"), (3, "sparse,fp32,int8")]
)
def test_all_end_with_the_same_bits_and_the_whole_sum_on_a_bad_network(ranks, wire, multicast):
    job = Job(ranks, wire, BAD, chunks=30, multicast=multicast)
    random = job.world.random
    for _ in range(80):
        job.add(random.choice(job.ranks))
        job.world.run(random.choice([MS, 10 * MS, SECOND // 10]))
        if random.random() < 0.1:
            job.finish()
    assert np.abs(job.finish() - job.total).max() < 1e-4
    assert job.sent[DIFFERENCES] > 50


def test_a_lost_difference_is_sent_again_as_it_was():
    job = Job(3, "sparse", BAD)
    for _ in range(10):
        for rank in job.ranks:
            job.add(rank)
        job.exchange()
    assert job.sent[POSITION] == 0 and all(rank.status().counters["resent"] for rank in job.ranks)


@pytest.mark.parametrize("after_ms", [0, 1, 2, 4, 10, 100])
def test_an_owner_that_dies_takes_nothing_of_the_survivors_with_it(after_ms):
    job = Job(3, "sparse", BAD, chunks=30)
    for _ in range(3):
        job.world.run(5 * MS)
        for rank in job.ranks[:2]:
            job.add(rank)
    job.world.run(after_ms * MS)
    job.ranks[2].stop("killed")
    assert job.world.run(30 * SECOND, job.world.agree)
    assert np.abs(job.finish() - job.total).max() < 1e-5


@pytest.mark.parametrize("wire", ["int8", "sparse"])
@pytest.mark.parametrize("scales", [(1e-42, 1e-39, 1e-37), (1e-20, 1, 1e20), (1e37, 1e37, 1e37)])
def test_changes_of_any_size_arrive(wire, scales):
    job = Job(3, wire, chunks=6)
    for rank, scale in zip(job.ranks, scales, strict=True):
        job.add(rank, np.float32(scale * job.rng.standard_normal(job.total.size)))
    job.exchange()
    assert np.abs(job.finish() - job.total).max() < 1e-5 * max(scales)
