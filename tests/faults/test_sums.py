"""On test hosts: whatever happens to the others, each survivor's steps count exactly once."""

import signal
import subprocess
import sys
import time

import pytest

from harness import Hosts, adder

pytestmark = pytest.mark.hosts

PORT = 7000


class Job:
    """Rank n runs on host n, and adds to lane n until it is told to finish."""

    def __init__(self, hosts, count=None, wrap=(), **keywords):
        self.hosts, self.ranks = hosts, []
        self._keywords = {"port": PORT, "pause_s": 0.01, "peer_timeout": 3, **keywords}
        self._wrap = wrap
        count = count or hosts.count
        self.start(clients=count - 1)
        for _ in range(1, count):
            self.start(server=hosts.address(0)).wait_for("clients have joined")
        self.wait_for_size(count, *self.ranks)

    def start(self, **keywords):
        lane = len(self.ranks)
        command = [*self._wrap, *adder.command(lane, **self._keywords, **keywords)]
        self.ranks.append(self.hosts.start(lane, command, stdin=subprocess.PIPE))
        return self.ranks[-1]

    def wait_for_size(self, size, *ranks):
        pattern = f"among {size}\n"
        for rank, count in [(rank, len(rank.find(pattern))) for rank in ranks]:
            rank.wait_for(pattern, count + 1)

    def cut(self, side, other_side):
        for here, there in ((side, other_side), (other_side, side)):
            for host in here:
                self.hosts.drop(host, *(f"ip saddr {self.hosts.address(n)}" for n in there))

    def finish(self, *survivors):
        survivors = survivors or self.ranks
        self.wait_for_size(len(survivors), *survivors)
        for rank in survivors:
            rank.popen.stdin.close()
        results = [adder.result(rank.finish()) for rank in survivors]
        adder.check(results, everyone_survived=len(survivors) == len(self.ranks))
        return results


@pytest.mark.parametrize(
    ("mtu", "options"), [(9000, {}), (1500, {"wire": "bf16", "multicast": "off", "rails": 2})]
)
def test_four_ranks_at_5_percent_loss(mtu, options):
    with Hosts(4, loss=5, mtu=mtu) as hosts:
        results = Job(hosts, peer_timeout=10, **options).finish()
    assert all(each["stats"]["resent"] > 0 for each in results)
    assert all(bool(each["stats"]["mcast_received"]) == (not options) for each in results)


@pytest.mark.parametrize("victims", [[2], [0], [0, 1], [0, 1, 3]])
def test_kills_one_right_after_another(victims):
    with Hosts(4, loss=2) as hosts:
        job = Job(hosts)
        survivors = [rank for index, rank in enumerate(job.ranks) if index not in victims]
        for victim in victims:
            job.ranks[victim].signal(signal.SIGKILL)
            survivors[0].wait_for(f"Rank {victim} on {hosts.address(victim)} is gone")
        job.finish(*survivors)


def take_rail_down(hosts, host, rail):
    """UDP rails share an interface. Rail 0 has the rank's port, from which it also multicasts."""
    way = "!=" if rail else "=="
    own, rule = hosts.address(host), f"udp sport {way} {PORT}"
    for other in range(hosts.count):
        hosts.drop(other, rule if other == host else f"ip saddr {own} {rule}")


@pytest.mark.parametrize(("count", "rail", "options"), [(3, 1, {}), (2, 0, {"wire": "int8"})])
def test_a_dead_rails_chunks_go_by_the_other_and_come_back(count, rail, options):
    with Hosts(count, loss=1, mtu=1500) as hosts:  # There are then chunks enough for each rail.
        job = Job(hosts, rails=2, **options)
        take_rail_down(hosts, 1, rail)
        for rank in job.ranks:
            rank.wait_for(f"Rail {rail} .* does not reach rank.* go by rail {1 - rail}")
        for _ in range(3):
            job.wait_for_size(count, *job.ranks)
        for host in range(count):
            hosts.mend(host)
        for rank in job.ranks:
            rank.wait_for(f"Rail {rail} .* reaches rank.* again")
        take_rail_down(hosts, 1, 1 - rail)  # Now the job lives only if the first has come back.
        job.ranks[0].wait_for(f"Rail {1 - rail} .* does not reach rank 1, .* go by rail {rail}")
        results = job.finish()
    assert not any(each["stats"]["rejected"] for each in results)
    assert not any(rank.find("is gone|by TCP") for rank in job.ranks)


def test_a_rank_dies_and_another_joins_while_rails_are_dead():
    with Hosts(4, mtu=1500) as hosts:
        job = Job(hosts, 3, rails=3)
        take_rail_down(hosts, 1, 1)  # Rails 1 and 2.
        for rail in (1, 2):
            job.ranks[0].wait_for(f"Rail {rail} .* does not reach rank 1, .* go by rail 0")
        job.ranks[2].signal(signal.SIGKILL)
        job.ranks[0].wait_for("Rank 2 on .* is gone")
        job.start(server=hosts.address(0))
        job.finish(*job.ranks[:2], job.ranks[3])


def test_a_frozen_rank_is_not_taken_for_a_dead_rail():
    with Hosts(2) as hosts:
        job = Job(hosts, rails=2, peer_timeout=8)
        job.ranks[1].signal(signal.SIGSTOP)
        time.sleep(2)
        job.ranks[1].signal(signal.SIGCONT)
        job.finish()
    assert not any(rank.find("does not reach") for rank in job.ranks)


