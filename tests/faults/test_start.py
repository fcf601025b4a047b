"""Faults while a job starts, on test hosts."""

import os
import signal

import pytest

from harness import Hosts, adder
from harness.processes import wait_until

pytestmark = pytest.mark.hosts


def start(hosts, host, **keywords):
    place = {"server": hosts.address(0)} if host else {"clients": hosts.count - 1}
    options = {"steps": 20, "port": 7000, "peer_timeout": 3, **place, **keywords}
    return hosts.start(host, adder.command(host, **options))


def start_until_the_weights_spread(hosts, stalled, **keywords):
    """Return the ranks once the `stalled` hosts have a part of the weights, and can get no more."""
    for host in stalled:
        hosts.drop(host, "meta l4proto udp meta length > 1000 quota over 2 mbytes counter")
    ranks = [
        start(hosts, host, floats=2 * 10**6, steps=1, **keywords) for host in range(hosts.count)
    ]
    wait_until(lambda: all(map(hosts.dropped, stalled)), lambda: ranks[0].output)
    assert not any(rank.find("Adding as") for rank in ranks)
    return ranks


def finish_whole(*ranks):
    adder.check([adder.result(rank.finish()) for rank in ranks])


def test_a_client_that_dies_while_waiting_can_come_again():
    with Hosts(3) as hosts:
        server, first = start(hosts, 0), start(hosts, 1)
        server.wait_for("1 of 2 clients")
        first.signal(signal.SIGKILL)
        server.wait_for("went away before the start")
        finish_whole(server, start(hosts, 1), start(hosts, 2))


def test_clients_outwait_a_server_that_is_killed_and_started_again():
    with Hosts(3) as hosts:
        server, first = start(hosts, 0), start(hosts, 1)
        first.wait_for("1 of 2 clients")
        server.end()
        finish_whole(start(hosts, 0), first, start(hosts, 2))


def test_a_client_that_freezes_while_waiting_is_named():
    with Hosts(3) as hosts:
        server, frozen = start(hosts, 0, join_timeout=15), start(hosts, 1)
        server.wait_for("1 of 2 clients")
        frozen.signal(signal.SIGSTOP)
        for rank in (start(hosts, 2), server):
            assert f"{hosts.address(1)} fell silent while joining" in rank.finish(1)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_server_lost_before_its_weights_have_spread_ends_the_job(number):
    with Hosts(3) as hosts:
        server, *clients = start_until_the_weights_spread(hosts, [1, 2], peer_timeout=2)
        server.signal(number)
        os.waitid(os.P_PID, server.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        hosts.mend(1), hosts.mend(2)
        for client in clients:
            assert any(words in client.finish(1) for words in ("lost its weights", "rank 0 on"))


def test_a_client_killed_while_the_weights_spread_is_left_out():
    with Hosts(3) as hosts:
        ranks = start_until_the_weights_spread(hosts, [2])
        ranks[2].signal(signal.SIGKILL)
        finish_whole(*ranks[:2])


def test_a_client_frozen_while_the_weights_spread_is_left_out():
    with Hosts(2) as hosts:
        server, client = start_until_the_weights_spread(hosts, [1])
        server.wait_for("Positions go by")
        client.signal(signal.SIGSTOP)
        server.wait_for("Rank 1 on .* is gone: it was silent")
        finish_whole(server)


def test_ranks_that_no_new_connection_joins_either_are_named_before_training():
    with Hosts(3) as hosts:
        ranks = [start(hosts, host) for host in range(2)]
        ranks[1].wait_for("1 of 2 clients")
        hosts.drop(1, "iif eth0 meta l4proto udp", "iif eth0 tcp flags & syn == syn")
        for rank in [*ranks, start(hosts, 2)]:
            assert "Neither UDP nor TCP has reached" in rank.finish(1)
            assert not rank.find("Adding as")


def test_blocked_multicast_is_said_and_is_an_error_only_if_insisted_on():
    with Hosts(2) as hosts:
        hosts.drop(1, "ip daddr 224.0.0.0/4")
        ranks = [start(hosts, host) for host in range(2)]
        finish_whole(*ranks)
        assert ranks[0].find("Positions go by unicast to rank 1")
        for rank in [start(hosts, host, multicast="on") for host in range(2)]:
            assert "multicast does not reach rank 1" in rank.finish(1)


def test_multicast_reaches_ranks_that_share_a_host():
    with Hosts(2) as hosts:
        options = {"steps": 20, "port": 7000, "multicast": "on"}
        places = [{"clients": 3}, *[{"server": hosts.address(0)}] * 3]
        commands = [adder.command(lane, **place, **options) for lane, place in enumerate(places)]
        finish_whole(*(hosts.start(lane % 2, each) for lane, each in enumerate(commands)))


def test_ranks_with_different_mtus_use_the_smaller():
    with Hosts(2) as hosts:
        hosts.run(1, "ip", "link", "set", "eth0", "mtu", "1500")
        finish_whole(*(start(hosts, host) for host in range(2)))


def test_ipv6_between_hosts():
    with Hosts(2) as hosts:
        for host in range(2):
            hosts.run(host, "ip", "address", "add", f"fd78::{host + 1}/64", "dev", "eth0", "nodad")
        finish_whole(start(hosts, 0, multicast="on"), start(hosts, 1, server="fd78::1"))
