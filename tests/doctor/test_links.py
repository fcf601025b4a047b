"""The tests between ranks: over UDP on test hosts, and the diagnosis of larger jobs."""

import dataclasses
import itertools
import json
import re

import pytest

from harness import Hosts, Process, free_port
from ibsync.doctor.diagnosis import Endpoint, RankReport, diagnose
from ibsync.doctor.findings import LinkResult

HOST_2 = r"rank \d \(\S+, 10.78.0.3\)"


def examine(hosts):
    """Return what rank 0 says is wrong, by check."""
    options = ["7000", "--json", "--transport=udp", "--peer-timeout=6"]
    runs = [
        hosts.start(n, ["ibsync", "doctor", hosts.address(0) if n else hosts.count - 1, *options])
        for n in range(hosts.count)
    ]
    reports = [json.loads(run.finish().splitlines()[-1]) for run in runs]
    assert all(report["findings"] == reports[0]["findings"] for report in reports)
    return {f["check"]: f["text"] for f in reports[0]["findings"] if f["fix"]}


@pytest.mark.hosts
def test_a_firewall_and_a_switch_that_drops_large_frames():
    with Hosts(3) as hosts:
        hosts.drop(1, f"ip saddr {hosts.address(0)} meta l4proto udp")
        hosts.drop(2, "meta l4proto udp meta length > 1500")
        found = examine(hosts)
    assert re.search(
        r"not arrive from rank 0 \(.*\) to rank \d \(\S+, 10.78.0.2\),", found["unicast"]
    )
    assert re.search(f"8972 bytes are dropped to {HOST_2}; those of 1472 arrive", found["MTU"])
    assert "multicast" not in found


@pytest.mark.hosts
def test_a_slow_link_is_pointed_at():
    with Hosts(3) as hosts:
        cap = "tc qdisc add dev eth0 root tbf rate 2mbit burst 10kb limit 100kb"
        hosts.run(2, *cap.split())
        assert re.search(f"slow .*from {HOST_2}", examine(hosts)["bandwidth"])


def test_the_table_and_a_rank_that_never_comes():
    port = free_port()
    runs = [Process(["ibsync", "doctor", first, port]) for first in (1, "127.0.0.1")]
    lonely = Process(["ibsync", "doctor", 1, free_port(), "--join-timeout=0.2"])
    assert re.search(r"\n +0 +1 +0 +\d+ +yes +[\d.]+ +[\d.]+ +[\d.]+%\n", runs[0].finish())
    assert "Found no problems" in runs[1].finish()
    assert "Only 0 of 1 clients" in lonely.finish(1)


def wrong(is_bad, fabric="RoCE", rails=1, hosts="abcdefgh", **fault):
    """The findings for eight ranks, whose links are good except where `is_bad`."""
    endpoints = [Endpoint(f"mlx5_{rail}", fabric, 4096, "") for rail in range(rails)]
    machines = [RankReport(f"n{rank}", host, "", endpoints, []) for rank, host in enumerate(hosts)]
    links = [
        LinkResult(rail, *pair, 4096, True, 5.0, 90.0, 1000, 0)
        for rail in range(rails)
        for pair in itertools.permutations(range(8), 2)
    ]
    links = [dataclasses.replace(link, **fault) if is_bad(link) else link for link in links]
    return [f"{f.level}: {f.text} {f.fix}" for f in diagnose(machines, links, "auto") if f.fix]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"lost": 50}, "5.0% of datagrams are lost to and from rank 5 (n5). "),
        ({"gbit_per_s": 9.0}, "slow to and from rank 5 (n5): 9 Gbit/s, against 90"),
        ({"round_trip_us": 900.0}, "long to and from rank 5 (n5): 900 us, against 5"),
        ({"multicast": False}, "blocked to and from rank 5 (n5). "),
    ],
)
def test_a_rank_is_blamed_and_not_each_of_its_links(fault, words):
    (found,) = wrong(lambda link: 5 in (link.sender, link.receiver), **fault)
    assert words in found


def test_one_bad_pair_is_named():
    (found,) = wrong(lambda link: (link.sender, link.receiver) == (2, 6), lost=50)
    assert "lost from rank 2 (n2) to rank 6 (n6)." in found


def test_ranks_on_one_machine_do_not_make_the_network_look_slow():
    assert not wrong(lambda k: k.sender // 4 != k.receiver // 4, hosts="aaaabbbb", gbit_per_s=9.0)


def test_silence_on_efa_names_the_security_group():
    (found,) = wrong(lambda _: True, "EFA", unicast_bytes=0)
    assert re.match("problem: .* between any two ranks.*security group.*to and from itself", found)


def test_a_dead_rail_beside_a_good_one_is_a_warning():
    (found,) = wrong(lambda link: link.rail == 1, rails=2, unicast_bytes=0)
    assert found.startswith("warning: Rail 1 (mlx5_1): Datagrams do not arrive")