def test_sigterm_hands_over_deltas_that_are_still_on_their_way():
    with Hosts(3, rate="20mbit") as hosts:
        job = Job(hosts, 2, peer_timeout=20, floats=500_003, max_staleness=100)
        leaver = job.start(server=hosts.address(0), idle_after=3)
        leaver.wait_for("Idle")
        leaver.signal(signal.SIGTERM)
        leaver.finish(143)
        assert job.finish(*job.ranks[:2])[0]["lanes"][2] == [3, 3]
        assert job.ranks[0].find("is gone: it left on SIGTERM")


def test_all_but_the_highest_are_killed_at_once():
    with Hosts(4) as hosts:
        job = Job(hosts)
        for rank in job.ranks[:3]:
            rank.signal(signal.SIGKILL)
        job.finish(job.ranks[3])


@pytest.mark.parametrize("victim", [0, 2])
def test_a_frozen_rank_is_named_and_exits_when_it_wakes(victim):
    with Hosts(3) as hosts:
        job = Job(hosts, rejoin_timeout=0)
        frozen = job.ranks[victim]
        survivors = [rank for rank in job.ranks if rank is not frozen]
        frozen.signal(signal.SIGSTOP)
        survivors[0].wait_for(f"Rank {victim} on .* is gone: it was silent for 3 s")
        frozen.signal(signal.SIGCONT)
        assert "CutOffError" in frozen.finish(1)
        job.finish(*survivors)


@pytest.mark.parametrize(("going_on", "halting"), [([0], [1]), ([1, 2], [0]), ([0, 3], [1, 2])])
def test_only_one_side_of_a_partition_goes_on(going_on, halting):
    with Hosts(len(going_on + halting)) as hosts:
        job = Job(hosts, rejoin_timeout=0)
        job.cut(going_on, halting)
        for rank in halting:
            assert "Too few ranks can be reached" in job.ranks[rank].finish(1)
        job.finish(*(job.ranks[rank] for rank in going_on))


def test_a_rank_that_was_given_up_rejoins_and_loses_only_its_last_steps():
    with Hosts(3) as hosts:
        job = Job(hosts)
        job.cut([0], [1, 2])
        job.ranks[0].wait_for("Training pauses")
        job.wait_for_size(2, *job.ranks[1:])
        for host in range(3):
            hosts.mend(host)
        job.ranks[0].wait_for("Training goes on, as rank 3 of 3")
        job.wait_for_size(3, *job.ranks)
        for rank in job.ranks:
            rank.popen.stdin.close()
        back, *others = [adder.result(rank.finish()) for rank in job.ranks]
    adder.check(others, everyone_survived=False)
    assert back["digest"] == others[0]["digest"] and back["stats"]["steps"] >= back["steps"] - 1
    assert back["steps"] - 6 <= back["lanes"][0][0] <= back["lanes"][0][1] <= back["steps"]


def test_a_short_partition_is_ridden_out():
    with Hosts(3) as hosts:
        job = Job(hosts, peer_timeout=12)
        job.cut([0], [1, 2])
        job.ranks[1].wait_for(r"No answer from rank 0 \(\d")
        for host in range(3):
            hosts.mend(host)
        job.finish()


def test_a_link_that_passes_datagrams_one_way_costs_one_rank():
    with Hosts(3) as hosts:
        job = Job(hosts, rejoin_timeout=0)
        hosts.drop(2, f"ip saddr {hosts.address(1)} meta l4proto udp")
        assert "went on without this rank" in job.ranks[2].finish(1)
        job.finish(*job.ranks[:2])


def test_multicast_that_fails_in_mid_run_gives_way_to_unicast():
    with Hosts(3) as hosts:
        job = Job(hosts)
        assert job.ranks[0].find("Positions go by multicast")
        hosts.drop(1, "ip daddr 224.0.0.0/4")
        job.finish()


def test_ranks_join_through_any_rank_amid_kills_and_loss():
    with Hosts(5, loss=2) as hosts:
        job = Job(hosts, 3)
        job.start(server=hosts.address(2)).wait_for("Rank 3 of")
        job.ranks[0].signal(signal.SIGKILL)
        job.wait_for_size(3, job.ranks[3])
        job.start(server=hosts.address(3))
        job.ranks[1].signal(signal.SIGKILL)
        job.finish(*job.ranks[2:])


def test_no_live_rank_is_taken_for_dead_on_a_loaded_machine():
    """One rank also keeps Python's lock for over twice the timeout, as a long C call does."""
    with Hosts(3) as hosts:
        job = Job(hosts, wrap=["nice", "-n", "5"])
        hogs = [hosts.start(0, [sys.executable, "-c", "while True: pass"]) for _ in range(6)]
        job.ranks[0].signal(signal.SIGUSR1)
        job.ranks[0].wait_for("Let go of the GIL")
        job.finish()
        assert all(hog.popen.poll() is None for hog in hogs)


def test_a_container_bridge_and_a_small_dev_shm_do_no_harm():
    small_shm = 'mount -t tmpfs -o size=64k shm /dev/shm && "$@" && echo "left: [$(ls /dev/shm)]"'
    with Hosts(2) as hosts:
        for host in range(2):
            hosts.run(host, "ip", "link", "add", "docker0", "index", "999", "up", "type", "bridge")
            hosts.run(host, "ip", "address", "add", "172.17.0.1/16", "dev", "docker0")
        job = Job(hosts, wrap=["unshare", "--mount", "sh", "-c", small_shm, "sh"])
        job.finish()
        assert all(rank.find(r"UDP on eth0[\s\S]*left: \[\]") for rank in job.ranks)
