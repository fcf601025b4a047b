import struct
from random import Random

import pytest

from ibsync.cluster.membership import protocol
from simulator.chaos import Chaos
from simulator.checker import Violation
from simulator.network import MS, SECOND, Weather
from simulator.scale import measure
from simulator.wire import ACKS_AT, DELTA, FEEDBACK, OFFER, POSITION, VERSION_AT, kind, with_version
from simulator.world import Shape, World


def test_a_batch_of_seeds_breaks_no_invariant():
    faults, finished = set(), 0
    for seed in range(300):
        chaos = Chaos(seed)
        try:
            finished += bool(chaos.run())
        except Violation as violation:
            pytest.fail(f"{violation}. Replay: make simulate SEED={seed} RUNS=1")
        faults.update(chaos.faults)
    assert len(faults) == 9 and finished > 250


def test_a_seed_replays_the_same_run(capsys):
    stories = []
    for seed in (16, 16, 17):
        chaos = Chaos(seed, verbose=True)
        chaos.run()
        stories.append(
            (capsys.readouterr().out, chaos.world.clock.now, chaos.world.random.random())
        )
    assert stories[0] == stories[1] != stories[2]


def test_a_job_of_64_ranks_exchanges_each_chunk_once_and_outlives_its_leader():
    assert measure(64, seed=0)["positions sent or received"] == pytest.approx(1024, rel=0.05)


def shares_of_full_links(multicast, drift, ranks=4):
    """The payload that each rank receives. Their clocks differ in setting and in rate."""

    def own_clock(sender, datagram):
        if kind(datagram) != FEEDBACK:
            return [datagram]
        (now_us,) = struct.unpack_from("<I", datagram, VERSION_AT)
        now_us += int(now_us * drift) * (-1) ** sender.rank + sender.rank * 2**30 - 500_000
        return [with_version(datagram, lambda stamps: stamps >> 32 << 32 | now_us % 2**32)]

    def received():
        counters = (rank.status().counters for rank in world.running())
        return [each["deltas_applied"] + each["positions_taken"] for each in counters]

    shape = Shape(ranks, 1024, 2224, multicast=multicast, receive_capacity=496)
    world = World(shape, Weather(ns_per_byte=8), Random(0), own_clock)
    world.converge(MS)
    for steps in (10, 20):  # The first are for the windows to open.
        first, began_ns = received(), world.clock.now
        for rank in steps * world.running():
            rank.step()
            world.run(world.random.randrange(MS, 21 * MS))
    room = (world.clock.now - began_ns) / (8 * 4 * shape.chunk_floats)
    return [(last - before) / room for before, last in zip(first, received(), strict=True)]


@pytest.mark.parametrize("drift", [0, 1e-3])
def test_streams_that_begin_behind_a_queue_do_not_crowd_out_the_multicasts(drift):
    assert min(shares_of_full_links(True, drift)) > 0.93


@pytest.mark.parametrize("drift", [0, 1e-3])
def test_feedback_that_waits_behind_data_does_not_slow_the_other_way(drift):
    assert min(shares_of_full_links(False, drift)) > 0.8


@pytest.mark.parametrize("drift", [0, 1e-3])
def test_two_ranks_fill_their_links(drift):
    assert min(shares_of_full_links(True, drift, ranks=2)) > 0.9


def test_a_long_path_is_filled_in_a_few_round_trips():
    shape = Shape(ranks=2, chunks=2048, chunk_floats=2224)
    world = World(shape, Weather(delay_ns=25 * MS, ns_per_byte=8), Random(0))
    world.converge(MS)
    assert world.clock.now < 20 * 50 * MS


def partitioned_pair():
    world = World(Shape(ranks=2, chunks=3), Weather(), Random(0))
    world.run(SECOND)
    world.datagrams.cuts.update([(0, 1), (1, 0)])
    return world, *world.running()


@pytest.mark.parametrize("killed_ms", range(3600, 8000, 400))
def test_a_rank_that_went_on_alone_and_then_died_is_not_succeeded_by_the_other_side(killed_ms):
    world, lower, higher = partitioned_pair()
    world.run(killed_ms * MS)
    lower.stop("killed")
    for link in higher.links.values():
        link.lose_all()
    world.datagrams.cuts.clear()
    world.run(20 * SECOND)
    assert (len(lower.membership.view.members), higher.state) == (1, "halted")


def test_the_exit_of_a_rank_that_followed_the_other_side_is_not_counted():
    world = World(Shape(ranks=4, chunks=3), Weather(), Random(0))
    world.run(SECOND)
    _, follower, *others = world.running()
    world.datagrams.cuts.update([(2, 0), (3, 0)])
    world.run(5800 * MS)
    assert len(follower.membership.view.members) == 2
    follower.stop("killed")
    world.run(20 * SECOND)
    assert [rank.state for rank in others] == ["halted", "halted"]


def test_ranks_killed_behind_a_frozen_leader_are_not_counted():
    world = World(Shape(ranks=5, chunks=8), Weather(), Random(0))
    world.run(SECOND)
    leader, *survivors, fourth, fifth = world.running()
    leader.freeze()
    fourth.stop("killed")
    fifth.stop("killed")
    world.run(10 * SECOND)
    assert [len(rank.membership.view.members) for rank in survivors] == [2, 2]


def repeats_pass_for_new_deltas(_, datagram):
    if kind(datagram) != DELTA:
        return [datagram]
    return [datagram, with_version(datagram, lambda version: version + 1)]


def positions_acknowledge_at_random(_, datagram):
    if kind(datagram) == POSITION and datagram[VERSION_AT] % 2:
        return [datagram[:ACKS_AT] + b"\xff" + datagram[ACKS_AT + 1 :]]
    return [datagram]


def positions_lose_their_order(_, datagram):
    if kind(datagram) == POSITION:
        return [with_version(datagram, lambda version: version ^ 3)]
    return [datagram]


def the_newest_offer_does_not_win(sender, datagram):
    if kind(datagram) == OFFER:
        return [with_version(datagram, lambda version: max(1, version >> 40 << 40 | sender.rank))]
    return [datagram]


def verdicts(tamper=None):
    for seed in range(300):
        try:
            Chaos(seed, tamper).run()
        except Violation as violation:
            yield str(violation)


@pytest.mark.parametrize(
    ("tamper", "words"),
    [
        (repeats_pass_for_new_deltas, "more than once"),
        (positions_acknowledge_at_random, "has lost work of its own"),
        (positions_lose_their_order, "do not settle"),
        (the_newest_offer_does_not_win, "has lost work of its own"),
    ],
)
def test_the_checker_catches_a_broken_protocol(tamper, words):
    assert any(words in verdict for verdict in verdicts(tamper))


def test_the_checker_catches_a_membership_without_quorums(monkeypatch):
    monkeypatch.setattr(protocol, "has_quorum", lambda *_: True)
    assert any("two sides went on" in each or "two views" in each for each in verdicts())
