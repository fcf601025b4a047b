"""What the scenarios of rail_scenarios.py must have shown."""

import os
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
        assert "is gone" not in output and re.search(r"RDMA 1: .* cycles [1-9]", output)


def test_the_full_doctor_passes_on_each_transport_and_writes_no_key(scenario):
    output = scenario("the_full_doctor")[0]
    record = adder.result(output)
    passed = " ".join(f["text"] for f in record["doctor"]["findings"] if f["level"] == "ok")
    for transport in ("verbs", "pyverbs", "UDP", "verbs by unicast"):
        assert f"Sums over {transport} are exact" in passed
    for transport in ("verbs (RC)", "verbs (datagrams, made reliable)", "TCP"):
        assert f"Collectives by {transport} are exact" in passed
    assert "Over verbs, a job's multicasts reached 3 of 3" in passed
    assert "Over verbs, rank 2 was killed" in passed
    assert all(m["ports"][0]["counters"]["sent_pkts"] for m in record["machines"])
    assert os.environ["IBSYNC_KEY"] not in output and not re.search("[0-9a-f]{32}", output)
