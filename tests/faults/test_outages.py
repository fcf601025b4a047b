"""On test hosts: ranks that lose their job find it again or form it anew, and never a second."""

import signal

import pytest

from harness import Hosts
from harness.members import command, finish, kill, memories, place, remembered_by, together
from harness.processes import wait_until

pytestmark = pytest.mark.hosts


def start(hosts, host, form, count=3, **keywords):
    if form == "peers":
        where = {"peers": [hosts.address(each) for each in range(count)]}
    else:
        where = {"server": hosts.address(0)} if host else {"clients": count - 1}
    return hosts.start(host, command(**{"port": 7000, **where, **keywords}))


def isolate(hosts, host):
    arriving = "chain arrival { type filter hook prerouting priority 0; iif eth0 drop; }"
    leaving = "chain leaving { type filter hook postrouting priority 0; oif eth0 drop; }"
    hosts.run(host, "nft", "-f", "-", stdin=f"table inet cut {{ {arriving}; {leaving}; }}\n")


@pytest.mark.parametrize("form", ["peers", "server"])
def test_after_an_outage_a_majority_goes_on_and_the_rest_rejoins(form):
    with Hosts(3) as hosts:
        ranks = [start(hosts, host, form, progress=1 + host, peer_timeout=3) for host in range(3)]
        together(*ranks)
        for host in range(3):
            isolate(hosts, host)
        for rank in ranks:
            rank.wait_for("Suspended")
            rank.wait_for("Waiting for .*, as 1 of the job's 3 ranks cannot go on")
        hosts.mend(0), hosts.mend(1)
        assert [each[1:] for each in together(*ranks[:2])] == [(1, 2, 2), (0, 2, 2)]
        hosts.mend(2)
        assert {each.source for each in together(*ranks)} == {2}
        finish(*ranks)


def test_restarted_peers_have_no_vote_and_do_not_take_silence_for_absence():
    with Hosts(3) as hosts:
        ranks = [start(hosts, host, "peers", progress=host) for host in range(3)]
        together(*ranks)
        kill(*ranks[:2])
        together(ranks[2])
        isolate(hosts, 2)
        ranks[:2] = [start(hosts, host, "peers", progress=9) for host in range(2)]
        ranks[0].wait_for(rf"Waiting for {hosts.address(2)}:7000 \((no answer|No route to host)")
        assert not place(ranks[0]) and not place(ranks[1])
        hosts.mend(2)
        assert {each.source for each in together(*ranks)} == {2}


def test_a_restarted_server_forms_no_job_while_a_former_member_is_silent():
    with Hosts(2) as hosts:
        server, client = (start(hosts, host, "server", 1, progress=1) for host in range(2))
        together(server, client)
        wait_until(lambda: remembered_by("server") == 2)
        kill(server)
        together(client)
        isolate(hosts, 1)
        output = start(hosts, 0, "server", 1, join_timeout=3).finish(1)
        assert f"{hosts.address(1)}:7000" in output and f"delete {memories('server')[0]}" in output
        server = start(hosts, 0, "server", 1)
        hosts.mend(1)
        assert {each.source for each in together(server, client)} == {1}


def test_a_client_on_a_new_machine_does_not_take_the_place_of_one_that_may_still_train():
    with Hosts(3) as hosts:
        ranks = [start(hosts, host, "server", 2) for host in range(2)]
        together(*ranks)
        wait_until(lambda: remembered_by("server") == 2)
        kill(ranks[0])
        together(ranks[1])
        isolate(hosts, 1)
        ranks[0], newcomer = (start(hosts, host, "server", 2) for host in (0, 2))
        wait_until(
            lambda: any(each.find("earlier job may still run") for each in (*ranks, newcomer))
        )
        assert not place(newcomer)
        hosts.mend(1)
        together(*ranks, newcomer)


def test_a_frozen_rank_rejoins_and_one_whose_job_has_ended_gives_up():
    with Hosts(3) as hosts:
        ranks = [
            start(hosts, host, "server", peer_timeout=2, rejoin_timeout=600 if host else 3)
            for host in range(3)
        ]
        together(*ranks)
        ranks[2].signal(signal.SIGSTOP)
        together(*ranks[:2])
        ranks[2].signal(signal.SIGCONT)
        assert together(*ranks)[2].rank > 2
        ranks[0].signal(signal.SIGSTOP)
        finish(*ranks[1:])
        ranks[0].signal(signal.SIGCONT)
        output = ranks[0].finish(1)
        assert "has not found its job again within 3 s" in output and not place(ranks[0])


@pytest.mark.parametrize("unreachable_from", ["0.0.0.0/0", Hosts.address(1)])
def test_a_newcomer_that_datagrams_do_not_reach_joins_by_tcp(unreachable_from):
    with Hosts(3) as hosts:
        ranks = [start(hosts, host, "server", 2) for host in range(2)]
        together(*ranks)
        hosts.drop(2, f"ip saddr {unreachable_from} meta l4proto udp")
        ranks.append(start(hosts, 2, "server"))
        ranks[1].wait_for("Datagrams do not reach rank 2 at UDP 10.78.0.3:7000, so they go by TCP")
        finish(*ranks)


@pytest.mark.parametrize(
    "rule", ["iif eth0 tcp flags == syn", "iif eth0 tcp sport != 7000 tcp flags == syn|ack"]
)
def test_in_sync_mode_a_newcomer_joins_from_behind_a_firewall(rule):
    with Hosts(3) as hosts:
        options = {"count": 2, "mode": "sync"}
        ranks = [start(hosts, host, "server", **options) for host in range(2)]
        together(*ranks)
        hosts.drop(2, rule)
        together(*ranks, start(hosts, 2, "server", **options))
