"""Real verbs, on three virtual hosts. guest.py has the scenarios."""

import re

import pytest
from verbs.collective_scenarios import COLLECTIVES

from harness import adder, jobs

pytestmark = [pytest.mark.verbs, pytest.mark.timeout(3000)]

TRAFFIC = re.compile(
    r"RDMA 0: ucast rxe0 sent (\d+) \(.*?\), recv (\d+) \(.*?\), "
    r"mcast rxe0 sent (\d+) \(.*?\), recv (\d+) \(.*?\), cycles (\d+) \("
)


def check_training(outputs):
    found = jobs.digests(*outputs)
    assert len(found) == len(outputs) and len(set(found)) == 1
    losses = re.findall(r"Iteration \d+, loss = (\S+)", "".join(outputs))
    assert float(losses[-1]) < 0.3  # From 1.4.


def traffic(output):
    return [int(count) for count in TRAFFIC.findall(output)[-1]]


def test_training_with_multicast(scenario):
    outputs = scenario("multicast_on")
    check_training(outputs)
    for output in outputs:
        assert "verbs on rxe0:1 (RoCE v2, GID 1), MTU 4096" in output
        assert all(traffic(output))
        assert re.search(r"Rail 0: .* rxe0 sent_pkts [1-9]", output)


def test_a_pyverbs_rank_trains_with_native_ones(scenario):
    outputs = scenario("one_rank_on_pyverbs")
    check_training(outputs)
    assert ["pyverbs on rxe0" in output for output in outputs] == [False, True, False]
    assert all(all(traffic(output)) for output in outputs)


def test_training_without_multicast(scenario):
    outputs = scenario("multicast_off")
    check_training(outputs)
    for output in outputs:
        assert [count > 0 for count in traffic(output)] == [True, True, False, False, True]


def test_training_at_an_ethernet_mtu_of_1500_goes_on_without_rank_0(scenario):
    _, *survivors = scenario("rank_0_is_killed", (-9, 0, 0))
    check_training(survivors)
    assert "tiny_iter_300.solverstate" in "".join(survivors)
    assert all("MTU 1024" in output and all(traffic(output)) for output in survivors)


def test_sums_are_exact_at_5_percent_loss(scenario):
    results = [adder.result(output) for output in scenario("sums_with_loss")]
    adder.check(results)
    assert sum(each["stats"]["resent"] for each in results) > 0


def test_sums_are_exact_on_two_rails(scenario):
    outputs = scenario("sums_on_two_rails")
    adder.check([adder.result(output) for output in outputs])
    assert all("RDMA 1: ucast rxe0" in output for output in outputs)


def test_auto_takes_rdma_and_forks_do_no_harm(scenario):
    outputs = scenario("sums_beside_forks")
    adder.check([adder.result(output) for output in outputs])
    assert all("verbs on rxe0" in output for output in outputs)


@pytest.mark.parametrize("name", [each.__name__ for each in COLLECTIVES])
def test_collectives(scenario, name):
    scenario(name)


def test_too_little_locked_memory_is_explained(scenario):
    output = scenario("little_locked_memory", (1, 0, 0))[0]
    assert re.search(r"needs at least \d+ bytes of locked memory, and the limit is 65536", output)
    assert "ulimit -l" in output and "Traceback" not in output
