"""Jobs that get through firewalls, NAT and small MTUs, on test hosts, and what the doctor says."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from harness import Hosts, RoutedHosts, adder, free_port
from ibsync import IBSync, InputError

# Exact sums in async mode, then an average in sync mode, and then the doctor if it is asked for.
RANK = """
import json, logging, os, sys, numpy as np, ibsync
sys.path.insert(0, sys.argv[1])
from harness import adder
from ibsync.cli.main import main
logging.basicConfig(level=logging.INFO, format="%(message)s")
node, nodes, place = int(os.environ["NODE"]), int(os.environ["NODES"]), json.loads(sys.argv[2])
sums = adder.add(node, 20, **place)
array = np.zeros(300_000, np.float32)
with ibsync.IBSync(array, mode="sync", **place) as sync:
    for _ in range(3):
        array += 2 * node
        sync.step()
assert (array == 3 * (nodes - 1)).all(), array
print(json.dumps(sums), flush=True)
if sys.argv[3:]:
    logging.getLogger().handlers.clear()
    first = place.get("server", nodes - 1)
    sys.exit(main(["doctor", str(first), "7000", "--json", "--peer-timeout=3", "--transport=udp"]))
"""
BY_TCP = "so they go by TCP"


def train(hosts, server, *, doctor=False, of_server=None, of_clients=None):
    """Return each rank's output, and the doctor's findings by check."""
    tests = adder.__file__.removesuffix("/harness/adder.py")
    places = [{"clients": hosts.count - 1, "port": 7000, **(of_server or {})}]
    places += [{"server": server, "port": 7000, **(of_clients or {})}] * (hosts.count - 1)
    ranks = [
        hosts.start(n, [sys.executable, "-c", RANK, tests, json.dumps(each), *["doctor"] * doctor])
        for n, each in enumerate(places)
    ]
    outputs = [rank.finish() for rank in ranks]
    printed = [re.findall(r"^\{.*", each, re.MULTILINE) for each in outputs]
    adder.check([json.loads(each[0]) for each in printed])
    findings = json.loads(printed[0][1])["findings"] if doctor else []
    return outputs, {each["check"]: f"{each['text']} {each['fix']}" for each in findings}


def uses_udp(output):
    """A rank that is slow to start may be sent to by TCP for a moment."""
    return output.count(BY_TCP) == output.count("Datagrams now reach")


@pytest.mark.hosts
def test_one_open_port_is_enough():
    with RoutedHosts("port7000") as hosts:
        outputs, _ = train(hosts, hosts.server)
    assert all(map(uses_udp, outputs))
    assert "through its rank's port" in outputs[1] or "through the leader" in outputs[1]


@pytest.mark.hosts
@pytest.mark.parametrize(
    ("network", "check", "words"),
    [
        ("randomnat", "NAT", r"Behind NAT: rank 1 .*known as 10.78.0.254 port 7000"),
        ("portmap", "mapping", r"port mapping: rank 0 .*called at 10.79.0.254:7000"),
    ],
)
def test_udp_passes_nat_and_port_mappings(network, check, words):
    with RoutedHosts(network) as hosts:
        outputs, found = train(hosts, hosts.server, doctor=True)
    assert all(map(uses_udp, outputs))
    assert re.search(words, found[check]) and "Every rank reaches" in found["unicast"]
    assert ("know this one as 10.78.0.254:7000" in outputs[1]) == (network == "randomnat")


@pytest.mark.hosts
def test_where_udp_is_blocked_a_job_goes_by_tcp():
    with RoutedHosts("tcponly") as hosts:
        outputs, found = train(hosts, hosts.server, doctor=True)
    assert f"Datagrams do not reach rank 0 at UDP 10.78.0.1:7000, {BY_TCP}\n" in outputs[1]
    assert re.search("would use TCP.* Open UDP port 7000", found["unicast"])


@pytest.mark.hosts
def test_ranks_that_cannot_reach_each_other_go_through_the_leader():
    with Hosts(3) as hosts:
        for host in (1, 2):
            hosts.drop(host, f"ip saddr {hosts.address(3 - host)}")
        outputs, found = train(hosts, hosts.address(0), doctor=True)
    assert all(f"{BY_TCP}, through the leader" in each for each in outputs[1:])
    assert re.search("Collectives reach rank . on .* through the leader", "".join(outputs[1:]))
    assert re.search("relay that traffic through rank 0.* TCP and UDP port 7000", found["relay"])


@pytest.mark.hosts
def test_a_rank_is_called_at_the_address_that_it_advertises():
    with Hosts(3) as hosts:
        # Host 2 takes calls only at port 8000 of a second address, and starts none to host 1.
        hosts.run(2, "ip", "address", "add", "10.78.0.9/24", "dev", "eth0")
        mapping = (
            "ip daddr 10.78.0.9 meta l4proto { tcp, udp } th dport 8000 dnat to 10.78.0.3:7000"
        )
        chain = f"chain arrival {{ type nat hook prerouting priority -100; {mapping}; }}"
        hosts.run(2, "nft", "-f", "-", stdin=f"table ip mapping {{ {chain}; }}\n")
        hosts.drop(1, "ip saddr 10.78.0.3")
        server = {"server": hosts.address(0)}
        places = [{"clients": 2}, server, server | {"advertise": "10.78.0.9:8000"}]
        ranks = [
            hosts.start(n, adder.command(n, steps=20, port=7000, **each))
            for n, each in enumerate(places)
        ]
        adder.check([adder.result(rank.finish()) for rank in ranks])
    assert ranks[2].find("know this one as 10.78.0.9:8000")
    assert uses_udp(ranks[1].output)


@pytest.mark.parametrize("address", ["a:b", "host:70000", "7000", "::1%nowhere0"])
def test_an_address_that_cannot_be_advertised_is_refused(address):
    with pytest.raises(InputError, match=r"advertise"):
        IBSync(np.zeros(9, np.float32), clients=1, port=free_port(), advertise=address)


@pytest.mark.hosts
def test_the_paths_mtu_is_found_without_icmp_and_a_later_rank_with_less_uses_tcp():
    with Hosts(3) as hosts:
        hosts.drop(1, "meta l4proto udp meta length > 1430")
        hosts.drop(2, "meta l4proto udp meta length > 1300")
        for host in range(3):  # So that the rules see single datagrams.
            hosts.run(host, "ethtool", "-K", "eth0", "tx-udp-segmentation", "off")
        places = [{"clients": 1}, *[{"server": hosts.address(0)}] * 2]
        commands = [adder.command(n, port=7000, pause_s=0.01, **places[n]) for n in range(3)]
        ranks = [hosts.start(n, commands[n], stdin=subprocess.PIPE) for n in range(2)]
        ranks[0].wait_for("Step 20 among 2")
        assert ranks[0].find("takes packets of only 1420 bytes")
        ranks.append(hosts.start(2, commands[2], stdin=subprocess.PIPE))
        ranks[0].wait_for(f"rank 2 at UDP 10.78.0.3:7000, {BY_TCP}")
        ranks[2].wait_for("Step 20 among 3")
        for rank in ranks:
            rank.popen.stdin.close()
        adder.check([adder.result(rank.finish()) for rank in ranks])
    assert not ranks[0].find(f"rank 1 at .* {BY_TCP}") or ranks[0].find("now reach rank 1")


@pytest.mark.hosts
def test_a_pair_returns_to_udp_once_datagrams_pass():
    with Hosts(2) as hosts:
        hosts.drop(1, "meta l4proto udp")
        places = [{"clients": 1}, {"server": hosts.address(0)}]
        commands = [adder.command(n, port=7000, pause_s=0.01, **places[n]) for n in range(2)]
        ranks = [hosts.start(n, commands[n], stdin=subprocess.PIPE) for n in range(2)]
        ranks[0].wait_for(BY_TCP)
        hosts.mend(1)
        ranks[0].wait_for("Datagrams now reach rank 1")
        for rank in ranks:
            rank.popen.stdin.close()
        adder.check([adder.result(rank.finish()) for rank in ranks])
