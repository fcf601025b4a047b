"""Flow control and the choice of precision, on simulated links that are long or slow."""

from dataclasses import replace

import pytest

from simulator.long_links import Cubic, Link, Training
from simulator.network import MS, SECOND

FAR = Link(20, 150, burst_bytes=9000)
NEARER_WITH_JITTER = Link(20, 50, jitter_ms=30, burst_bytes=9000)


def test_the_engines_report_the_round_trip_without_queues():
    training = Training(FAR, 200_000, step_ms=100, bound=8, mtu=9000)
    training.run(2)
    assert all(150 * MS <= rank.buffer.round_trip_ns < 152 * MS for rank in training.ranks)


@pytest.mark.parametrize(
    "link", [FAR, replace(FAR, jitter_ms=30), replace(FAR, loss=0.01), NEARER_WITH_JITTER]
)
def test_a_long_path_is_filled_and_shared_though_receive_buffers_are_small(link):
    training = Training(link, 300_000, step_ms=100, bound=4, mtu=4000, receive_capacity=64)
    training.run(3)
    figures = training.run(20)
    assert figures["link used"].min() > 0.85
    assert figures["steps"].min() > 0.8 * figures["steps"].max()


def test_a_stream_that_is_alone_leaves_a_deep_queue_nearly_empty():
    training = Training(replace(FAR, queue_bytes=4 << 20), 300_000, 100, bound=20, mtu=4000)
    training.run(5)
    for _ in range(10):
        training.run(0.5)
        assert training.ranks[0].status().links[0].round_trip_ns < 300 * MS


@pytest.mark.parametrize("tcp_is_first", [False, True])
def test_a_tcp_stream_gets_its_share_and_no_more(tcp_is_first):
    link = Link(5, 50, burst_bytes=3000, queue_bytes=50_000)
    training = Training(link, 50_000, step_ms=100, bound=20)
    if not tcp_is_first:
        training.run(3)
    tcp = Cubic(training.world.clock, training.links, 1500)
    training.run(5)
    before = tcp.delivered_bytes
    own_share = training.run(40)["link used"][1]
    tcp_share = (tcp.delivered_bytes - before) * link.ns_per_byte / (40 * SECOND)
    assert min(own_share, tcp_share) > 0.3


def test_auto_keeps_the_precision_that_its_share_allows_when_a_tcp_stream_comes():
    training = Training(Link(20, 50, burst_bytes=9000), 118_000, 30, bound=20, wire="auto")
    training.run(3)
    Cubic(training.world.clock, training.links, 1500)
    training.run(4)
    figures = training.run(2)
    assert figures["bits"].min() >= 2 and figures["waiting"].max() < 0.1


def test_no_rank_falls_silent_on_a_full_link_of_5_mbit():
    training = Training(Link(5, 150), 200_000, step_ms=200, bound=4, ranks=4, mtu=9000)
    for _ in range(60):
        training.run(0.25)
        links = [link for rank in training.ranks for link in rank.status().links]
        assert len(links) == 12 and max(link.silent_ns for link in links) < 2 * SECOND


@pytest.mark.parametrize(
    ("link", "floats", "ranks", "bits"),
    [
        (Link(20, 50), 118_000, 2, {4}),
        (Link(10, 50, burst_bytes=9000), 118_000, 2, {2, 4}),
        (Link(2, 150, burst_bytes=9000), 100_000, 4, {0.5, 1}),
        (Link(20, 0.5, burst_bytes=9000), 118_000, 2, {4}),
        (Link(100, 150, jitter_ms=30, loss=0.01), 30_000, 2, {32}),
    ],
)
def test_auto_finds_a_precision_at_which_solvers_do_not_wait(link, floats, ranks, bits):
    bound = 4 + 4 * link.round_trip_ms / 30
    training = Training(link, floats, step_ms=30, bound=bound, ranks=ranks, wire="auto")
    training.run(2 + link.round_trip_ms / 25)
    figures = training.run(2)
    assert set(figures["bits"]) <= bits and figures["waiting"].max() < 0.1


def test_auto_leaves_a_fast_link_alone_that_several_streams_share():
    link = Link(1800, 0.2, burst_bytes=9000)
    training = Training(link, 1_000_000, step_ms=3, bound=8, ranks=4, mtu=9000, wire="auto")
    figures = training.run(0.9)
    assert figures["waiting"].min() > 0.1 and figures["bits"].min() == 32


def test_auto_returns_to_float32_when_the_link_has_room_again():
    training = Training(Link(2, 50, burst_bytes=9000), 30_000, step_ms=100, bound=8, wire="auto")
    assert training.run(6)["bits"].max() < 32
    training.links.link = Link(100, 50)
    assert training.run(25)["bits"].min() == 32


@pytest.mark.parametrize("round_trip_ms", [0.5, 50])
def test_auto_does_not_take_a_rank_that_is_held_up_for_a_slow_link(round_trip_ms):
    training = Training(Link(10_000, round_trip_ms), 200_000, 10, bound=4, mtu=9000, wire="auto")
    for pause_s in 10 * [0.02, 0.05] + [1]:
        (held := training.world.random.choice(training.ranks)).freeze()
        training.run(pause_s)
        held.thaw()
        assert training.run(0.01)["bits"].min() == 32
    assert training.run(0.5)["bits"].min() == 32
