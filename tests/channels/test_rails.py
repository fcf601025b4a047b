"""Which ports make a rail, and which rails are kept. tests/verbs runs it on real devices."""

import pytest

from ibsync.channels.pairing import ANY_NETWORK, assign_ports, common_networks
from ibsync.sync.engines.plan import count_rails_per_port
from ibsync.sync.engines.rail_selection import decide

HEARD = None


@pytest.mark.parametrize(
    ("ranks", "ports"),
    [
        ([["ib"] * 2, ["ib"] * 4], [[0, 1], [0, 1]]),
        ([["a", "b"], ["b", "a"]], [[0, 1], [1, 0]]),
        ([["a", "b", "c"], ["b", "c"]], [[1, 2], [0, 1]]),  # One machine's first port is down.
        ([["p", "q", "m"], ["m", "r", "s"]], [[2, 0, 1], [0, 1, 2]]),  # Routed, but for one.
    ],
)
def test_ports_on_one_network_make_a_rail(ranks, ports):
    rails = common_networks(ranks)
    assert [assign_ports(rails, networks) for networks in ranks] == ports


def test_a_rank_with_no_ports_leaves_no_rail():
    assert common_networks([["a"], []]) == []


def test_a_later_rank_with_fewer_ports_shares_them_evenly():
    assert assign_ports(["ib"] * 4, ["ib"] * 2) == [0, 1, 0, 1]
    assert assign_ports([ANY_NETWORK, "b", "c"], ["b", "x"]) == [1, 0, 0]


def test_one_rank_that_is_not_heard_drops_a_rail():
    reports = [[HEARD] * 3, [HEARD, 2, HEARD], [HEARD] * 3]
    why = "rank 2 does not reach rank 1 on it"
    assert decide(reports, [100] * 3, 8) == ([0, 2], [(1, why)])


def test_a_slow_port_is_used_only_if_the_fast_ones_do_not_reach():
    assert decide([[HEARD] * 3], [25, 400, 200], 8)[0] == [1, 2]
    assert decide([[HEARD, 1, 1]], [25, 400, 200], 8)[0] == [0]


def test_a_port_is_dropped_if_the_others_carry_more_without_it():
    why = "at 100 Gbit/s it would hold the others back"
    assert decide([[HEARD] * 4], [200, 200, 200, 100], 8) == ([0, 1, 2], [(3, why)])


def test_the_rails_are_of_the_one_fabric_that_carries_most_of_those_that_reach():
    rates, fabrics = [100, 100, 100, 200], ["InfiniBand"] * 3 + ["RoCE"]
    why = "the job runs on InfiniBand, and it is RoCE"
    assert decide([[HEARD] * 4], rates, 8, fabrics) == ([0, 1, 2], [(3, why)])
    assert decide([[1, 1, 1, HEARD]], rates, 8, fabrics)[0] == [3]


def test_the_fastest_are_kept_up_to_the_most_wanted():
    assert decide([[HEARD] * 3], [200, 400, 400], 2)[0] == [1, 2]


@pytest.mark.parametrize(
    ("rates_gbit", "cores", "floats", "count"),
    [
        ([0], 64, 10**9, 1),  # A port that does not say.
        ([25], 64, 10**9, 1),
        ([100], 64, 10**9, 4),
        ([400], 64, 10**9, 8),
        ([400] * 3, 64, 10**9, 2),
        ([400] * 8, 4, 10**9, 1),
        ([400], 5, 10**9, 2),
        ([400], 64, 430_000, 1),
    ],
)
def test_a_port_gets_engines_by_its_speed_the_cores_and_the_model(rates_gbit, cores, floats, count):
    assert count_rails_per_port(rates_gbit, cores, floats, encrypts=False) == count


def test_encryption_takes_more_engines():
    counts = [count_rails_per_port([rate], 64, 10**9, encrypts=True) for rate in (10, 25, 100)]
    assert counts == [1, 2, 7]


def test_if_none_reaches_the_first_is_left_for_the_proof_to_explain():
    kept, dropped = decide([[1] * 2], [100] * 2, 8)
    assert kept == [0] and [rail for rail, _ in dropped] == [1]
