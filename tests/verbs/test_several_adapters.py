"""What the scenarios of rail_scenarios.py must have shown."""

import re

import pytest

from harness import adder

pytestmark = [pytest.mark.verbs, pytest.mark.timeout(3000)]


def test_collectives_are_striped_over_the_ports_that_reach_the_peers(scenario):
    for output in scenario("collectives_are_striped"):
        assert re.search(r"Collectives reach rank \d on \S+ by rxe0:1, rxe3:1\n", output)
        assert "Collectives leave the RDMA port rxe4:1 unused: it does not reach rank" in output
        sent = adder.result(output)
        assert sent["rxe4"] == 0 and min(sent["rxe0"], sent["rxe3"]) > sum(sent.values()) / 3


def test_sums_are_exact_though_a_link_goes_down_and_up(scenario):
    outputs = scenario("a_rail_dies_and_comes_back")
    adder.check([adder.result(output) for output in outputs])
    for output in outputs:
        went, came = r"does not reach rank.*go by rail 0", r"reaches rank[^\n]* again"
        assert re.search(rf"Rail 1 \(rxe3\) {went}.*Rail 1 \(rxe3\) {came}", output, re.DOTALL)
        assert "is gone" not in output
