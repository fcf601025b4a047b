"""What the scenarios of fabric_scenarios.py must have shown."""

import json
import re

import pytest

from harness import adder

pytestmark = [pytest.mark.verbs, pytest.mark.timeout(3000)]

HOST_1, HOST_2 = r"rank \d \(node1, 10.77.0.2\)", r"rank \d \(node2, 10.77.0.3\)"


def reports(output):
    return [json.loads(line) for line in output.splitlines() if line.startswith('{"version"')]


def said(report, level, check):
    found = [f for f in report["findings"] if (f["level"], f["check"]) == (level, check)]
    return " ".join(f"{each['text']} {each['fix']}" for each in found)


def troubles(report):
    """Emulated hosts are too uneven for any verdict on speed."""
    bad = {f["check"] for f in report["findings"] if f["level"] in ("warning", "problem")}
    return bad - {"bandwidth", "latency"}


def test_the_doctor_passes_a_good_set_up(scenario):
    outputs = scenario("doctor_passes")
    for output in outputs:
        alone, together = reports(output)
        assert not troubles(alone) and not troubles(together)
        assert "rxe0:1 is active: RoCE" in said(alone, "ok", "port")
        assert "GID 1 (RoCE v2, 10.77.0." in said(alone, "ok", "GID")
        assert said(alone, "ok", "fork safety") and "Tested over RoCE" in str(together)
    links = reports(outputs[0])[1]["links"]
    assert len({(link["sender"], link["receiver"]) for link in links}) == 6
    for link in links:
        assert link["unicast_bytes"] == 4096 and link["multicast"]
        assert link["round_trip_us"] > 0 and link["gbit_per_s"] > 0


def test_the_doctor_names_a_port_that_is_down(scenario):
    for output in scenario("doctor_finds_a_port_down", (1, 1, 1)):
        (report,) = reports(output)
        assert re.match(f"On {HOST_2}: rxe1:1 is down.* Bring", said(report, "problem", "port"))
        assert re.search(f"UDP, since {HOST_2} cannot", said(report, "problem", "transport"))


def test_the_doctor_names_mtus_that_differ(scenario):
    (report,) = reports(scenario("doctor_finds_mtus_that_differ_and_blocked_multicast")[0])
    text = said(report, "warning", "MTU")
    assert re.search(f"MTUs differ: {HOST_1} can take datagrams of only 1024 bytes.* 4096", text)
    assert "ip link set eth0 mtu 4200" in text


def test_the_doctor_names_blocked_multicast(scenario):
    (report,) = reports(scenario("doctor_finds_mtus_that_differ_and_blocked_multicast")[0])
    assert re.match(f"Multicast is blocked to {HOST_2}\\.", said(report, "warning", "multicast"))
    assert troubles(report) == {"MTU", "multicast"}


def test_the_doctor_names_a_low_limit_on_locked_memory(scenario):
    (report,) = reports(scenario("doctor_finds_little_locked_memory", (1, 1, 1))[0])
    needs = rf"On {HOST_1}: rxe0:1 needs at least \d+ bytes of locked memory.* 65536.*ulimit -l"
    assert re.match(needs, said(report, "problem", "channel"))


def test_auto_finds_efa_and_sums_are_exact_within_its_limits(scenario):
    outputs = scenario("efa_carries_sums_and_passes_the_doctor")
    adder.check([adder.result(output.partition('{"version"')[0]) for output in outputs])
    for output in outputs:
        assert "verbs on rxe0:1 (EFA, GID 0)" in output
        assert "Positions go by unicast: EFA has no multicast" in output


def test_the_doctor_passes_efa(scenario):
    (report,) = reports(scenario("efa_carries_sums_and_passes_the_doctor")[0])
    assert "Tested over EFA" in said(report, "ok", "transport")
    assert troubles(report) <= {"loss"}  # Some is part of the profile.


def test_every_packet_has_the_traffic_class(scenario):
    for output in scenario("marked_sums_outlive_a_link_that_goes_down"):
        *marked, unmarked = map(int, re.findall(r"counter packets (\d+)", output))
        assert len(marked) == 5 and all(marked) and not unmarked
        assert "Using NCCL_IB_TC=106" in output and "verbs (RC)" in output
        assert "Traceback" not in output


def test_sums_are_exact_over_a_link_that_goes_down_and_comes_back(scenario):
    outputs = scenario("marked_sums_outlive_a_link_that_goes_down")
    adder.check([json.loads(re.search(r'^{"lane".*', output, re.M)[0]) for output in outputs])
    assert re.search(
        "rxe0:1 (is down|has lost its IP address).*rxe0:1 is up again", outputs[2], re.S
    )


def test_each_port_that_reaches_every_rank_is_a_rail(scenario):
    outputs = scenario("rails_are_found")
    adder.check([adder.result(output) for output in outputs])
    for output in outputs:
        ports = re.findall(r"Channel \d: verbs on (\w+)", output)
        assert ports == ["rxe0", "rxe2"]
        assert re.search(r"RDMA 1: ucast rxe2 .* cycles [1-9]", output)
    assert "The RDMA port rxe1 goes unused: rank 0 does not reach rank 1" in outputs[0]
